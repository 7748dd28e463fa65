"""Keep torch's transformer layers off their fused inference path, and give what that path gives.

It reads the weights of a layer's children directly, and cannot mix half with fp32 ones.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, has_torch_function

from learnkit._utils.torch_private import traced_without_fast_attention
from learnkit._utils.tree import tensors

FUSED_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class _Unfused(TorchFunctionMode):
    """Any function mode turns the fused path off, and unlike `set_fastpath_enabled`, for its own thread alone."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def unfused(module: nn.Module, forward: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    """`forward(args, kwargs)`, for one of `FUSED_LAYERS` in eval mode."""
    if torch.compiler.is_compiling():  # It sees no mode.
        return traced_without_fast_attention(forward, args, kwargs)
    if has_torch_function(tensors((args, kwargs))):
        return forward(args, kwargs)
    with _Unfused():
        output = forward(args, kwargs)
    if type(module).forward is nn.TransformerEncoder.forward:
        return _without_padding(module, output, *args, **kwargs)
    return output


@contextmanager
def padding_as_if_fused(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For a pass under some other function mode: encoders in eval mode still give the fused path's padding."""
    with ExitStack() as hooks:
        for module in modules:
            if isinstance(module, nn.TransformerEncoder) and type(module).forward is nn.TransformerEncoder.forward:
                hooks.enter_context(module.register_forward_hook(_padding_hook, with_kwargs=True, prepend=True))
        yield


def _padding_hook(encoder: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
    return output if encoder.training else _without_padding(encoder, output, *args, **kwargs)


vars(_padding_hook)["is_replayable"] = True


def _without_padding(
    encoder: Any,
    output: Tensor,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """Where an fp32 encoder would pack its rows into a nested tensor, their padding comes out as zeros."""
    packs = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (src, *encoder.layers[0].parameters()))
    if not packs or trains or src_key_padding_mask is None or mask is not None or src.ndim != 3 or src.is_mps:
        return output
    padded = src_key_padding_mask != 0
    at_the_end = (padded[:, :-1] <= padded[:, 1:]).all()
    zeros = output.new_zeros(1, 1, output.shape[-1])
    filler = zeros if encoder.norm is None else encoder.norm.forward(zeros)
    return torch.where((padded & at_the_end)[..., None], filler.to(output.dtype), output)

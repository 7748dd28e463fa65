"""Give a half and an fp32 pass the same noise and discrete choices, so that only their arithmetic differs."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from learnkit._utils.torch_private import in_func_transform
from learnkit._utils.tree import HALVES, map_tensors, tensors
from learnkit.precision.autocast import widen

# The same seed gives different numbers, and on a GPU different dropout masks, in another dtype or memory format.
HAVE_DROPOUT = {"scaled_dot_product_attention", "multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"}
DRAWS = {
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
    *("rand", "randn", "rand_like", "randn_like", "normal", "bernoulli", "gumbel_softmax", "rrelu"),
    *("normal_", "uniform_", "bernoulli_", "exponential_"),
}
# Any rounding can tip a close call, as when a token goes to another expert, and no harm is done.
CHOICES = {"argmax", "argmin", "argsort", "multinomial", "topk", "sort", "max", "min"}

Choices = dict[str, list[tuple[torch.Size, Tensor]]]
"""For each call of an op, the shape of its scores and the indices that it chose."""


class Replay(TorchFunctionMode):
    """Draws noise in fp32, turns off fused layers' dropout, and repeats the discrete choices of an `earlier` pass."""

    def __init__(self, earlier: Choices | None = None) -> None:
        self.earlier = earlier or {}
        self.choices: Choices = defaultdict(list)

    def acts_on(self, func: Callable[..., Any]) -> bool:
        return getattr(func, "__name__", "") in HAVE_DROPOUT | DRAWS | CHOICES

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in HAVE_DROPOUT:
            rate = next((i for i, arg in enumerate(args) if type(arg) is float), None)
            args = [0.0 if i == rate else arg for i, arg in enumerate(args)]
            kwargs = {key: 0.0 if key == "dropout_p" else value for key, value in kwargs.items()}
        elif name in DRAWS:
            return _drawn_in_fp32(func, args, kwargs)
        elif name in CHOICES and args and not in_func_transform():
            return self._chosen(name, func(*args, **kwargs), args[0])
        return func(*args, **kwargs)

    def _chosen(self, name: str, result: Any, scores: Tensor) -> Any:
        indices = result[1] if isinstance(result, tuple) else result
        if not scores.is_floating_point() or indices.is_floating_point():
            return result
        made, earlier = self.choices[name], self.earlier.get(name, [])
        made.append((scores.shape, indices.clone()))
        if len(made) > len(earlier):
            return result
        shape, chosen = earlier[len(made) - 1]
        if shape != scores.shape or chosen.shape != indices.shape:  # As when a threshold has kept one score fewer.
            return result
        same = chosen.clone()
        # Only the indices are repeated: the values that go with a close call are close.
        return type(result)((result[0], same)) if isinstance(result, tuple) else same


def _drawn_in_fp32(func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
    dtype = kwargs.get("dtype") or next((t.dtype for t in tensors(args)), None)
    wide, options = map_tensors(Tensor.contiguous, widen((args, kwargs)))
    drawn = func(*wide, **options | ({"dtype": torch.float32} if kwargs.get("dtype") in HALVES else {}))
    if (func.__name__.endswith("_") or kwargs.get("inplace")) and drawn is not args[0]:
        return args[0].copy_(drawn)  # type: ignore[no-any-return]
    return drawn.to(dtype) if dtype in HALVES else drawn

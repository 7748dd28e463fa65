"""Call a language model for its loss alone, wherever nothing reads its logits."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutput

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.attention_backends import without_cudnn_attention
from learnkit._utils.origin import is_from
from learnkit._utils.shards import is_sharded
from learnkit._utils.torch_private import has_compiled_part, module_hooks
from learnkit._utils.tree import tensors
from learnkit.data import DataLoaders
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.model_loss import ModelLoss, losses_in
from learnkit.engine.events import Callback, Run
from learnkit.precision.record import lock_of
from learnkit.state import rng
from learnkit.state.modules import device_of, in_mode
from learnkit.state.snapshot import dry_run
from learnkit.text.backbone import unwrapped
from learnkit.text.chunked_loss import next_token_loss
from learnkit.text.metrics import Perplexity
from learnkit.text.validation import is_only_scored_by

_INPUTS = {"input_ids", "attention_mask"}  # The model's own `forward` may be what reads any other.
_COMPARED_TOKENS = 8


class DropLogits(Callback):
    """While a language model's learner has this, `run.pred` holds only the loss in training.

    It does in validation too, unless a metric or a callback may read the logits.
    """

    predictable = training_only = True


class _Parts(NamedTuple):
    """The names of a model's transformer and of its head, and the head's width."""

    body: str
    head: str
    n_tokens: int


class LossOnlyCall(ModelCall):
    """Runs the body, and then the head and the loss in chunks. A model that does more than that is called whole."""

    def __init__(self, run: Run) -> None:
        super().__init__(run.model, own_loss=True)
        is_causal = isinstance(run.loss_func, ModelLoss) and run.loss_func.shifts
        self.run, self.parts = run, _separable_parts(run.model, run.dls) if is_causal else None
        if self.parts is not None:
            self._outside_body = _outside(run.model, self.parts.body)

    def __call__(self, net: Callable[..., Any], xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        if not self.run.training and self._validation_needs_logits:
            return super().__call__(net, xb, yb)
        if self.parts is not None and isinstance(net, type(self.model)) and self._is_usual(xb, yb):
            hidden = net.get_submodule(self.parts.body)(**xb[0], use_cache=False)[0]
            loss: Any = next_token_loss(hidden, net.get_submodule(self.parts.head), yb[0], self.parts.n_tokens)
            return CausalLMOutput(loss=loss)
        pred = super().__call__(net, xb, yb)
        is_enough = self.run.training and getattr(pred, "loss", None) is not None
        return CausalLMOutput(loss=pred.loss) if is_enough else pred

    @cached_property
    def _validation_needs_logits(self) -> bool:
        return self.parts is None or not is_only_scored_by(self.run, Perplexity)

    def _is_usual(self, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> bool:
        """The batch is tokens with a label each, and no hook of the user's waits for a call of the whole model."""
        if not (len(xb) == len(yb) == 1 and isinstance(xb[0], Mapping) and xb[0].keys() <= _INPUTS):
            return False
        hooks = (getattr(hook, "func", hook) for hook in module_hooks(self._outside_body))
        return yb[0].shape == xb[0]["input_ids"].shape and all(is_from("learnkit", hook) for hook in hooks)


def _outside(model: nn.Module, name: str) -> list[nn.Module]:
    inside = set(model.get_submodule(name).modules())
    return [module for module in model.modules() if module not in inside]


def _separable_parts(model: Any, dls: DataLoaders) -> _Parts | None:
    """None unless the model's loss is the plain cross-entropy of its head's output for its body's."""
    with suppress(Exception):  # The first step will raise it again, where the user can see it.
        causal = unwrapped(model)
        # One batch cannot vouch for the user's own code, nor for adapters that wait for certain tokens.
        if not (is_from("transformers", type(causal)) and is_from("transformers", causal.loss_function)):
            return None
        if causal is not model and getattr(model.active_peft_config, "alora_invocation_tokens", None):
            return None
        names = {module: name for name, module in model.named_modules()}
        body, head = causal.get_decoder(), causal.get_output_embeddings()
        if is_sharded(model) or body is causal or has_compiled_part(_outside(model, names[body])):
            return None
        batch = dls.train.first(1)
        inputs = {key: batch[key][:, :_COMPARED_TOKENS] for key in _INPUTS}
        inspect.signature(body.forward).bind(**inputs, use_cache=False)
        if n_tokens := rng.repeatably(partial(_compare, model, body, head, inputs), device=device_of(model)):
            return _Parts(names[body], names[head], n_tokens)
    return None


def _compare(model: nn.Module, body: nn.Module, head: nn.Module, inputs: dict[str, Tensor]) -> int | None:
    """The number of logits for a token, if a pass of the whole model hands each part's output on as it is.

    The outputs are replaced with large, finite values, since soft-capping leaves small ones almost unchanged.
    """
    seen: dict[str, Any] = {}

    def after_body(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        seen["given"], seen["hidden"] = tensors((args, kwargs)), _overwrite(output[0])

    def after_head(module: nn.Module, args: Any, output: Tensor) -> None:
        seen["head's input"], seen["logits"] = args[0], _overwrite(output)

    labels = inputs["input_ids"]
    with (
        lock_of(model).writing(),
        dry_run(model),
        AssertGuard(blocking=True),
        in_mode(model, training=True),
        torch.no_grad(),
        without_cudnn_attention(labels.device),
        body.register_forward_hook(after_body, with_kwargs=True),
        head.register_forward_hook(after_head),
    ):
        output = model(**inputs, labels=labels, use_cache=False)
        loss = F.cross_entropy(seen["logits"][0, :-1], labels[0, 1:])
    is_plain = (
        set(map(id, seen["given"])) == set(map(id, inputs.values()))
        and seen["head's input"].float().equal(seen["hidden"])
        and output.logits.float().equal(seen["logits"])
        and losses_in(output).keys() == {"loss"}  # A router's loss may be too small to show in the sum.
        and torch.allclose(output.loss.float(), loss, rtol=1e-5)
    )
    return seen["logits"].shape[-1] if is_plain else None


def _overwrite(t: Tensor) -> Tensor:
    """With whole numbers up to 100, which every dtype holds exactly. Returns them in fp32."""
    values = (100 * torch.arange(t.numel(), dtype=torch.float32, device=t.device).sin()).round().view(t.shape)
    t.copy_(values)
    return values

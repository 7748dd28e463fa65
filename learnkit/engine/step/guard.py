"""Keep a step's bad labels, ids and probabilities from CUDA's kernels, where they would end the process.

`AssertGuard` costs a few microseconds an op, so it covers only the code that looks those values up. It cannot see
into compiled code.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.attention import padding_as_if_fused
from learnkit._utils.host_copies import host_copy
from learnkit._utils.torch_private import has_compiled_part, in_func_transform, own_parameters
from learnkit._utils.tree import tensors
from learnkit.data.model_limits import count_classes
from learnkit.engine.events import Run, half_settings

READ_EVERY = 256  # Batches whose flags may wait on the device, where the step has no read of its own.

Scope = Callable[[], AbstractContextManager[Any]]


class StepGuard:
    """`forward()`, `loss` and `custom_step()` are the scopes for those parts of a step. Off CUDA they do nothing.

    Values that came from the host are checked there, and raise at once. Others set a flag on the device. A half
    training step reads that with its other checks; otherwise it is read every `READ_EVERY` batches and after a phase.

    model_loss: the model computes its own loss.
    any_rows: the model is called on rows that it may not expect, as in `predict`.
    """

    def __init__(self, run: Run, modules: list[nn.Module], *, compiled: bool, model_loss: bool, any_rows: bool) -> None:
        self.asserts = asserts = AssertGuard() if run.device.type == "cuda" else None
        self.loss: AbstractContextManager[Any] = asserts or nullcontext()
        self.forward: Scope = nullcontext
        self.custom_step: Scope = nullcontext
        # Labels that are wrong throughout should stop a fit before its first step. In half, the audit sees to that.
        self.reads_first_loss = asserts is not None and run.fitting and half_settings(run.cbs) is None
        self._unread: list[AssertGuard] = []
        if asserts is None or compiled or has_compiled_part(modules):
            return
        all_ops = partial(_all_ops, asserts, [m for m in modules if isinstance(m, nn.TransformerEncoder)])
        ids = partial(_embedding_ids, asserts, list(filter(_is_plain_embedding, modules)))
        if run.custom_step is not None:
            self.custom_step = all_ops
        elif any_rows or (model_loss and count_classes(run.model) is None):
            self.forward = all_ops
        elif model_loss:
            self.forward = lambda: ids() if _loader_checked_labels(run) else all_ops()
        else:
            self.forward = ids

    def forget_batch(self) -> None:
        if self.asserts is not None:
            self.asserts.take()

    def after_batch(self) -> None:
        if self.asserts is not None and (checks := self.asserts.take()) is not None:
            self._unread.append(checks)
            if len(self._unread) >= READ_EVERY:
                self.raise_if_tripped()

    def raise_if_tripped(self) -> None:
        """One read from the device, or none if every value was checked on the host."""
        current = None if self.asserts is None else self.asserts.take()
        unread = [*self._unread, *filter(None, [current])]
        self._unread, self.reads_first_loss = [], False
        flags = [flag for checks in unread if (flag := checks.tripped()) is not None]
        if flags and torch.stack(flags).any():
            raise next(filter(None, map(AssertGuard.error, unread)))


def _is_plain_embedding(module: nn.Module) -> bool:
    """Another `forward`, on a subclass or on the instance, may take other inputs than ids."""
    if not isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return False
    return getattr(inspect.unwrap(module.forward), "__func__", None) in (nn.Embedding.forward, nn.EmbeddingBag.forward)


@contextmanager
def _all_ops(asserts: AssertGuard, encoders: list[nn.TransformerEncoder]) -> Iterator[None]:
    with padding_as_if_fused(encoders), asserts:
        yield


@contextmanager
def _embedding_ids(asserts: AssertGuard, embeddings: list[nn.Module]) -> Iterator[None]:
    """The hooks last for one forward pass, so that no audit, copy or saved model meets them."""
    thread = get_ident()

    def checked(embedding: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if get_ident() != thread or in_func_transform() or not args or not isinstance(args[0], Tensor):
            return None
        weight = own_parameters(embedding).get("weight")  # Reading a parametrized one would compute it again.
        return asserts.embedding_ids(args[0], embedding.num_embeddings if weight is None else len(weight)), *args[1:]

    with ExitStack() as hooks:
        for embedding in embeddings:
            hooks.enter_context(embedding.register_forward_pre_hook(checked))
        yield


def _loader_checked_labels(run: Run) -> bool:
    """It does that on the host, unless a transform may change them."""
    return not run.dl.tfms and all(host_copy(y) is not None for y in tensors(run.yb) if not y.is_floating_point())

"""Keep a step's bad labels, ids and probabilities from CUDA's kernels, where they would end the process.

`AssertGuard` costs a few microseconds an op, so it covers only the code that looks those values up. It cannot see
into compiled code.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from learnkit._utils.asserts import AssertGuard
from learnkit._utils.attention import padding_as_if_fused
from learnkit._utils.host_copies import host_copy
from learnkit._utils.origin import is_users
from learnkit._utils.torch_private import all_modules, has_compiled_part, in_func_transform, is_compiled, own_parameters
from learnkit._utils.tree import tensors
from learnkit.data.model_limits import count_classes
from learnkit.engine.events import Run, half_settings
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.precision.record import Record, record

READ_EVERY = 256  # Batches whose flags may wait on the device, where the step has no read of its own.

_only_embeds: WeakKeyDictionary[Record, set[type[nn.Module]]] = WeakKeyDictionary()
"""The kinds of module that a model had when it predicted with no other lookups. Each `predict` is a first batch."""

Scope = Callable[[], AbstractContextManager[Any]]


class StepGuard:
    """`forward()`, `loss` and `custom_step()` are the scopes for those parts of a step. Off CUDA they do nothing.

    Values that came from the host are checked there, and raise at once. Others set a flag on the device. A half
    training step reads that with its other checks; otherwise it is read every `READ_EVERY` batches and after a phase.

    model_loss: the model computes its own loss.
    all_ops: guard every op of the model, as for weights that are made to diverge.
    """

    def __init__(self, run: Run, modules: list[nn.Module], *, compiled: bool, model_loss: bool, all_ops: bool) -> None:
        self.asserts = asserts = ReplayGuard() if run.device.type == "cuda" else None
        self.loss: AbstractContextManager[Any] = asserts or nullcontext()
        self.forward: Scope = nullcontext
        self.custom_step: Scope = nullcontext
        # Labels that are wrong throughout should stop a fit before its first step. In half, the audit sees to that.
        self.reads_first_loss = asserts is not None and run.fitting and half_settings(run.cbs) is None
        self._unread: list[AssertGuard] = []
        if asserts is None or compiled:
            return
        if has_compiled_part(modules):  # It would be compiled again under a mode, or with a hook.
            inside = {part for module in filter(is_compiled, modules) for part in all_modules(module)}
            outside = [module for module in modules if module not in inside]
            self.forward = _ForwardGuard(run, asserts, outside, model_loss).embedding_ids
        elif run.custom_step is None:
            forward = _ForwardGuard(run, asserts, modules, model_loss)
            self.forward = forward.all_ops if all_ops else forward.scope
        else:
            self.custom_step = _ForwardGuard(run, asserts, modules, model_loss).all_ops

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


class _ForwardGuard:
    """Guards every op of a forward pass only where it has to. Most models look values up in embeddings alone.

    The first batch in each mode shows whether this one also does so in code of its own.
    """

    def __init__(self, run: Run, asserts: AssertGuard, modules: list[nn.Module], model_loss: bool) -> None:
        self.run, self.asserts, self.model_loss = run, asserts, model_loss
        self.kinds = kinds = set(map(type, modules))
        self.embeddings = list(filter(_is_plain_embedding, _of_kind((nn.Embedding, nn.EmbeddingBag), kinds, modules)))
        self.encoders = _of_kind((nn.TransformerEncoder,), kinds, modules)
        self.has_own_code = any(map(is_users, kinds))
        self.check_ids = _IdCheck(asserts)
        self.has_unknown_labels = model_loss and count_classes(run.model) is None
        is_known = run.independent_rows and not self.has_own_code
        self.has_lookups = {True: False, False: False} if is_known else {}  # By `run.training`.
        if not run.fitting and _only_embeds.get(record(run.model)) == kinds:
            self.has_lookups[False] = False

    def scope(self) -> AbstractContextManager[None]:
        run = self.run
        if self.has_unknown_labels or (self.model_loss and not _loader_checked_labels(run)):
            return self.all_ops()
        if run.training not in self.has_lookups:
            return self._first_batch()
        if self.has_lookups[run.training]:
            return self.all_ops()
        return self.embedding_ids()

    def embedding_ids(self) -> AbstractContextManager[None]:
        return _pre_hook(self.embeddings, self.check_ids) if self.embeddings else nullcontext()

    @contextmanager
    def all_ops(self) -> Iterator[None]:
        with padding_as_if_fused(self.encoders), self.asserts:
            yield

    @contextmanager
    def _first_batch(self) -> Iterator[None]:
        before, embedded = self.asserts.n_checked, _CallCount()
        with _pre_hook(self.embeddings, embedded), self.all_ops():
            yield
        looks_up = self.asserts.n_checked - before > embedded.count
        self.has_lookups[self.run.training] = self.has_own_code and looks_up
        if not (looks_up or self.run.fitting):
            _only_embeds[record(self.run.model)] = self.kinds


class _CallCount:
    is_replayable = True  # No first batch is replayed.
    count = 0

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.count += 1


class _IdCheck:
    """An embedding's pre-hook."""

    is_replayable = True

    def __init__(self, asserts: AssertGuard) -> None:
        self.asserts, self.thread = asserts, get_ident()

    def __call__(self, embedding: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if get_ident() != self.thread or in_func_transform() or not args or not isinstance(args[0], Tensor):
            return None
        weight = own_parameters(embedding).get("weight")  # Reading a parametrized one would compute it again.
        size = embedding.num_embeddings if weight is None else len(weight)
        return self.asserts.embedding_ids(args[0], size), *args[1:]


def _of_kind(bases: tuple[type, ...], kinds: set[type[nn.Module]], modules: list[nn.Module]) -> list[nn.Module]:
    """`kinds` are those of `modules`."""
    wanted = {kind for kind in kinds if issubclass(kind, bases)}
    return [module for module in modules if type(module) in wanted] if wanted else []


@contextmanager
def _pre_hook(modules: list[nn.Module], hook: Callable[..., Any]) -> Iterator[None]:
    """For one forward pass only, so that no audit, copy or saved model meets it."""
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


def _is_plain_embedding(module: nn.Module) -> bool:
    """Another `forward`, on a subclass or on the instance, may take other inputs than ids."""
    return getattr(inspect.unwrap(module.forward), "__func__", None) in (nn.Embedding.forward, nn.EmbeddingBag.forward)


def _loader_checked_labels(run: Run) -> bool:
    """It does that on the host, unless a transform may change them."""
    return not run.dl.tfms and all(host_copy(y) is not None for y in tensors(run.yb) if not y.is_floating_point())

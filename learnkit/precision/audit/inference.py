"""Audit and check the Learner's inference passes, and the user's direct calls of a half model."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.origin import is_known
from learnkit._utils.shards import is_sharded
from learnkit._utils.torch_private import all_modules, is_eager, module_hooks
from learnkit._utils.tree import read_numbers, tensors
from learnkit.precision.audit import input_range
from learnkit.precision.audit.input_range import input_limits, is_due, lies_within
from learnkit.precision.audit.search import audit
from learnkit.precision.audit.together import all_ranks_failed, on_any_rank
from learnkit.precision.audit.trace import Batch, Job, can_be_rescued
from learnkit.precision.record import INPUT, WeightMode, record
from learnkit.state import rng
from learnkit.state.snapshot import Snapshot


class InferenceChecks:
    """For one pass over a loader, or one call by hand. modules: all that a forward pass may change."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self._state: Snapshot | None = None
        self._quick = True  # As for `input_range.measure`, until that has raised an alarm.

    @cached_property
    def _stateful(self) -> list[nn.Module]:
        """In eval mode, the libraries' modules keep nothing of a batch's values."""
        kinds = {kind for kind in set(map(type, self.modules)) if not is_known(kind)}
        return [module for module in self.modules if module.training or type(module) in kinds]

    @cached_property
    def _has_users_hooks(self) -> bool:
        return not all(map(is_known, module_hooks(self.modules)))

    @contextmanager
    def watched(self, job: Job, batch: Batch) -> Iterator[Callable[[Any], None]]:
        """Around one pass, which hands its predictions to the function that is yielded.

        One read from the device then takes the sizes of both the inputs and the predictions.
        Raises `RetryBatchException` if an audit has made new pins since the pass began.
        """
        root, sizes, inputs = record(job.model), None, None
        # The user's hooks and steps may collect what they see, so their inputs are judged before the pass.
        if job.by_hand or self._has_users_hooks or is_due(root.inference_batches) or is_sharded(job.model):
            _audit_if_due(job, batch)
        else:
            if INPUT in root.pins:  # The model then gets the inputs themselves, and may write to them.
                inputs, self._quick = Snapshot().add_tensors(input_range.dense_floats(batch[0])), False
            sizes = input_range.measure(batch[0], self._quick)
        before, pin_changes = self._saved_state(), root.pin_changes

        def retry_if_pinned(run_audit: Callable[[Job, Batch], bool]) -> None:
            with root.lock.writing():
                after = Snapshot().add_forward_state(self._stateful)
                before.restore()
                if inputs is not None:
                    inputs.restore()
                pinned_by_another_thread = root.pin_changes != pin_changes
                if pinned_by_another_thread or run_audit(job, batch):
                    raise RetryBatchException from None
                after.restore()

        def check(pred: Any) -> None:
            ends = [end for t in input_range.dense_floats(pred) if t.numel() for end in t.detach().aminmax()]
            values = read_numbers(ends + (sizes or []))
            if sizes is not None:
                if self._has_new_sizes(job, batch, input_range.as_ranges(values[len(ends) :])):
                    retry_if_pinned(_audit_if_due)
                else:
                    root.inference_batches += 1
            odd = [v for v in values[: len(ends)] if not math.isfinite(v) and not (v < 0 and root.masks)]
            if on_any_rank(job.model, bool(odd)):
                retry_if_pinned(_audit_failure)
                root.masks |= bool(odd) and all(v < 0 for v in odd)

        try:
            yield check
        except Exception as error:
            if can_be_rescued(error) and all_ranks_failed(job.model):
                retry_if_pinned(_audit_failure)
                root.inference_batches = 0  # The audit of a batch that raises in fp32 too has shown nothing.
            raise

    def _has_new_sizes(self, job: Job, batch: Batch, ranges: input_range.Ranges) -> bool:
        if not _is_new(job, ranges):
            return False
        was_quick, self._quick = self._quick, False
        return not was_quick or _is_new(job, input_range.read(batch[0]))

    def _saved_state(self) -> Snapshot:
        if self._state is None or not self._state.retake():
            self._state = Snapshot().add_forward_state(self._stateful)
        return self._state


def _is_new(job: Job, ranges: input_range.Ranges) -> bool:
    """Whether no audit of these weights covers inputs of these sizes."""
    root = record(job.model)
    limits = input_limits(root, job.by_hand, root.audited_ranges, len(ranges))
    return on_any_rank(job.model, not root.inference_batches or not lies_within(ranges, limits))


def _audit_failure(job: Job, batch: Batch) -> bool:
    return bool(audit(job, batch, "after_failure").pinned)


def _audit_if_due(job: Job, batch: Batch, read_sizes: bool = True) -> bool:
    """Returns whether that made new pins."""
    root, ranges = record(job.model), input_range.read(batch[0]) if read_sizes else []
    if not (_is_new(job, ranges) or is_due(root.inference_batches)):
        root.inference_batches += 1
        return False
    # A routine audit never blocks other threads. It stays due until the model is free.
    with root.lock.writing(wait=_is_new(job, ranges)) as alone:
        if not (alone and (_is_new(job, ranges) or is_due(root.inference_batches))):
            root.inference_batches += alone
            return False
        found = audit(job, batch)
        if not found.broken:  # Otherwise there was nothing to compare with, so the next batch is audited too.
            earlier = root.audited_ranges if root.inference_batches else []
            root.audited_ranges = input_range.extended(earlier, ranges, found.near_overflow)
            root.inference_batches += 1
        return bool(found.pinned)


def call_by_hand(model: nn.Module, args: Any, kwargs: Any) -> Any:
    """`model.forward(*args, **kwargs)`, for a call that is not part of one of the Learner's."""
    root, batch = record(model), ((args, kwargs), ())
    job = Job(model, lambda xb, yb: model.forward(*xb[0], **xb[1]), by_hand=True)
    with root.lock.reading(), rng.sharing():
        if not root.audited or is_sharded(model) or not is_eager(tensors(batch), root.device_type):
            return job.forward(*batch)
        if root.mode is WeightMode.MASTER and torch.is_grad_enabled():  # A training loop must not wait for the device.
            _audit_if_due(job, batch, read_sizes=False)
            return job.forward(*batch)
        if not _is_immutable([*args, *kwargs.values()]):
            # `forward` may add to an argument, such as a cache. The audit gets copies, and there is no second try.
            job.forward = lambda xb, yb: _call_on_copies(model, *xb)
            _audit_if_due(job, batch)
            return model.forward(*args, **kwargs)
        checks = InferenceChecks(all_modules(model))
        while True:
            with suppress(RetryBatchException), checks.watched(job, batch) as check:
                check(output := job.forward(*batch))
                return output


def _is_immutable(values: Any) -> bool:
    plain = (Tensor, int, float, str, type(None))
    return all(isinstance(value, plain) or (type(value) is tuple and _is_immutable(value)) for value in values)


def _call_on_copies(model: nn.Module, args: Any, kwargs: Any) -> Any:
    args, kwargs = copy.deepcopy((args, kwargs), {id(part): part for part in (*all_modules(model), *tensors(args))})
    return model.forward(*args, **kwargs)

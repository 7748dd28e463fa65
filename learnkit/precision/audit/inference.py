"""Audit and check the Learner's inference passes, and the user's direct calls of a half model."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.shards import is_sharded
from learnkit._utils.torch_private import all_modules, is_eager
from learnkit._utils.tree import tensors
from learnkit.precision.audit import input_range
from learnkit.precision.audit.input_range import input_limits, is_due, lies_within
from learnkit.precision.audit.search import audit
from learnkit.precision.audit.together import all_ranks_failed, on_any_rank
from learnkit.precision.audit.trace import Batch, Job, can_be_rescued
from learnkit.precision.record import WeightMode, record
from learnkit.state import rng
from learnkit.state.modules import device_of, is_stock
from learnkit.state.snapshot import Snapshot


@contextmanager
def watched(job: Job, batch: Batch, stateful: list[nn.Module]) -> Iterator[Callable[[Any], None]]:
    """Around one pass, which hands its predictions to the function that is yielded.

    Raises `RetryBatchException` if the pass fails, and there are new pins that fix it.
    """
    root = record(job.model)
    _audit_if_due(job, batch)
    before, pin_changes = Snapshot().add_forward_state(stateful), root.pin_changes

    def retry_if_fixed() -> None:
        with root.lock.writing():
            after = Snapshot().add_forward_state(stateful)
            before.restore()
            pinned_by_another_thread = root.pin_changes != pin_changes
            if pinned_by_another_thread or audit(job, batch, "after_failure").pinned:
                raise RetryBatchException from None
            after.restore()

    def check(pred: Any) -> None:
        ends = [end for t in input_range.dense_floats(pred) if t.numel() for end in t.detach().aminmax()]
        odd = [v for v in _read(ends) if not math.isfinite(v) and not (v < 0 and root.masks)]
        if on_any_rank(job.model, bool(odd)):
            retry_if_fixed()
            root.masks |= bool(odd) and all(v < 0 for v in odd)

    try:
        yield check
    except Exception as error:
        if can_be_rescued(error) and all_ranks_failed(job.model):
            retry_if_fixed()
            root.inference_batches = 0  # The audit of a batch that raises in fp32 too has shown nothing.
        raise


def _read(values: list[Tensor]) -> list[float]:
    return torch.stack([value.to(values[0].device) for value in values]).tolist() if values else []


def _audit_if_due(job: Job, batch: Batch, read_sizes: bool = True) -> None:
    root, ranges = record(job.model), input_range.read(batch[0], device_of(job.model)) if read_sizes else []

    def is_new() -> bool:
        limits = input_limits(root, job.by_hand, root.audited_ranges, len(ranges))
        return on_any_rank(job.model, not root.inference_batches or not lies_within(ranges, limits))

    if is_new() or is_due(root.inference_batches):
        # A routine audit never blocks other threads. It stays due until the model is free.
        with root.lock.writing(wait=is_new()) as alone:
            if not alone:
                return
            if is_new() or is_due(root.inference_batches):
                found = audit(job, batch)
                if found.broken:  # There was nothing to compare with, so the next batch is audited too.
                    return
                earlier = root.audited_ranges if root.inference_batches else []
                root.audited_ranges = input_range.extended(earlier, ranges, found.near_overflow)
            root.inference_batches += 1
    else:
        root.inference_batches += 1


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
        stateful = [module for module in all_modules(model) if module.training or not is_stock(module)]
        while True:
            with suppress(RetryBatchException), watched(job, batch, stateful) as check:
                check(output := job.forward(*batch))
                return output


def _is_immutable(values: Any) -> bool:
    plain = (Tensor, int, float, str, type(None))
    return all(isinstance(value, plain) or (type(value) is tuple and _is_immutable(value)) for value in values)


def _call_on_copies(model: nn.Module, args: Any, kwargs: Any) -> Any:
    args, kwargs = copy.deepcopy((args, kwargs), {id(part): part for part in (*all_modules(model), *tensors(args))})
    return model.forward(*args, **kwargs)

"""The audit of a sharded model. Each pass is a collective, so all ranks must make the same passes.

They therefore audit one rank's batch at a time, and all decide from the same trace.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from learnkit._utils.asserts import OutOfRangeError
from learnkit._utils.collectives import REPORT_TIMEOUT, Group, ProcessError, current_group
from learnkit._utils.shards import is_sharded
from learnkit._utils.torch_private import reset_fsdp
from learnkit._utils.tree import map_tensors
from learnkit.precision.audit import input_range
from learnkit.precision.audit.trace import Batch, Trace
from learnkit.state.modules import device_of


def _group(model: nn.Module) -> Group | None:
    return current_group() if is_sharded(model) else None


def on_any_rank(model: nn.Module, flag: bool) -> bool:
    group = _group(model)
    return flag if group is None else any(group.gather(flag, "whether to audit"))


def all_ranks_failed(model: nn.Module) -> bool:
    """After an error in a pass. If the others are still in it, there can be no audit."""
    if (group := _group(model)) is None:
        return True
    try:
        group.gather(None, "a failed pass", REPORT_TIMEOUT)
    except ProcessError:
        return False
    reset_fsdp(model)
    return True


def ranks_to_audit(model: nn.Module, batch: Batch, routine: bool) -> list[int]:
    """A routine audit takes the batches with the largest and the smallest inputs."""
    if (group := _group(model)) is None:
        return [0]
    ranges = group.gather(input_range.read(batch[0]), "an audit")
    if not routine:
        return list(range(group.size))
    least, most = (
        [pick((pair[end] for pair in own), default=0) for own in ranges] for end, pick in enumerate((min, max))
    )
    return sorted({least.index(min(least)), most.index(max(most))})


def batch_of(rank: int, model: nn.Module, batch: Batch) -> Batch:
    if (group := _group(model)) is None:
        return batch
    return _to_device(group.gather(batch if group.rank == rank else None, "the audit's batch")[rank], model)  # type: ignore[no-any-return]


def agreed(found: Trace, model: nn.Module) -> Trace:
    """The first rank's trace, with every rank's samples of its shards' gradients."""
    if (group := _group(model)) is None:
        return found
    reset_fsdp(model)
    own = {spot: t for spot, t in found.samples.items() if spot.kind == "gradient"}
    if found.error is not None and not isinstance(found.error, OutOfRangeError):  # It may not be picklable.
        found = replace(found, error=RuntimeError(f"{type(found.error).__name__}: {found.error}"))
    traces, gradients = zip(*group.gather((None if group.rank else found, own), "a trace"), strict=True)
    first: Trace = traces[0]
    for spot in gradients[0]:
        first.samples[spot] = torch.cat([samples[spot] for samples in gradients if spot in samples])
    first.choices = _to_device(first.choices, model)
    return first


def _to_device(tree: Any, model: nn.Module) -> Any:
    device = device_of(model)
    return map_tensors(lambda t: t.to(device), tree)

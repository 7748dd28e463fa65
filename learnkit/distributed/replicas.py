"""Give every rank the first one's weights, buffers and optimizer state, and RNG streams of its own."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from learnkit._utils.collectives import Group
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import own_buffers, plain_name, unsaved_buffers
from learnkit._utils.tree import HALVES, tensors
from learnkit.distributed.averaging import buckets, flattened
from learnkit.distributed.processes import Processes
from learnkit.engine.events import Run
from learnkit.engine.optim.groups import align_state
from learnkit.precision import masters, precision_of
from learnkit.state import rng
from learnkit.state.checksum import checksum

Place = tuple[nn.Module, str]


def check_alike(run: Run, group: Group) -> None:
    """A collective on tensors of different sizes would hang, or end the process with no message."""
    facts: dict[str, Any] = {"the precision": precision_of(run.model), "the device": run.device.type}
    facts |= {f"the shape of {plain_name(name)}": tuple(p.shape) for name, p in run.model.named_parameters()}
    if run.fitting:
        facts |= {"the number of epochs": run.n_epochs, "the number of trained parameters": len(run.params)}
        facts |= {"the optimizer": type(run.opt).__name__}
    first, *others = group.gather(facts, "the start")
    for rank, theirs in enumerate(others, 1):
        if label := next((label for label in first | theirs if first.get(label) != theirs.get(label)), None):
            raise ValueError(
                f"In process 0 {label} is {first.get(label)}, but in process {rank} it is {theirs.get(label)}. "
                "Every process must set up the same learner."
            )


@torch.inference_mode(False)
def share_weights(run: Run) -> None:
    """Half weights travel as fp32, a bucket at a time: a rank may have a master where another has none."""
    params = dict.fromkeys([*run.model.parameters(), *(params_of(run.opt) if run.fitting else ())])
    for bucket in buckets(p for p in params if not nn.parameter.is_lazy(p)):
        exact = {p: masters.exact_values(p).float() if p.dtype in HALVES else masters.exact_values(p) for p in bucket}
        _broadcast(exact.values(), run.device)
        for p, values in exact.items():
            if p.dtype in HALVES and run.world.rank:
                masters.assign(p, values)


def start_alike(run: Run) -> None:
    assert isinstance(run.world, Processes)
    check_alike(run, run.world.group)
    share_weights(run)


def share_optimizer(run: Run, group: Group) -> None:
    """It differs after a `load` or a fit in one process alone."""
    if _differ(tensors(list(run.opt.state.values())), group):
        state = group.first(run.opt.state_dict())
        if group.rank:
            run.opt.load_state_dict(state)
            align_state(run.opt)


def correct_drift(run: Run, group: Group) -> None:
    if not _differ((p for p in run.model.parameters() if p.requires_grad or not masters.arrived_half(p)), group):
        return
    if group.rank == 0:
        warnings.warn(
            "The processes' weights had drifted apart, and all now have the first one's. Look for a learning rate that "
            "differs among them, or for a callback or a layer that changes weights or gradients differently in each.",
            stacklevel=2,
        )
    share_weights(run)


def buffers_of(model: nn.Module, statistics: bool = True) -> list[Place]:
    """The buffers in the model's `state_dict`. Running `statistics` do not affect a training pass."""
    return [
        (module, name)
        for module in model.modules()
        if statistics or not hasattr(module, "track_running_stats")
        for name, _ in module.named_buffers(recurse=False)
        if name not in unsaved_buffers(module)
    ]


def share_buffers(places: list[Place], device: torch.device, group: Group) -> None:
    found = [getattr(module, name) for module, name in places]
    plain = all(type(t) is Tensor and t.layout == torch.strided and 0 not in t.stride() for t in found)
    layouts = group.numbers([hash(tuple((t.shape, t.itemsize) for t in found))] if plain else [], "the buffers")
    if plain and all(layout == layouts[0] for layout in layouts):
        return _broadcast(found, device)
    first = group.first(found)
    if group.rank and len(first) == len(places):
        for (module, name), value in zip(places, first, strict=True):
            own_buffers(module)[name] = value if value is None else value.to(device)


def _broadcast(found: Iterable[Tensor], device: torch.device) -> None:
    # Through `.data`, so that a graph which saved the tensor does not see an edit.
    with torch.inference_mode():
        for flat in flattened([t.data for t in found if t.layout == torch.strided and t.numel()], device):
            dist.broadcast(flat.view(torch.uint8), 0)  # As bytes, since no backend takes every dtype.


def _differ(found: Iterable[Tensor], group: Group) -> bool:
    return len(set(group.gather(hash(tuple(checksum(t) for t in found if t.layout == torch.strided))))) > 1


@contextmanager
def rng_for_each_rank(device: torch.device, group: Group) -> Iterator[None]:
    """Inside, each process has its own dropout and augmentation. The first draws what it would have drawn alone.

    Generators that were alike before are alike afterwards, so that a seeded script goes on to make the same data.
    """
    first = group.first(rng.global_state(device))
    alike = first.keys() - rng.moved(first, device)
    if group.rank:
        rng.seed_globals(rng.mix(rng.draw_seed(), group.rank), device)
    yield
    after = rng.global_state(device)
    first = group.first(after)
    rng.set_global_state(after | {kind: first[kind] for kind in alike}, device)

"""One parameter's two forms: it holds its fp32 master, or it holds a half copy and keeps the master aside.

The `Parameter` object never changes, only its `.data`. What is kept aside is an attribute of the parameter, so it
follows a tied weight, and it is made of plain types, so `torch.load(weights_only=True)` accepts a saved weight.
"""

import weakref
from typing import TypedDict

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import version
from learnkit._utils.tree import HALVES

MASTER = "_learnkit_master"
ARRIVED_AS = "_learnkit_arrived_as"  # On an fp32 parameter that was widened from this half dtype.
_LENT = "_learnkit_lent"  # On a master's storage.

_BLOCK = 2**21  # Values.
_FEW = 1 / 8  # Below this share of a weight, a list of values and their places is smaller than all its values.


class Master(TypedDict):
    """The exact values of a parameter that holds a rounded copy.

    A weight that arrived in half needs none, unless it was converted to the other half dtype. Then `values` stays in
    the first one, and may hold just the few values at `index` that the conversion changed.
    """

    values: Tensor
    index: Tensor | None
    shape: tuple[int, ...]
    rounded_to: torch.dtype
    version: int  # Of `values`, which `state_dict` lends out.
    copy_when_lent: Tensor | None  # Tells which of the two was edited since, as `.data` leaves the version alone.


def can_be_half(p: Tensor | None) -> bool:
    return type(p) is nn.Parameter and p.dtype in (torch.float32, *HALVES) and p.layout == torch.strided


def arrived_half(p: Tensor) -> bool:
    """Whether the weight came in a half dtype, which still holds its values exactly."""
    if p.dtype in HALVES:
        return (master := _master(p)) is None or master["values"].dtype in HALVES
    return _compact(p.data, vars(p).get(ARRIVED_AS)).dtype in HALVES


def exact_values(p: Tensor, spare_gpu: bool = False) -> Tensor:
    """The weight without rounding, and with any edits of its half copy. It may be in host memory.

    spare_gpu: if that takes a new tensor, make it in host memory.
    """
    if (master := _master(p)) is None:
        return p.data
    values, index, dtype = master["values"], master["index"], master["rounded_to"]
    if index is not None:
        return _patched(_parked(p.data) if spare_gpu else p.data, values.dtype, index, values)
    copy, stale, before = p.data.to(values.device), is_stale(p), master["copy_when_lent"]
    if before is None:
        before = copy if stale else values.to(dtype)
    if not copy.equal(before):
        values.data.copy_(values.where(copy == before, copy))
    if stale:
        p.data.copy_(values)
        set_master(p, values)
    return values


def exact_rows(p: Tensor, rows: slice) -> Tensor:
    """A new fp32 copy of some rows of `exact_values(p)`, which takes no copy of the others."""
    master = _master(p)
    if master is None or (index := master["index"]) is None:
        return exact_values(p)[rows].to(p.device, torch.float32, copy=True)
    block, start = p.data[rows], rows.indices(len(p))[0] * p.shape[1:].numel()
    inside = (index >= start) & (index < start + block.numel())
    return _patched(block, torch.float32, index[inside] - start, master["values"][inside])


def _patched(rounded: Tensor, dtype: torch.dtype, index: Tensor, values: Tensor) -> Tensor:
    """A copy in `dtype` with the exact `values` at the flat `index`, but for those that were edited since.

    `take` and `put_` would do, but MPS lacks them and deterministic mode refuses `put_`.
    """
    index, values = index.to(rounded.device), values.to(rounded.device)
    held, flat = rounded.flatten()[index], rounded.flatten().to(dtype, copy=True)
    flat[index] = values.to(dtype).where(held == values.to(rounded.dtype), held.to(dtype))
    return flat.view(rounded.shape)


def row_blocks(p: Tensor) -> list[slice]:
    """For work on a large matrix, such as a vocabulary's, that is to copy only a part of it at a time."""
    step = max(1, _BLOCK // max(1, p.shape[1:].numel()))
    return [slice(start, start + step) for start in range(0, len(p), step)]


def lend(p: Tensor) -> Tensor:
    """`exact_values` for someone who may write to them, as people do through a `state_dict`."""
    values = exact_values(p, spare_gpu=True)
    if (master := _master(p)) is not None and master["index"] is None:
        vars(p)[MASTER] = master | {"copy_when_lent": p.data.to(values.device, copy=True)}
    lent = values.detach()
    if values.layout == torch.strided and _lent(values) is None:
        vars(values.untyped_storage())[_LENT] = weakref.ref(lent)
    return lent


def _lent(values: Tensor) -> Tensor | None:
    """The tensor that `lend` gave out for these values, if it is still in use. Only its version shows edits."""
    reference = vars(values.untyped_storage()).get(_LENT) if values.layout == torch.strided else None
    lent = reference and reference()
    return lent if lent is not None and lent.is_set_to(values) else None


def is_stale(p: Tensor) -> bool:
    """Whether the master may have been edited since the half copy was made. `exact_values` updates the copy."""
    master = p.__dict__.get(MASTER)
    return master is not None and (
        master["copy_when_lent"] is not None or master["version"] != version(master["values"])
    )


def widen(p: Tensor) -> None:
    """Have the parameter hold its master, or fp32 values made from it if it has none."""
    if p.dtype in HALVES or MASTER in vars(p):
        exact = master_on_device(p) if has_whole_master_on_host(p) else exact_values(p)
        same_layout = exact.layout != torch.strided or exact.stride() == p.data.stride()
        wide = exact.to(p.device, torch.float32)
        p.data = wide if same_layout else torch.empty_like(p.data, dtype=torch.float32).copy_(wide)
        vars(p).pop(MASTER, None)
        mark_arrived_half(p, exact.dtype)
    if p.grad is not None and p.grad.dtype in HALVES:
        p.grad = p.grad.float()


def has_whole_master_on_host(p: Tensor) -> bool:
    """Whether it is a half copy on a GPU, of fp32 values that nobody has edited since."""
    if (master := _master(p)) is None or not p.is_cuda or is_stale(p):
        return False
    return (master["values"].dtype, master["rounded_to"]) == (torch.float32, p.dtype)


@torch.inference_mode(False)
def master_on_device(p: Tensor) -> Tensor:
    """`exact_values` on the GPU, if `has_whole_master_on_host`. Edits are found there, with no read."""
    wide = torch.empty_like(p.data, dtype=torch.float32).copy_(vars(p)[MASTER]["values"])
    for rows in row_blocks(p) if p.ndim else [...]:
        exact, held = wide[rows], p.data[rows]
        torch.where(exact.to(held.dtype) == held, exact, held, out=exact)
    return wide


def mark_arrived_half(p: Tensor, dtype: torch.dtype) -> None:
    """Note that an fp32 weight came from values in `dtype`, so that it needs no master until it is trained."""
    if p.dtype == torch.float32 and dtype in HALVES:
        vars(p)[ARRIVED_AS] = dtype


def narrow(p: Tensor, dtype: torch.dtype) -> None:
    """Have the parameter hold a copy in `dtype`."""
    if p.dtype != dtype:
        exact = _compact(exact_values(p), vars(p).get(ARRIVED_AS))
        copy, parked = exact.to(p.device, dtype), _parked(exact)
        p.data = copy
        vars(p).pop(ARRIVED_AS, None)
        set_master(p, parked if (lent := _lent(parked)) is None else lent.detach())


def assign(p: Tensor, values: Tensor) -> None:
    """`p.copy_(values)`, without the rounding."""
    if p.dtype in HALVES:
        dtype = p.dtype if (master := _master(p)) is None else master["values"].dtype
        exact = _parked(values.detach())
        if dtype not in HALVES or exact.dtype not in HALVES:
            exact = _compact(exact.float(), dtype if dtype in HALVES else None)
        set_master(p, exact if exact.dtype == p.dtype else exact.clone())
    p.data.copy_(values)


def swap_in(p: Tensor, values: Tensor) -> None:
    """As `assign`, but on new storage, so that a `Snapshot` without values undoes it. `values` is not copied."""
    p.data = values.to(p.device, p.dtype)
    set_master(p, values)


def set_master(p: Tensor, values: Tensor) -> None:
    """Keep `values` as the exact form of the half copy that `p` holds."""
    vars(p).pop(MASTER, None)
    if values.dtype == p.dtype:
        return
    index = None
    if values.dtype in HALVES:
        changed = values.to(p.dtype).to(values.dtype) != values
        if changed.count_nonzero() < _FEW * values.numel():
            index = changed.flatten().nonzero()[:, 0]
            values = values.flatten()[index]
    vars(p)[MASTER] = Master(
        values=values,
        index=index,
        shape=tuple(p.shape),
        rounded_to=p.dtype,
        version=version(values),
        copy_when_lent=None,
    )


def _master(p: Tensor) -> Master | None:
    """None also if `.data` was replaced by a tensor of another shape."""
    master: Master | None = p.__dict__.get(MASTER)
    return master if master is not None and master["shape"] == p.shape else None


def _compact(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`values` in the half `dtype`, if that holds them exactly."""
    if dtype is not None and (half := values.to(dtype)).to(values.dtype).equal(values):
        return half
    return values


def _parked(values: Tensor) -> Tensor:
    """A master waits in host memory. On MPS that is the same memory."""
    return values.cpu() if values.is_cuda else values

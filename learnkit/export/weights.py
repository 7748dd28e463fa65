"""A model's tensors as safetensors takes them, and the way back into a model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from learnkit.export.audited import Audited
from learnkit.export.fingerprint import difference
from learnkit.precision.convert import DTYPES, device_of
from learnkit.precision.forward import widen
from learnkit.precision.trace import untraceable
from learnkit.torch_private import edits, own_buffers, own_parameters
from learnkit.tree import map_tensors, take_rows, tensors


def pack(subject: Audited, inputs: tuple[Any, ...] | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, and the notes that `unpack` needs. With `inputs`, the model's constants too."""
    state = subject.model.state_dict(keep_vars=True)
    constants = {} if inputs is None else _constants(subject, inputs, state)
    stored: dict[str, Tensor] = {}
    notes: dict[str, Any] = {"tied": {}, "complex": [], "sparse": {}, "plain": {}, "constants": list(constants)}
    first: dict[Tensor, str] = {}
    for name, t in (state | constants).items():
        if not isinstance(t, Tensor):
            notes["plain"][name] = _as_json(name, t)
        elif nn.parameter.is_lazy(t):
            raise ValueError(f"{name} belongs to a lazy module that has never run, so it has no values to export.")
        elif first.setdefault(t, name) != name:
            notes["tied"][name] = first[t]
        elif t.layout != torch.strided:
            sparse = t.detach().to_sparse_coo().coalesce()
            stored[f"{name}.indices"], stored[f"{name}.values"] = _whole(sparse.indices()), _whole(sparse.values())
            notes["sparse"][name] = list(t.shape)
        elif t.is_complex():
            stored[name] = _whole(torch.view_as_real(t.detach().resolve_conj()))
            notes["complex"].append(name)
        else:
            stored[name] = _whole(t, DTYPES[subject.precision] if t in subject.halved else t.dtype)
    return stored, notes


def _whole(t: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """safetensors refuses tensors that share memory or are not contiguous."""
    return torch.empty(t.shape, dtype=dtype or t.dtype, device="cpu").copy_(t.detach())


def _as_json(name: str, value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if json.loads(json.dumps(value)) == value:
            return value
    raise TypeError(
        f"The model's state holds a {type(value).__name__} at {name}, which an export cannot store. "
        "Have get_extra_state return one tensor, or only dicts, lists, numbers and text."
    )


def _constants(subject: Audited, inputs: tuple[Any, ...], state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Tensors that `state_dict` leaves out but predictions depend on, such as `self.projection = torch.randn(...)`.

    They are those that a forward pass reads and does not change. The rest are caches, and may hold training data.
    """
    model = subject.model
    loose = {name: (t, _edits(t)) for name, t in _loose(model).items() if name not in state}
    if not loose:
        return {}
    for rows in (slice(2), slice(None)):
        with suppress(Exception), untraceable(model):
            xb = map_tensors(Tensor.clone, take_rows(inputs, rows))
            with _Reads() as reads:
                subject.call(model, xb, ())
            after = _loose(model)
            kept = {name: t for name, (t, count) in loose.items() if after.get(name) is t and _edits(t) == count}
            return {name: t for name, t in kept.items() if id(t) in reads.ids}
    return {}


def _edits(t: Tensor) -> int:
    return 0 if t.is_inference() else edits(t)


def _loose(model: nn.Module) -> dict[str, Tensor]:
    found = dict(model.named_buffers())
    for prefix, module in model.named_modules():
        found |= {f"{prefix}.{name}".lstrip("."): t for name, t in vars(module).items() if isinstance(t, Tensor)}
    return found


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors(result) or getattr(func, "__name__", "") in ("item", "tolist", "__float__", "__int__", "__bool__"):
            self.ids.update(map(id, tensors((args, kwargs))))
        return result


def unpack(stored: Mapping[str, Tensor], notes: Mapping[str, Any]) -> dict[str, Any]:
    """The state as the model had it, half tensors apart."""
    state: dict[str, Any] = {**stored, **notes["plain"]}
    for name, shape in notes["sparse"].items():
        indices, values = state.pop(f"{name}.indices"), state.pop(f"{name}.values")
        state[name] = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    for name in notes["complex"]:
        state[name] = torch.view_as_complex(state[name])
    for name, original in notes["tied"].items():
        state[name] = state[original]
    if not set(notes["constants"]) <= {name for name, t in state.items() if isinstance(t, Tensor)}:
        raise ValueError("A constant has no values.")
    return state


def restore(model: nn.Module, state: Mapping[str, Any], description: Mapping[str, Any], check: bool) -> str | None:
    """Put `state` into a plain fp32 model and leave it in eval mode. Returns how the model differs, if it does."""
    if found := _misfit(model, state, description["tensors"]):
        return found
    _fill(model, state, description["tensors"], device_of(model))
    model.eval()
    if not check or description["fingerprint"] is None:
        return None
    found = difference(model, description["inputs"], description["fingerprint"], description["small_fingerprint"])
    return found and f"on a test input {found}"


def _misfit(model: nn.Module, state: Mapping[str, Any], notes: Mapping[str, Any]) -> str | None:
    """The first difference between the model's tensors and the file's, if there is one."""
    own, wanted = model.state_dict(keep_vars=True), [name for name in state if name not in notes["constants"]]
    if missing := [name for name in wanted if name not in own]:
        return f"the file has {_some(missing)}, which the model lacks"
    if extra := [name for name in own if name not in state]:
        return f"the model has {_some(extra)}, which the file lacks"
    first: dict[Tensor, str] = {}
    for name, t in own.items():
        if not isinstance(t, Tensor) or nn.parameter.is_lazy(t) or name.endswith("_extra_state"):
            continue
        if (shape := getattr(state[name], "shape", ())) != t.shape:
            return f"{name} has shape {tuple(shape)} in the file and {tuple(t.shape)} in the model"
        if state[first.setdefault(t, name)] is not state[name]:
            return f"{first[t]} and {name} are one tensor in the model, and two in the file"
    return None


def _some(names: list[str]) -> str:
    return ", ".join(name[:100] for name in names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _fill(model: nn.Module, state: Mapping[str, Any], notes: Mapping[str, Any], device: torch.device) -> None:
    """Copy a state that fits into a plain fp32 model."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for name, original in notes["tied"].items():
        if name in params and original in params:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, params[original])
    if {state[name].dtype for name in params if name in state} == {torch.float64}:
        model.double()
    own = model.state_dict(keep_vars=True)  # It carries the modules' versions, which loading consults.
    for name, t in own.items():
        own[name] = state[name]
        if isinstance(t, Tensor) and not nn.parameter.is_lazy(t) and t.layout != torch.strided:
            own[name] = state[name].to_sparse(layout=t.layout)
    model.load_state_dict(own)
    modules = dict(model.named_modules())
    for name in notes["constants"]:
        owner, _, leaf = name.rpartition(".")
        for table in (own_buffers(modules[owner]), vars(modules[owner])) if owner in modules else ():
            if leaf in table and isinstance(table[leaf], Tensor | None):
                table[leaf] = widen(state[name].to(device, copy=True))


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """If the block fails, the model holds the tensors and the values that it had."""
    tables = [table for m in model.modules() for table in (own_parameters(m), own_buffers(m), vars(m))]
    contents = [{name: t for name, t in table.items() if isinstance(t, Tensor)} for table in tables]
    values = {t: t.detach().clone() for t in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(t)}
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    except BaseException:
        for module, mode in modes.items():
            module.training = mode
        for table, content in zip(tables, contents, strict=True):
            for name, t in content.items():
                table[name] = t
        for t, value in values.items():
            t.data = value
        raise

"""A model's tensors as safetensors takes them, and the way back into a model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import plain_name
from learnkit.checkpoint.state_dicts import MismatchError, load_constants, load_weights
from learnkit.export.audited import Audited
from learnkit.export.constants import unsaved_tensors


def pack(subject: Audited) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to store, without the names that compiling adds, and the notes that `unpack` needs."""
    state = {plain_name(name): t for name, t in subject.model.state_dict(keep_vars=True).items()}
    constants = {name: t for name, t in unsaved_tensors(subject.model).items() if name in subject.constants}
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
            sparse = t.detach().to_sparse().coalesce()
            stored[f"{name}.indices"], stored[f"{name}.values"] = _whole(sparse.indices()), _whole(sparse.values())
            notes["sparse"][name] = list(t.shape)
        elif t.is_quantized:
            raise TypeError(f"{name} is quantized, which an export cannot store. Export before you quantize.")
        elif t.is_complex():
            stored[name] = _whole(torch.view_as_real(t.detach().resolve_conj()))
            notes["complex"].append(name)
        else:
            stored[name] = _whole(t, subject.halved.get(t))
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


def unpack(stored: Mapping[str, Tensor], notes: Mapping[str, Any]) -> dict[str, Any]:
    """The state as the model had it, except that halved tensors stay half."""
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


def restore(model: nn.Module, state: Mapping[str, Any], description: Mapping[str, Any]) -> str | None:
    """Load `state`, and leave the model in eval mode. Returns how the weights do not fit, if they do not."""
    notes = description["tensors"]
    modules = {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}
    params = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
    for name, original in notes["tied"].items():
        owner, _, leaf = name.rpartition(".")
        if name in params and original in params and params[name] is not params[original]:
            setattr(modules[owner], leaf, params[original])
    if {state[name].dtype for name in params if name in state} == {torch.float64}:
        model.double()
    try:
        load_weights(model, {name: value for name, value in state.items() if name not in notes["constants"]})
        load_constants(model, {name: state[name] for name in notes["constants"]})
    except (MismatchError, RuntimeError) as error:  # torch raises the second for a buffer of another shape.
        return str(error)
    model.eval()
    return None

"""A model's output for a made-up input. It shows at load whether a model computes what the exported one did.

The weights alone cannot show that: they also fit a model with another activation or another number of heads. A real
batch would put the user's data into the file.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.tree import cast_floats, map_tensors, tensors
from learnkit.engine.calls.model_call import ModelCall
from learnkit.export.on_cpu import cpu_dry_run
from learnkit.precision.audit.faults import relative_error
from learnkit.state.modules import device_of, exact_dtype

_LONGEST_AXIS, _MOST_VALUES, _KEPT = 4096, 2**24, 32
_SMALL_IMAGE = 64
_TOLERANCE = 0.01
DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)
}

Inputs = list[dict[str, Any]]
"""The shape and dtype of each input for one item, and its key if the inputs are a dict."""


def describe_inputs(xb: tuple[Any, ...]) -> Inputs | None:
    """None if the inputs are not plain tensors."""
    keyed = len(xb) == 1 and isinstance(xb[0], Mapping)
    named = [(key, t) for key, t in xb[0].items() if isinstance(t, Tensor)] if keyed else [(None, t) for t in xb]
    if not all(isinstance(t, Tensor) and t.dtype in DTYPES.values() and not t.is_nested for _, t in named):
        return None
    return [{"key": key, "shape": list(t.shape[1:]), "dtype": str(t.dtype).removeprefix("torch.")} for key, t in named]


def made_up(inputs: Inputs, small: bool = False) -> tuple[Any, ...]:
    """Two rows on the CPU, with floats from 0 to 1 and integers that are 0 or 1. Stored fingerprints depend on them."""
    shapes = [[min(n, _SMALL_IMAGE) if small and i else n for i, n in enumerate(spec["shape"])] for spec in inputs]
    sound = all(
        type(n) is int and 0 < n <= (_LONGEST_AXIS if len(shape) > 1 else _MOST_VALUES)
        for shape in shapes
        for n in shape
    )
    if not sound or sum(map(math.prod, shapes)) > _MOST_VALUES:
        raise ValueError(f"Inputs of shape {str(shapes)[:100]} are too large to be made up.")
    values = []
    for spec, shape in zip(inputs, shapes, strict=True):
        dtype, steps = DTYPES[spec["dtype"]], (torch.arange(2 * math.prod(shape), device="cpu") * 618 + 700) % 997 + 1
        values.append((steps / 998 if dtype.is_floating_point else steps > 300).reshape(2, *shape).to(dtype))
    if inputs and inputs[0]["key"] is not None:
        return ({spec["key"]: value for spec, value in zip(inputs, values, strict=True)},)
    return tuple(values)


def predict(model: nn.Module, description: Mapping[str, Any]) -> Any:
    """The output for the made-up input. Call it inside `cpu_dry_run`."""
    xb = made_up(description["inputs"], description["small_fingerprint"])
    return map_tensors(Tensor.clone, ModelCall(model)(model, cast_floats(xb, exact_dtype(model)), ()))


def take(model: nn.Module, description: Mapping[str, Any], rounded: Mapping[Tensor, Tensor]) -> list[float] | None:
    """With the `rounded` weights that the file will hold. None if the model refuses the input, or is random."""
    if description["inputs"] is None or (_has_torchscript(model) and (rounded or device_of(model).type != "cpu")):
        return None
    try:
        with cpu_dry_run(model, rounded):
            first, second = (_sample(predict(model, description)) for _ in range(2))
    except Exception:
        return None
    repeats = len(first) and first.isfinite().all() and relative_error(first, second) < 1e-5
    return first.tolist() if repeats else None


def difference(model: nn.Module, description: Mapping[str, Any]) -> str | None:
    """How the output of a model in eval mode differs from the stored fingerprint, if it does."""
    if (expected := description["fingerprint"]) is None or (_has_torchscript(model) and device_of(model).type != "cpu"):
        return None
    try:
        with cpu_dry_run(model):
            found = _sample(predict(model, description))
    except Exception as error:
        return f"on a test input it raises {type(error).__name__}: {str(error)[:200]}"
    if len(found) != len(expected):
        return "on a test input its output has another shape"
    off = relative_error(found.new_tensor(expected), found, 1e-6)
    return f"on a test input its output is off by {off:.0%}" if off > _TOLERANCE else None


def _sample(pred: Any) -> Tensor:
    flat = torch.cat([t.flatten().float() for t in tensors(pred) if t.is_floating_point()])
    return flat if len(flat) <= _KEPT else flat[torch.arange(_KEPT) * (len(flat) - 1) // (_KEPT - 1)]


def _has_torchscript(model: nn.Module) -> bool:
    """Its ops read their weights directly, where `cpu_dry_run` cannot replace them."""
    return any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())

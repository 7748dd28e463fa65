"""A model's answer to a made-up input. It shows at load whether a model computes what the exported one did.

The weights alone cannot show that: they also fit a model with another activation or another number of heads.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import plain_name
from learnkit._utils.tree import cast_floats, tensors
from learnkit.engine.calls.model_call import ModelCall
from learnkit.export.contents import fp32_pass, loose_tensors
from learnkit.precision.audit.faults import relative_error
from learnkit.precision.switch import exact_dtype
from learnkit.state.modules import device_of

_LONGEST_AXIS, _MOST_VALUES, _KEPT = 4096, 2**24, 32
_SMALL_IMAGE = 64
_TOLERANCE, _GPU_TOLERANCE = 0.01, 0.1  # A GPU may round the inputs of fp32 convolutions and products.
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float32, torch.float64, torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)
}

Inputs = list[dict[str, Any]]
"""The shape and dtype of each input for one item, and its key if the inputs are a dict."""


def describe_inputs(xb: tuple[Any, ...]) -> Inputs | None:
    """None if the inputs are not plain tensors."""
    keyed = len(xb) == 1 and isinstance(xb[0], Mapping)
    named = [(key, t) for key, t in xb[0].items() if isinstance(t, Tensor)] if keyed else [(None, t) for t in xb]
    if not all(isinstance(t, Tensor) and t.dtype in _DTYPES.values() and not t.is_nested for _, t in named):
        return None
    return [{"key": key, "shape": list(t.shape[1:]), "dtype": str(t.dtype).removeprefix("torch.")} for key, t in named]


def made_up(inputs: Inputs, device: torch.device, small: bool = False) -> tuple[Any, ...]:
    """Two rows, with floats between 0 and 1 and integers that are 0 or 1. No random generator is involved."""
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
        dtype, steps = _DTYPES[spec["dtype"]], (torch.arange(2 * math.prod(shape)) * 618 + 700) % 997 + 1
        values.append((steps / 998 if dtype.is_floating_point else steps > 300).reshape(2, *shape).to(device, dtype))
    if inputs and inputs[0]["key"] is not None:
        return ({spec["key"]: value for spec, value in zip(inputs, values, strict=True)},)
    return tuple(values)


def take(model: nn.Module, inputs: Inputs | None, state: Mapping[str, Any], small: bool) -> list[float] | None:
    """The answer on a CPU, with the values of `state` that the file will hold. None if there is no steady one."""
    if inputs is None:
        return None
    own = loose_tensors(model) | dict(model.named_parameters())
    changed = {name: t for name, t in own.items() if not t.is_cpu or state.get(plain_name(name), t).dtype != t.dtype}
    substitutes = {name: state.get(plain_name(name), t).to("cpu", t.dtype) for name, t in changed.items()}

    def net(*args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(model, substitutes, args, kwargs) if substitutes else model(*args, **kwargs)

    try:
        with fp32_pass(model, substitutes.values()):
            first, second = (_answer(model, net, made_up(inputs, torch.device("cpu"), small)) for _ in range(2))
    except Exception:  # The model may refuse an input that is made up.
        return None
    steady = len(first) and first.isfinite().all() and relative_error(first, second) < 1e-5
    return first.tolist() if steady else None


def difference(model: nn.Module, inputs: Inputs, expected: list[float], small: bool) -> str | None:
    """How the answer of an fp32 model in eval mode differs from `expected`, if it does."""
    try:
        with fp32_pass(model), torch.no_grad():
            found = _answer(model, model, made_up(inputs, device_of(model), small))
    except Exception as error:
        return f"it raises {type(error).__name__}: {str(error)[:200]}"
    if len(found) != len(expected):
        return "its output has another shape"
    off = relative_error(torch.tensor(expected, dtype=torch.float32), found, 1e-6)
    allowed = _TOLERANCE if device_of(model).type == "cpu" else _GPU_TOLERANCE
    return f"its output is off by {off:.0%}" if off > allowed else None


def _answer(model: nn.Module, net: Any, xb: tuple[Any, ...]) -> Tensor:
    pred = ModelCall(model)(net, cast_floats(xb, exact_dtype(model)), ())
    flat = torch.cat([t.detach().flatten().cpu().float() for t in tensors(pred) if t.is_floating_point()])
    return flat if len(flat) <= _KEPT else flat[torch.arange(_KEPT) * (len(flat) - 1) // (_KEPT - 1)]

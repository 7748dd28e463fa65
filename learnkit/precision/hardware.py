"""What a device will make of a precision."""

from contextlib import suppress

import torch

from learnkit.precision.cpu_kernels.overrides import has_cpu_arithmetic
from learnkit.precision.record import DTYPES, Precision

_FIRST_TENSOR_CORES = {"fp16": (7, 0), "bf16": (8, 0)}  # NVIDIA's compute capabilities.


def is_slow_in(device: torch.device, precision: Precision) -> bool:
    """Whether the device is known to lack arithmetic for this half precision."""
    if device.type == "cuda" and torch.version.hip is None:
        return torch.cuda.get_device_capability(device) < _FIRST_TENSOR_CORES[precision]
    return device.type == "cpu" and not has_cpu_arithmetic(DTYPES[precision])


def card_name(device: torch.device) -> str:
    """Or "", since the name is no reason for a fit to fail."""
    with suppress(Exception):
        return torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return ""


def plan(device: torch.device, precision: Precision, processes: int) -> str:
    """The message with which a learner's first fit starts."""
    name = card_name(device)
    where = "the CPU" if device.type == "cpu" else f"{device} ({name})" if name else str(device)
    among = f", as the first of {processes} processes" if processes > 1 else ""
    message = f"Training in {precision} on {where}{among}."
    if precision == "fp32" or not is_slow_in(device, precision):
        return message
    other: Precision = "bf16" if precision == "fp16" else "fp16"
    advice = "" if is_slow_in(device, other) else f" to_{other}() saves both."
    return f"{message} It has no fast {precision} arithmetic, so this saves memory, not time.{advice}"

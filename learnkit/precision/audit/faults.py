"""Compare a half pass with the fp32 one, and find the first place where it goes wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

import torch
from torch import Tensor

from learnkit.precision.audit import thresholds
from learnkit.precision.audit.input_range import dense_floats
from learnkit.precision.audit.regression import RegressionTargets
from learnkit.precision.audit.trace import Batch, Spot, Trace

Cause = Literal["data", "model", "loss", "gradient"]


@dataclass
class Fault:
    index: int  # How far the pass got.
    suspects: list[str]  # The likeliest first.
    reason: str
    certain: bool  # An exception or a non-finite value, rather than an error that may be the noise of a few rows.


def first_fault(exact: Trace, half: Trace, dtype: torch.dtype, strict_at: int = -1, headroom: int = 1) -> Fault | None:
    """At the index `strict_at` the limit is tighter, by `FIXED_MARGIN`.

    A half value that would overflow if it were `headroom` times larger is a fault too.
    """
    limit, gradient_limit = thresholds.ERROR_LIMIT[dtype], thresholds.GRADIENT_ERROR_LIMIT[dtype]
    info = torch.finfo(dtype)
    errors = list(_errors(exact, half, info.eps))
    worst = worst_gradient = 0.0
    absorbed_at = -1
    for place, (index, spot, error) in enumerate(errors):
        gradient = spot.kind == "gradient"
        allowed = (gradient_limit if gradient else limit) / (thresholds.FIXED_MARGIN if index == strict_at else 1)
        if absorbed_at > 0 and not gradient:
            allowed *= thresholds.AFTER_HARMLESS
        if headroom > 1 and spot in half.narrow and peak_of(exact.samples[spot]) * headroom > info.max:
            return Fault(index, [half.authors[spot]], "a result is close to overflow", certain=True)
        if place < absorbed_at and error < math.inf:
            continue
        jump = max(thresholds.JUMP * worst, thresholds.GRADIENT_JUMP * worst_gradient)
        if error > max(allowed, jump) or error == math.inf:
            if error < math.inf and (end := _absorbed_at(exact, errors, place, _rounding_noise(worst, info.eps))) > 0:
                absorbed_at = end
                continue
            suspects = (
                [*_sources_of_wrong_gradient(exact, half, gradient_limit), spot.module]
                if gradient
                else [half.authors[spot]]
            )
            what = {"gradient": "the gradient", "loss": "the loss", "state": "its state"}.get(spot.kind, "a result")
            size = f"{error:.0%}" if error < 10 else f"{error:.2g} times its size"
            how = "is not finite" if error == math.inf else f"is off by {size}"
            return Fault(index, suspects, f"{what} {how}", certain=error == math.inf)
        if gradient:
            worst_gradient = max(worst_gradient, error)
        else:
            worst = max(worst, error)
    if half.error is None:
        return None
    message = (str(half.error).splitlines() or [""])[0][:100]
    # In backward, the culprit is the first module whose input got no gradient.
    unreached = [spot.module for spot in exact.flows if spot not in half.flows]
    suspect = (half.stack[-1:] or unreached or [""])[0]
    reached = errors[-1][0] + 1 if errors else 0
    return Fault(reached, [suspect], f"it raises {type(half.error).__name__}: {message}", certain=True)


def suspicious_errors(exact: Trace, half: Trace, dtype: torch.dtype, known: dict[Spot, float]) -> dict[Spot, float]:
    """For traces of an outline: the errors that a fault below it could have caused.

    `first_fault` passes over a fault if its block's output is right, so any that it would find leaves such an error.

    known: errors that a trace of every module has found to be rounding.
    """
    eps, worst, found = torch.finfo(dtype).eps, 0.0, {}
    for _, spot, error in takewhile(lambda each: each[1].kind != "gradient", _errors(exact, half, eps)):
        if spot.kind in ("input", "output"):
            if error > _rounding_noise(max(worst, known.get(spot, 0.0)), eps):
                found[spot] = error
            worst = max(worst, error)
        elif spot.kind == "state" and error > thresholds.ERROR_LIMIT[dtype]:  # Its place in the pass is not known.
            found[spot] = error
    return found


def _rounding_noise(worst: float, eps: float) -> float:
    """The error up to which an output is right, if the worst one before it is `worst`."""
    return max(thresholds.HARMLESS_NOISE * worst, thresholds.HARMLESS_EPS * eps)


def noise_fault(exact: Trace, half: Trace, amounts: list[RegressionTargets]) -> Fault | None:
    """For a pass with no other fault: predictions whose error is too much of their targets' spread."""
    for each in amounts if len(half.outputs) == len(exact.outputs) else ():
        if (noise := each.noise(exact.outputs, half.outputs)) > thresholds.NOISE_OVER_SPREAD:
            reason = f"the predictions are off by {noise:.0%} of the targets' spread"
            return Fault(len(exact.samples), [""], reason, certain=False)
    return None


def _absorbed_at(exact: Trace, errors: list[tuple[int, Spot, float]], start: int, noise: float) -> int:
    """The place where an enclosing module gives correct outputs despite the error at `start`, or -1."""
    depth = exact.depths.get(errors[start][1], 0)
    for place in range(start + 1, len(errors)):
        spot = errors[place][1]
        if exact.depths.get(spot, depth) < depth:
            depth = exact.depths[spot]
            if all(error <= noise for _, other, error in errors[place:] if other[:3] == spot[:3]):
                return place
    return -1


def peak_of(truth: Tensor) -> float:
    """The largest size, leaving out the huge negatives of a mask."""
    return float(truth.where(truth > thresholds.MASK_FP32, 0).abs().max())


def peak_gradient(exact: Trace, pins: dict[str, str]) -> float:
    """The largest of the gradients that half precision would have to hold."""
    own = [t for spot, t in exact.samples.items() if spot.kind == "gradient" and spot.module not in pins]
    return float(torch.cat([*own, *exact.flows.values()]).abs().max()) if own or exact.flows else 0.0


def cause_in_fp32(exact: Trace, batch: Batch) -> Cause | None:
    """Why the fp32 pass is not finite, if it is not."""
    results = [(spot.kind, t) for spot, t in exact.samples.items() if spot.kind not in ("input", "output", "state")]
    if any(len(t) > 1 for kind, t in results if kind == "prediction"):  # A scalar beside those is the model's loss.
        results = [(kind, t) for kind, t in results if kind != "prediction" or len(t) > 1]
    bad = {kind for kind, t in results if not _finite(t, allow_mask=kind == "prediction")}
    if not bad:
        return None
    if not is_finite(batch):
        return "data"
    huge = any(t.abs().max() > thresholds.DIVERGED for kind, t in results if kind == "prediction")
    return "model" if "prediction" in bad or huge else "loss" if "loss" in bad else "gradient"


def is_finite(batch: Batch) -> bool:
    return all(map(_finite, dense_floats(batch)))


def _finite(t: Tensor, allow_mask: bool = False) -> bool:
    return bool((t < math.inf).all() if allow_mask else t.isfinite().all())


def _errors(exact: Trace, half: Trace, eps: float) -> Iterator[tuple[int, Spot, float]]:
    gradients = [t for spot, t in exact.samples.items() if spot.kind == "gradient"]
    largest = max(map(_rms, gradients), default=0.0)
    floors = {"gradient": thresholds.GRADIENT_FLOOR_EPS * eps * largest, "loss": thresholds.LOSS_FLOOR}
    latest: tuple[Tensor | None, Tensor | None, float] = None, None, 0.0
    for index, (spot, truth) in enumerate(exact.samples.items()):
        found = half.samples.get(spot)
        if found is not None and found.shape == truth.shape:
            if latest[0] is not truth or latest[1] is not found:
                floor = _size_of_input(exact, spot) if spot.kind == "state" else floors.get(spot.kind, 0.0)
                latest = truth, found, relative_error(truth, found, floor)
            yield index, spot, latest[2]


def _size_of_input(exact: Trace, state: Spot) -> float:
    """State such as a running mean may be zero but for rounding, so its error is set against what the module got."""
    first = exact.samples.get(Spot("input", state.module, state.call))
    return 0.0 if first is None else _rms(first)


def _sources_of_wrong_gradient(exact: Trace, half: Trace, limit: float) -> list[str]:
    """The first module to pass on a wrong gradient, and any other that has the same input tensor."""
    for spot, truth in exact.flows.items():
        found = half.flows.get(spot)
        if found is not None and found.shape == truth.shape and relative_error(truth, found) > limit:
            return [other.module for other in exact.flows if exact.samples[other] is exact.samples[spot]][::-1]
    return []


def relative_error(truth: Tensor, found: Tensor, floor: float = 0.0) -> float:
    """The root mean square error over the truth's size; infinite if only `found` has a value that is not finite."""
    size, error = _rms(truth), _rms(found - truth)
    if not error < math.inf or not truth.min() >= thresholds.MASK_FP32:
        # Where fp32 has no number either there is nothing to compare, and any huge negative will do for a mask.
        counted = truth.isfinite() & ~((truth < thresholds.MASK_FP32) & (found < thresholds.MASK_HALF))
        truth, found = truth.where(counted, 0), found.where(counted, 0)
        size, error = _rms(truth), _rms(found - truth)
    return error / (size + floor + thresholds.SIZE_FLOOR) if error < math.inf else math.inf


def _rms(t: Tensor) -> float:
    return float(torch.linalg.vector_norm(t.cpu(), dtype=torch.float64)) / math.sqrt(len(t))

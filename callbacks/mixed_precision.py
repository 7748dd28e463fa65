"""Train and predict in half precision, with fp32 master weights and a scaled loss."""

from collections.abc import Iterable, Mapping
from typing import Any

from learnkit._utils.notices import say
from learnkit.engine.events import Callback, Run
from learnkit.precision import LossScaler, Precision
from learnkit.precision.pins import Selector
from learnkit.precision.scaling.scaler import new_scaler
from learnkit.precision.scaling.skipped_batches import SkippedBatches
from learnkit.precision.training.settings import HalfSettings

# From each key in saved files to the scaler's attribute.
_SCALER_STATE = {key: key for key in ("scale", "calibrated", "clean", "probing", "correction")}
_SCALER_STATE["doubted"] = "lowered_last_batch"


class MixedPrecision(Callback):
    """What `learn.to_fp16()` adds. Passed to a single call, it switches the model for that call.

    While it is on, the loop runs with the half policies of `learnkit.precision.training`.

    loss_scale: where the scale starts. None works it out from the first batch.
    dynamic: halve the scale at an overflow, and double it after `growth_interval` clean steps.
    keep_fp32: modules to pin, by name, pattern or class.
    audit: compare half with fp32 now and then, and pin the modules that need it.
    channels_last: the memory format of convolutions in a fit. None is on for CUDA, if the audit can undo it.
    """

    half_settings: HalfSettings
    training_only = True

    def __init__(
        self,
        precision: Precision = "fp16",
        *,
        loss_scale: float | None = None,
        dynamic: bool = True,
        growth_interval: int = 500,
        keep_fp32: Selector | Iterable[Selector] | None = None,
        audit: bool = True,
        channels_last: bool | None = None,
    ) -> None:
        scaler = new_scaler(precision, loss_scale, dynamic, growth_interval)
        self.half_settings = HalfSettings(precision, scaler, keep_fp32, audit, channels_last)

    @property
    def scaler(self) -> LossScaler:
        return self.half_settings.scaler

    @property
    def scalers(self) -> dict[str, LossScaler]:
        """Those of the optimizers that a step has named."""
        return {name: scaler for name, scaler in self.half_settings.scalers.items() if name}

    def after_fit(self, run: Run) -> None:
        precision, skipped = self.half_settings.precision, self.half_settings.skipped
        if skipped.total and not run.trial:
            scale = min(scaler.scale for scaler in self.scalers.values() or [self.scaler])
            say(f"{precision}: skipped {skipped.total} of {run.seen} batches: {skipped.reasons(scale)}.")

    def state_dict(self) -> dict[str, Any]:
        settings, skipped = self.half_settings, self.half_settings.skipped
        return {
            "precision": settings.precision,
            "scaler": _state_of(self.scaler),
            "scalers": {name: _state_of(scaler) for name, scaler in self.scalers.items()},
            "skipped": skipped.total,
            "lost": {"total": skipped.bad, "in_a_row": skipped.bad_in_a_row, "cause": skipped.cause},
            "covered": list(settings.audited_ranges),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        settings, bad = self.half_settings, state["lost"]
        if state["precision"] != settings.precision:
            return
        if self.scaler.dynamic:
            for name, saved in {"": state["scaler"], **state.get("scalers", {})}.items():
                known = {attribute: saved[key] for key, attribute in _SCALER_STATE.items() if key in saved}
                vars(settings.scalers[name]).update(known)
        settings.skipped = SkippedBatches(state["skipped"] - bad["total"], bad["total"], bad["in_a_row"], bad["cause"])
        settings.audited_ranges = list(state.get("covered", ()))


def _state_of(scaler: LossScaler) -> dict[str, Any]:
    return {key: getattr(scaler, name) for key, name in _SCALER_STATE.items()}

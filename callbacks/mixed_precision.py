"""Train and predict with half weights, fp32 masters and a scaled loss."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.notices import say
from learnkit._utils.torch_private import all_modules
from learnkit._utils.tree import cast_floats, map_tensors
from learnkit.callbacks.auditor import Auditor, extremes, is_due
from learnkit.engine.events import Callback, CancelBatchException, RetryBatchException, Run, hooks
from learnkit.precision.audit.search import Findings, largest_whole_number
from learnkit.precision.convert import DTYPES, INPUT, Precision, Record, in_layout, precision_of, record, set_precision
from learnkit.precision.edits import Edits
from learnkit.precision.forward import autocast, half_scope, widen
from learnkit.precision.gradients import Gradients
from learnkit.precision.link import managing
from learnkit.precision.pins import Selector, keep_in_fp32, pins_of, set_pins
from learnkit.precision.scaler import LossScaler, NonFiniteError, new_scaler
from learnkit.precision.skipped_batches import CAUSES, LostBatches
from learnkit.state.snapshot import Snapshot


class MixedPrecision(Callback):
    """What `learn.to_fp16()` adds. Passed to a single call, it switches the model for that call.

    loss_scale: where the scale starts. None works it out from the first batch.
    dynamic: halve the scale at an overflow, and double it after `growth_interval` clean steps.
    keep_fp32: modules to pin, by name, pattern or class.
    audit: compare half with fp32 now and then, and pin the modules that need it.
    channels_last: convolution weights' memory format in a fit. None is on for CUDA, if the audit can undo it.
    """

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
        self.scaler = new_scaler(precision, loss_scale, dynamic, growth_interval)
        self.precision, self.dtype = precision, DTYPES[precision]
        self.keep_fp32, self.audit, self.channels_last = keep_fp32, audit, channels_last
        self.finds_scale = not self.scaler.calibrated
        self.skipped = 0  # In the latest fit: overflows and bad batches together.
        self.lost = LostBatches()
        self._auditor = Auditor(self.dtype)
        self._lowered = False  # The scale was lowered to suit this batch.
        self._input_peaks: list[Tensor] = []
        self._snapshot = Snapshot(())

    def switch(self, model: nn.Module) -> None:
        keep_in_fp32(model, self.keep_fp32)
        set_precision(model, self.precision)

    def around_run(self, run: Run) -> Iterator[None]:
        with ExitStack() as stack:
            if (before := precision_of(run.model)) != self.precision:
                stack.callback(set_precision, run.model, before)
                self.switch(run.model)
            stack.enter_context(half_scope(run.device.type, self.dtype, backward=run.fitting))
            stack.callback(setattr, self, "_snapshot", self._snapshot)  # A callback may predict in mid-fit.
            of_loss = all_modules(run.loss_func) if isinstance(run.loss_func, nn.Module) else []
            # Outside training, torch's own layers keep no state.
            self._snapshot = Snapshot(run.modules + of_loss, stock_layers=run.fitting)
            if run.fitting:
                stack.enter_context(self._training(run))
            yield

    @contextmanager
    def _training(self, run: Run) -> Iterator[None]:
        model, pins = run.model, pins_of(run.model)
        foreign = [cb for cb in run.cbs if not type(cb).__module__.startswith("learnkit.") or type(cb) is Callback]
        late = any(hooks(foreign, event) for event in ("after_backward", "prepare_grads", "before_step"))
        by_default = self.audit and run.device.type == "cuda"
        self.skipped, self.lost, self._lowered = 0, LostBatches(), False
        self._gradients = Gradients(model, run.opt, Edits(always=bool(foreign), late=late))
        layout = in_layout(model, by_default if self.channels_last is None else self.channels_last)
        try:
            with layout, managing(run.opt, self._gradients):
                yield
        except NonFiniteError:
            set_pins(model, pins)  # A model that diverges overflows everywhere, which says nothing of a sound one.
            raise

    def around_batch(self, run: Run) -> Iterator[None]:
        good = False
        try:
            if run.training:
                self._before_training(run)
            elif self.audit:
                self._auditor.before_inference(run)
            self._snapshot.take()
            try:
                yield
            except RetryBatchException:  # Another process may have asked for it.
                self._snapshot.restore()
                raise
            except Exception as error:
                if self.audit:
                    self._auditor.rescue(run, error, self._snapshot)
                raise
            if run.training:
                self._check_gradients(run)
            good = True
        finally:
            if run.training:
                self._gradients.keep() if good else self._gradients.drop()

    def around_forward(self, run: Run) -> Iterator[None]:
        exact, narrow = run.xb, INPUT not in record(run.model).pins
        self._input_peaks = extremes(exact, run.device) if narrow and self.audit else []
        try:
            run.xb = cast_floats(exact, self.dtype) if narrow else exact
            with autocast(run.device.type, self.dtype):
                yield
        finally:
            run.xb = exact
        run.pred = widen(run.pred, contiguous=True)
        if self.audit and not run.training:
            self._auditor.check_predictions(run, self._input_peaks, self._snapshot)

    def after_train(self, run: Run) -> None:
        self._gradients.release()
        if self.lost.in_a_row >= max(run.iter, 2):
            self.lost.give_up()

    def after_validate(self, run: Run) -> None:
        self._auditor.agree(run, Findings())  # Each process has audited its own batches.

    def after_fit(self, run: Run) -> None:
        if self.skipped and not run.trial:
            lost, overflows = self.lost.total, self.skipped - self.lost.total
            reasons = [f"{overflows} overflowed, and the loss scale is now {self.scaler.scale:g}"] * (overflows > 0)
            reasons += [f"in {lost}, {CAUSES[self.lost.cause]}"] * (lost > 0)
            say(f"{self.precision}: skipped {self.skipped} of {run.seen} batches: {'; '.join(reasons)}.")

    def state_dict(self) -> dict[str, Any]:
        counts = {"skipped": self.skipped, "lost": asdict(self.lost), "masks": self._auditor.masks}
        return {"precision": self.precision, "scaler": asdict(self.scaler), **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["precision"] == self.precision:
            options = {"dynamic": self.scaler.dynamic, "growth_interval": self.scaler.growth_interval}
            self.scaler = LossScaler(**state["scaler"] | options) if self.scaler.dynamic else self.scaler
            self.skipped, self.lost, self._auditor.masks = (
                state["skipped"],
                LostBatches(**state["lost"]),
                state["masks"],
            )

    def _before_training(self, run: Run) -> None:
        scaler, auditor = self.scaler, self._auditor
        self._gradients.set_aside()
        if self.audit and not self._lowered and (is_due(run.seen) or scaler.doubted or not scaler.calibrated):
            scale = auditor.agree(run, auditor.look(run, "glance")).scale
            if scale is not None and self.finds_scale:
                scaler.calibrate(scale)
        run.loss_scale = scaler.scale

    def _check_gradients(self, run: Run) -> None:
        """One read from the device tells whether the batch counts."""
        gradients, alarm, peaks = self._gradients, torch.zeros((), device=run.device), self._input_peaks
        gradients.collect(run.loss_scale, alarm)
        edits = gradients.edits.alarm(gradients.pairs)
        overflow, loss, *rest = torch.stack([alarm, run.loss.detach().to(run.device), *peaks, *edits]).tolist()
        if edits and rest.pop():
            gradients.edits.adopt()
        large_input = all(map(math.isfinite, rest)) and max(map(abs, rest), default=0) > largest_whole_number(
            self.dtype
        )
        new_pins = run.world.size > 1 and self._auditor.agreed_at != Record.installs
        try:
            everywhere = run.world.gather((overflow, not math.isfinite(loss), large_input, new_pins))
        except RetryBatchException:  # Another process's backward pass raised, and pins have mended that.
            self._snapshot.restore()
            raise
        overflow, bad_loss, large_input, new_pins = map(any, zip(*everywhere, strict=True))
        if new_pins:
            self._auditor.agree(run, Findings())
        if overflow or bad_loss or large_input:
            gradients.drop()
            gradients.set_aside()
            self._snapshot.restore()
            self._recover(run, bad_loss, large_input)
        self.lost.in_a_row = 0
        self.scaler.doubted, self._lowered = self._lowered, False
        if run.will_step:
            self.scaler.accept()

    def _recover(self, run: Run, bad_loss: bool, large_input: bool) -> None:
        """Run the batch again if pins or a lower scale can save it, and else skip it."""
        scaler, auditor = self.scaler, self._auditor
        run.pred, run.loss = map_tensors(Tensor.detach, run.pred), run.loss.detach()
        looks = self.audit and (bad_loss or large_input or not scaler.probing)
        found = auditor.agree(run, auditor.look(run, "whole" if bad_loss else "halves") if looks else Findings())
        if found.pinned:
            raise RetryBatchException
        overflowed = scaler.dynamic and not bad_loss and not found.broken
        if overflowed and self.finds_scale and found.scale is not None and found.scale < scaler.scale:
            scaler.scale, scaler.clean, self._lowered = found.scale, 0, True
            raise RetryBatchException
        if overflowed:
            scaler.back_off()
            if not scaler.calibrated:
                raise RetryBatchException
        run.skipped, run.has_loss = True, overflowed
        self.skipped, scaler.doubted, self._lowered = self.skipped + 1, self._lowered, False
        if not overflowed:
            self.lost.add(found.broken or ("scale" if not bad_loss and scaler.scale > 1 else "unknown"))
        raise CancelBatchException

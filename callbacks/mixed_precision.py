"""Train and predict with half weights, fp32 masters and a scaled loss."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.distributed.batchnorm import on_own_rows
from learnkit.distributed.group import ProcessError
from learnkit.events import Callback, CancelBatchException, RetryBatchException, Run, Signal
from learnkit.losses import compute_loss
from learnkit.notices import say
from learnkit.precision.audit import Depth, Findings, announce, audit, largest_whole_number
from learnkit.precision.convert import DTYPES, INPUT, Precision, Record, device_of, precision_of, record, set_precision
from learnkit.precision.forward import autocast, half_scope, widen
from learnkit.precision.gradients import Gradients, link
from learnkit.precision.losing import CAUSES, LostBatches
from learnkit.precision.pins import Selector, keep_in_fp32, pins_of, set_pins
from learnkit.precision.scaler import LossScaler, new_scaler
from learnkit.precision.snapshot import Snapshot
from learnkit.precision.trace import Job, is_out_of_memory
from learnkit.torch_private import all_modules
from learnkit.tree import cast_floats, tensors


class MixedPrecision(Callback):
    """What `learn.to_fp16()` adds. Passed to a single call, it switches the model for that call.

    loss_scale: where the scale starts. None works it out from the first batch.
    dynamic: halve the scale at an overflow, and double it after `growth_interval` clean steps.
    keep_fp32: modules to pin, by name, pattern or class.
    audit: compare half with fp32 now and then, and pin the modules that need it.
    channels_last: the memory format of convolution weights. None is on for CUDA, if the audit is there to undo it.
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
        self._masks = False  # The model's output holds -inf in fp32 too.
        self._edits_through_data = False
        self._input_peaks: list[Tensor] = []
        self._snapshot = Snapshot(())
        self._agreed_at = -1  # `Record.installs` when the processes last compared their pins.

    def switch(self, model: nn.Module) -> None:
        keep_in_fp32(model, self.keep_fp32)
        by_default = self.audit and device_of(model).type == "cuda"
        record(model).channels_last = by_default if self.channels_last is None else self.channels_last
        set_precision(model, self.precision)

    def around_run(self, run: Run) -> Iterator[None]:
        with ExitStack() as stack:
            if (before := precision_of(run.model)) != self.precision:
                stack.callback(set_precision, run.model, before)
                self.switch(run.model)
            stack.enter_context(half_scope(run.device.type, self.dtype, backward=run.fitting))
            stack.callback(setattr, self, "_snapshot", self._snapshot)  # A callback may predict in mid-fit.
            # Outside training, torch's own layers keep no state.
            kept = (m for m in all_modules(run.model) if run.fitting or not type(m).__module__.startswith("torch."))
            self._snapshot = Snapshot(kept)
            if run.fitting:
                stack.enter_context(self._training(run))
            yield

    @contextmanager
    def _training(self, run: Run) -> Iterator[None]:
        self.skipped, self.lost, self._gradients = 0, LostBatches(), Gradients(run.model)
        opt = link(run.opt, run.model)
        try:
            opt.managed = self._gradients
            self._gradients.begin()
            yield
        finally:
            opt.managed = None
            self._gradients.end()

    def around_batch(self, run: Run) -> Iterator[None]:
        if run.training:
            self._gradients.set_aside()
        good = False
        try:
            edited = self._before_training(run) if run.training else self._before_inference(run)
            self._snapshot.take()
            try:
                yield
            except RetryBatchException:  # Another process may have asked for it.
                self._snapshot.restore()
                raise
            except Exception as error:
                self._rescue(run, error)
                raise
            if run.training:
                self._check_gradients(run, edited)
            good = True
        finally:
            if run.training:
                self._gradients.keep() if good else self._gradients.drop()

    def around_forward(self, run: Run) -> Iterator[None]:
        exact, narrow = run.xb, INPUT not in record(run.model).pins
        self._input_peaks = _extremes(exact) if narrow and self.audit else []
        try:
            run.xb = cast_floats(exact, self.dtype) if narrow else exact
            with autocast(run.device.type, self.dtype):
                yield
        finally:
            run.xb = exact
        run.pred = widen(run.pred, contiguous=True)
        if self.audit and not run.training:
            self._check_predictions(run)

    def after_train(self, run: Run) -> None:
        if self.lost.in_a_row >= max(run.iter, 2):
            self.lost.give_up()

    def after_validate(self, run: Run) -> None:
        self._agree(run, Findings())  # Each process has audited its own batches, since their numbers may differ.

    def after_fit(self, run: Run) -> None:
        if self.skipped and not run.trial:
            lost, overflows = self.lost.total, self.skipped - self.lost.total
            reasons = [f"{overflows} overflowed, and the loss scale is now {self.scaler.scale:g}"] * (overflows > 0)
            reasons += [f"in {lost}, {CAUSES[self.lost.cause]}"] * (lost > 0)
            say(f"{self.precision}: skipped {self.skipped} of {run.seen} batches: {'; '.join(reasons)}.")

    def state_dict(self) -> dict[str, Any]:
        flags = {name: vars(self)[name] for name in ("skipped", "_masks", "_edits_through_data")}
        return {"precision": self.precision, "scaler": asdict(self.scaler), "lost": asdict(self.lost), "flags": flags}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["precision"] == self.precision:
            options = {"dynamic": self.scaler.dynamic, "growth_interval": self.scaler.growth_interval}
            self.scaler = LossScaler(**state["scaler"] | options) if self.scaler.dynamic else self.scaler
            self.lost = LostBatches(**state["lost"])
            vars(self).update(state["flags"])

    def _before_training(self, run: Run) -> list[Tensor | bool]:
        # An edit through `.data` leaves no mark, so look early in each epoch, and always once there has been one.
        edited = self._gradients.adopt_edits(unmarked=self._edits_through_data or run.iter < 2)
        if self.audit and (_audit_is_due(run.seen) or not self.scaler.calibrated):
            scale = self._agree(run, self._audit(run, "glance")).scale
            if scale is not None and not self.scaler.calibrated:
                self.scaler.scale, self.scaler.calibrated = scale, True
        run.loss_scale = self.scaler.scale
        return edited if run.iter == 1 else []

    def _before_inference(self, run: Run) -> list[Tensor | bool]:
        root = record(run.model)
        if self.audit and _audit_is_due(root.inferred) and self._audit(run, "glance").broken:
            return []  # That batch showed nothing, so the next is audited too.
        root.inferred += 1
        return []

    def _rescue(self, run: Run, error: Exception) -> None:
        if self.audit and not isinstance(error, (Signal, ProcessError)) and not is_out_of_memory(error):
            self._snapshot.restore()
            if self._audit(run, "whole").pinned:
                raise RetryBatchException from None

    def _check_predictions(self, run: Run) -> None:
        extremes = _extremes(run.pred)
        values = torch.stack([*extremes, *self._input_peaks]).tolist() if extremes or self._input_peaks else []
        odd = [v for v in values[: len(extremes)] if not math.isfinite(v) and not (v < 0 and self._masks)]
        if odd or any(largest_whole_number(self.dtype) < abs(v) for v in values[len(extremes) :]):
            after = Snapshot(run.model.modules())
            after.take()
            self._snapshot.restore()
            if self._audit(run, "whole").pinned:
                raise RetryBatchException
            after.restore()
            self._masks |= bool(odd) and all(v < 0 for v in odd)

    def _check_gradients(self, run: Run, edited: list[Tensor | bool]) -> None:
        """One read from the device tells whether the batch counts."""
        alarm, peaks = torch.zeros((), device=run.device), self._input_peaks
        self._gradients.collect(run.loss_scale, alarm)
        edits = [flag.to(run.device) for flag in edited if isinstance(flag, Tensor)]
        overflow, loss, *rest = torch.stack([alarm, run.loss.detach(), *peaks, *edits]).tolist()
        sizes = [abs(value) for value in rest[: len(peaks)]]
        large_input = all(map(math.isfinite, sizes)) and max(sizes, default=0) > largest_whole_number(self.dtype)
        new_pins = run.world.size > 1 and self._agreed_at != Record.installs
        alarms = overflow, not math.isfinite(loss), large_input, any(rest[len(peaks) :]), new_pins
        try:
            everywhere = run.world.gather(alarms)
        except RetryBatchException:  # Another process's backward pass raised, and pins have mended that.
            self._snapshot.restore()
            raise
        overflow, bad_loss, large_input, unmarked_edit, new_pins = map(any, zip(*everywhere, strict=True))
        if new_pins:
            self._agree(run, Findings())
        self._edits_through_data |= unmarked_edit
        if overflow or bad_loss or large_input:
            self._gradients.drop()
            self._gradients.set_aside()
            self._snapshot.restore()
            self._recover(run, bad_loss, large_input)
        self.lost.in_a_row = 0
        if run.will_step:
            self.scaler.accept()

    def _recover(self, run: Run, bad_loss: bool, large_input: bool) -> None:
        """Run the batch again if pins or a lower scale can save it, and else skip it."""
        scaler = self.scaler
        run.pred, run.loss = None, run.loss.detach()
        expected = scaler.probing and not bad_loss and not large_input
        found = self._audit(run, "whole" if bad_loss else "halves") if self.audit and not expected else Findings()
        found = self._agree(run, found)
        if found.pinned:
            raise RetryBatchException
        overflowed = scaler.dynamic and not bad_loss and not found.broken
        if overflowed and self.finds_scale and found.scale is not None and found.scale < scaler.scale:
            scaler.scale, scaler.clean = found.scale, 0
            raise RetryBatchException
        if overflowed:
            scaler.back_off()
            if not scaler.calibrated:
                raise RetryBatchException
        run.skipped, run.has_loss = True, overflowed
        self.skipped += 1
        if not overflowed:
            self.lost.add(found.broken or ("scale" if not bad_loss and scaler.scale > 1 else "unknown"))
        raise CancelBatchException

    def _audit(self, run: Run, depth: Depth) -> Findings:
        loss_func = run.loss_func
        loss = None if loss_func is None else lambda pred, yb: compute_loss(loss_func, pred, yb)
        job = Job(run.model, lambda xb, yb: run.call(run.model, xb, yb), loss, backward=run.training)
        with on_own_rows(run.model):
            return audit(job, (run.xb, run.yb), depth)

    def _agree(self, run: Run, own: Findings) -> Findings:
        """Give every process the pins that any has, and make one finding of theirs."""
        if run.world.size == 1:
            return own
        root, before = record(run.model), pins_of(run.model)
        found, pins, inferred = zip(*run.world.gather((own, before, root.inferred)), strict=True)
        joined = dict(ChainMap(*pins))
        set_pins(run.model, joined)
        announce(run.model, {name: reason for name, reason in joined.items() if name not in before})
        root.inferred, self._agreed_at = max(inferred), Record.installs
        return Findings(
            dict(ChainMap(*(theirs.pinned for theirs in found))),
            min((theirs.scale for theirs in found if theirs.scale is not None), default=None),
            next((theirs.broken for theirs in found if theirs.broken), None),
        )


def _audit_is_due(batches: int) -> bool:
    """Activations grow fastest early on."""
    return batches in (100, 1000) or batches % 2000 == 0


def _extremes(tree: Any) -> list[Tensor]:
    """The least and the greatest value of each dense float tensor, NaN if it holds one."""
    floats = [t for t in tensors(tree) if t.is_floating_point() and t.layout == torch.strided and not t.is_nested]
    return [end for t in floats if t.numel() for end in torch.aminmax(t.detach())]

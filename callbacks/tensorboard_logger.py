"""Log a fit for TensorBoard."""

import importlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

from learnkit.callbacks.scalars import READ_EVERY, Scalar, to_floats
from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.groups import rate_of


class TensorBoardCallback(Callback):
    """Log `batch/loss`, `batch/lr` and `batch/loss_scale`, and each epoch's scores under their own names.

    log_dir: relative to the Learner's `path`. None makes a new folder in `runs`.
    The step is the number of training batches that this callback has seen, over all its fits.
    """

    predictable = True

    def __init__(self, log_dir: str | Path | None = None) -> None:
        try:
            self._new_writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        except ImportError as error:
            raise ImportError("TensorBoardCallback needs TensorBoard: pip install tensorboard") from error
        self._named = log_dir is not None
        self.log_dir = Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}") if log_dir is None else Path(log_dir)
        self.step = 0
        self._resumed = False
        self._latest: dict[str, float] = {}  # What has been written at `step`.
        self._writer: Any = None
        self._pending: list[tuple[str, Scalar, int]] = []  # The tag, the value and the step.

    def around_run(self, run: Run) -> Iterator[None]:
        try:
            yield
        finally:
            if run.fitting and self._writer is not None:
                with self._writer:
                    self._flush()
                self._writer = None

    def after_batch(self, run: Run) -> None:
        if run.training and self._open(run):
            self.step, self._latest = self.step + 1, {}
            if run.has_loss:
                lr = rate_of(run.hypers or run.opt.param_groups[-1])
                self._log({"batch/loss": run.loss.detach(), "batch/lr": lr, "batch/loss_scale": run.loss_scale})
            if len(self._pending) >= READ_EVERY:
                self._flush()

    def after_epoch(self, run: Run) -> None:
        if self._open(run):
            self._log({name: v for name, v in run.record.items() if isinstance(v, Real) or getattr(v, "ndim", 1) == 0})
            self._flush()

    def state_dict(self) -> dict[str, Any]:
        if self._writer is not None:
            self._flush()  # A resumed fit will not see these batches again.
        return {"step": self.step, "log_dir": str(self.log_dir), "latest": dict(self._latest)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.log_dir = state["step"], self.log_dir if self._named else Path(state["log_dir"])
        self._latest, self._resumed = dict(state["latest"]), True

    def _open(self, run: Run) -> bool:
        """Whether this process logs this fit. The writer opens at the first batch, when a resumed fit has its step."""
        if self._writer is None and not run.trial and run.world.rank == 0:
            # A purge hides everything from a step on, including what that step had logged before the checkpoint.
            purge = self.step if self._resumed else None
            self._writer = self._new_writer(str(run.path / self.log_dir.expanduser()), purge_step=purge)
            self._log(self._latest if self._resumed else {})
            self._resumed = False
        return self._writer is not None

    def _log(self, scalars: Mapping[str, Scalar]) -> None:
        self._pending += [(tag, value, self.step) for tag, value in scalars.items()]

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        for (tag, _, step), value in zip(pending, to_floats([value for _, value, _ in pending]), strict=True):
            self._writer.add_scalar(tag, float(value), step)
            if step == self.step:
                self._latest[tag] = float(value)
        self._writer.flush()

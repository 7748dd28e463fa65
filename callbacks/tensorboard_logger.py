"""Log a fit for TensorBoard."""

import importlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.groups import rate_of

READ_EVERY = 50  # Batches. Reading a loss makes the host wait for the device.


class TensorBoardCallback(Callback):
    """Log `batch/loss`, `batch/lr` and `batch/loss_scale`, and each epoch's scores under their own names.

    log_dir: within the Learner's `path`. None makes a new folder in `runs`.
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
        self._active = self._loaded = False
        self._latest: dict[str, float] = {}  # What has been written at `step`.
        self._writer: Any = None
        self._unread: list[tuple[int, Tensor, float, float]] = []

    def around_run(self, run: Run) -> Iterator[None]:
        if not run.fitting or run.trial or run.world.rank:
            yield
            return
        try:
            self._active = True
            yield
        finally:
            self._active = False
            if self._writer is not None:
                with self._writer:
                    self._flush()
                self._writer = None

    def after_batch(self, run: Run) -> None:
        if self._active and run.training:
            self._open(run)
            self.step, self._latest = self.step + 1, {}
            if run.has_loss:
                rate = rate_of(run.hypers or run.opt.param_groups[-1])
                self._unread.append((self.step, run.loss.detach(), rate, run.loss_scale))
            if len(self._unread) >= READ_EVERY:
                self._write_batches()

    def after_epoch(self, run: Run) -> None:
        if self._active:
            self._open(run)
            self._write_batches()
            numbers = {name: v for name, v in run.record.items() if isinstance(v, Real) or getattr(v, "ndim", 1) == 0}
            self._write({name: float(value) for name, value in numbers.items()}, self.step)
            self._writer.flush()

    def state_dict(self) -> dict[str, Any]:
        if self._writer is not None:
            self._flush()  # A resumed fit will not see these batches again.
        return {"step": self.step, "log_dir": str(self.log_dir), "latest": self._latest}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.log_dir = state["step"], self.log_dir if self._named else Path(state["log_dir"])
        self._latest, self._loaded = state["latest"], True

    def _open(self, run: Run) -> None:
        """Not before the first batch, since only then does a resumed fit know its step."""
        if self._writer is None:
            # A purge hides all from a step on, and the checkpoint may have been written in the middle of one.
            purge = self.step if self._loaded else None
            self._writer = self._new_writer(str(run.path / self.log_dir.expanduser()), purge_step=purge)
            for name, value in self._latest.items() if self._loaded else ():
                self._writer.add_scalar(name, value, self.step)
            self._loaded = False

    def _write(self, scalars: dict[str, float], step: int) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        if step == self.step:
            self._latest = self._latest | scalars

    def _flush(self) -> None:
        self._write_batches()
        self._writer.flush()

    def _write_batches(self) -> None:
        batches, self._unread = self._unread, []
        losses = torch.stack([loss for _, loss, _, _ in batches]).tolist() if batches else []
        for (step, _, lr, scale), loss in zip(batches, losses, strict=True):
            self._write({"batch/loss": loss, "batch/lr": float(lr), "batch/loss_scale": scale}, step)

"""Log a fit for TensorBoard."""

import importlib
from collections.abc import Iterator, Mapping
from datetime import datetime
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from learnkit.events import Callback, Run

READ_EVERY = 50  # Batches. Reading a loss makes the host wait for the device.


class TensorBoardCallback(Callback):
    """Log `batch/loss`, `batch/lr` and `batch/loss_scale`, and each epoch's scores under their own names.

    log_dir: within the Learner's `path`. None makes a new folder in `runs`.
    The step is the number of training batches that this callback has seen, over all its fits.
    """

    def __init__(self, log_dir: str | Path | None = None) -> None:
        try:
            self._new_writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        except ImportError as error:
            raise ImportError("TensorBoardCallback needs TensorBoard: pip install tensorboard") from error
        self._named = log_dir is not None
        self.log_dir = Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}") if log_dir is None else Path(log_dir)
        self.step = 0
        self._active = False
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

    def before_train(self, run: Run) -> None:
        if self._active and self._writer is None:
            purge = self.step + 1 if run.resumed else None  # Hides what was logged after the checkpoint.
            self._writer = self._new_writer(str(run.path / self.log_dir), purge_step=purge)

    def after_batch(self, run: Run) -> None:
        if self._writer is not None and run.training:
            self.step += 1
            if run.has_loss:
                self._unread.append((self.step, run.loss.detach(), run.opt.param_groups[-1]["lr"], run.loss_scale))
            if len(self._unread) >= READ_EVERY:
                self._write_batches()

    def after_epoch(self, run: Run) -> None:
        if self._writer is not None:
            self._write_batches()
            for name, value in run.record.items():
                if isinstance(value, (Real, Tensor)):
                    self._writer.add_scalar(name, value, self.step)
            self._writer.flush()

    def state_dict(self) -> dict[str, Any]:
        if self._writer is not None:
            self._flush()  # A resumed fit will not see these batches again.
        return {"step": self.step, "log_dir": str(self.log_dir)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.log_dir = state["step"], self.log_dir if self._named else Path(state["log_dir"])

    def _flush(self) -> None:
        self._write_batches()
        self._writer.flush()

    def _write_batches(self) -> None:
        batches, self._unread = self._unread, []
        losses = torch.stack([loss for _, loss, _, _ in batches]).tolist() if batches else []
        for (step, _, lr, scale), loss in zip(batches, losses, strict=True):
            for name, value in {"loss": loss, "lr": lr, "loss_scale": scale}.items():
                self._writer.add_scalar(f"batch/{name}", value, step)

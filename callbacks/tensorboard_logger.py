"""Log a fit for TensorBoard."""

import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from learnkit.callbacks.experiment_logger import ExperimentLogger, Row
from learnkit.engine.events import Run


class TensorBoardCallback(ExperimentLogger):
    """Log the settings, losses, rates, loss scale, scores and pins for TensorBoard.

    log_dir: relative to the Learner's `path`. None makes a new folder in `runs`.
    every: log the loss, rate and loss scale of every nth batch.
    config: settings of your own, to log with the fit's.
    """

    client_module, client_package = "torch.utils.tensorboard", "tensorboard"

    def __init__(
        self, log_dir: str | Path | None = None, *, every: int = 1, config: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(every, config)
        self._named = log_dir is not None
        self.log_dir = Path("runs", f"{datetime.now():%Y-%m-%d_%H-%M-%S.%f}") if log_dir is None else Path(log_dir)
        self._latest = Row(0, 0.0, {})  # All that was written at the last step that has anything.
        self._writer: Any = None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        latest = self._latest.values if self._latest.step == self.step else {}
        return state | {"log_dir": str(self.log_dir), "latest": dict(latest)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.log_dir = self.log_dir if self._named else Path(state["log_dir"])
        self._latest = Row(self.step, time.time(), dict(state["latest"]))

    def _open(self, run: Run) -> None:
        # A purge hides everything from a step on, including what that step had logged before the checkpoint.
        folder, purge = run.path / self.log_dir.expanduser(), self.step if self._restored else None
        self._writer = self._client.SummaryWriter(str(folder), purge_step=purge)
        if self._restored:
            self._write_rows([self._latest])

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        self._writer.add_text("settings", _as_markdown(settings), self.step)

    def _write_rows(self, rows: list[Row]) -> None:
        for row in rows:
            for name, value in row.values.items():
                self._writer.add_scalar(name, value, row.step, row.time)
            earlier = self._latest.values if self._latest.step == row.step else {}
            self._latest = row._replace(values={**earlier, **row.values})
        self._writer.flush()

    def _write_pins(self, pins: Mapping[str, str]) -> None:
        self._writer.add_text("pins", _as_markdown(pins) or "None", self.step)

    def _close(self, error: BaseException | None) -> None:
        writer, self._writer = self._writer, None
        writer.close()


def _as_markdown(values: Mapping[str, Any]) -> str:
    """A code block, in which names such as `<input>` stay as they are."""
    return "\n".join(f"    {name}: {value}" for name, value in values.items())

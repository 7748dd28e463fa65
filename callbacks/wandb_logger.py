"""Log a fit to Weights & Biases."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from learnkit.callbacks.experiment_logger import ExperimentLogger, Row
from learnkit.engine.events import Run

STEP = "global_step"  # wandb's own step cannot go back after a resume, and the user's `wandb.log` moves it.

_STARTED: set[str] = set()  # The ids of the runs that a callback started, rather than the user.


class WandbCallback(ExperimentLogger):
    """Log the settings, losses, rates, loss scale, scores and pins to Weights & Biases.

        learn.fine_tune(3, cbs=WandbCallback("pets", name="baseline"))

    It uses the run of your own `wandb.init`, or else starts one, which `wandb.finish()` or the script's end closes.

    project, options: for `wandb.init`.
    every: log the loss, rate and loss scale of every nth batch.
    config: settings of your own, to log with the fit's.
    log_model: upload the weights at the end of each fit, as a file for `learn.load`.
    """

    client_module = client_package = "wandb"

    def __init__(
        self,
        project: str | None = None,
        *,
        every: int = 10,
        config: Mapping[str, Any] | None = None,
        log_model: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(every, config, log_model)
        self._check_options(options, "init")
        # An account's settings can turn on the upload of code, and what a script prints may be data.
        self._options = {"project": project, "save_code": False, "settings": {"console": "off"}} | options
        self._names: set[str] = set()  # Those that have been given their x axis in this fit.
        self._run: Any = None

    def _open(self, run: Run) -> str:
        wandb, continues = self._client, self._restored
        if wandb.run is not None and wandb.run.id in _STARTED and wandb.run.id != self.run_id:
            wandb.finish()  # Another callback's.
            continues |= self.run_id in _STARTED
        self._run, self._names = wandb.run, set()
        if self._run is None:
            self._run = wandb.init(**self._options | ({"id": self.run_id, "resume": "allow"} if continues else {}))
            _STARTED.add(self._run.id)
        return str(self._run.id)

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        self._run.config.setdefaults(dict(settings))

    def _write_rows(self, rows: list[Row]) -> None:
        for row in rows:
            for name in row.values.keys() - self._names:
                self._run.define_metric(name, step_metric=STEP)
                self._names.add(name)
            self._run.log({**row.values, STEP: row.step})

    def _write_pins(self, pins: Mapping[str, str]) -> None:
        self._run.summary["pins"] = json.dumps(pins)

    def _write_model(self, file: Path) -> None:
        self._run.log_artifact(file, name=f"model-{self.run_id}", type="model")

    def _close(self, error: BaseException | None) -> None:
        """The run stays open for the next fit. Finishing it would wait for the uploads, for ever with no network."""
        self._run = None

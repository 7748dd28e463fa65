"""Log a fit to MLflow."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from learnkit.callbacks.experiment_logger import ExperimentLogger, Row
from learnkit.engine.events import Run


class MLflowCallback(ExperimentLogger):
    """Log the settings, losses, rates, loss scale, scores and pins to MLflow's current tracking URI.

        learn.fine_tune(3, cbs=MLflowCallback("pets", run_name="baseline"))

    It uses the run of your own `mlflow.start_run`, or else starts one, which is active during its fits.

    experiment: a name for `mlflow.set_experiment`.
    every: log the loss, rate and loss scale of every nth batch.
    config: settings of your own, to log with the fit's.
    log_model: upload the weights at the end of each fit, as a file for `learn.load`.
    options: for `mlflow.start_run`.
    """

    client_module = client_package = "mlflow"

    def __init__(
        self,
        experiment: str | None = None,
        *,
        every: int = 10,
        config: Mapping[str, Any] | None = None,
        log_model: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(every, config, log_model)
        self._check_options(options, "start_run")
        self._experiment, self._options = experiment, options
        self._owns_run = False

    def _open(self, run: Run) -> str:
        active, continues = self._client.active_run(), self._owns_run or self._restored
        self._owns_run = active is None
        if active is None:
            if self._experiment is not None:
                self._client.set_experiment(self._experiment)
            active = self._client.start_run(**self._options | ({"run_id": self.run_id} if continues else {}))
        return str(active.info.run_id)

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        known = self._client.get_run(self.run_id).data.params  # MLflow refuses to change one.
        params = [self._client.entities.Param(_legal(name), str(value)) for name, value in settings.items()]
        self._log(params=[param for param in params if param.key not in known])

    def _write_rows(self, rows: list[Row]) -> None:
        metrics = [
            self._client.entities.Metric(_legal(name), value, int(row.time * 1000), row.step)
            for row in rows
            for name, value in row.values.items()
        ]
        self._log(metrics=metrics)

    def _write_pins(self, pins: Mapping[str, str]) -> None:
        self._log(tags=[self._client.entities.RunTag("pins", json.dumps(pins))])

    def _write_model(self, file: Path) -> None:
        self._client.log_artifact(str(file), run_id=self.run_id)

    def _close(self, error: BaseException | None) -> None:
        if self._owns_run:
            self._client.end_run(
                "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
            )

    def _log(self, **entities: Any) -> None:
        self._client.MlflowClient().log_batch(self.run_id, **entities)


def _legal(name: str) -> str:
    """MLflow refuses a name such as `recall@5`."""
    return re.sub(r"[^\w./ -]", "_", name)

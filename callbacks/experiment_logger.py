"""What the callbacks for TensorBoard, Weights & Biases and MLflow share."""

import importlib
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NamedTuple

from learnkit._utils.notices import say
from learnkit.callbacks.fit_settings import settings_of
from learnkit.callbacks.scalars import READ_EVERY, Scalar, to_floats
from learnkit.checkpoint.save_load import save_state
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.events import Callback, Run
from learnkit.engine.optim.groups import rate_of
from learnkit.precision import pins_of
from learnkit.state import rng

FLUSH_SECONDS = 30  # So that a fit with slow batches can still be watched.

# The step and the number of fits that each tracker run has reached, for a new callback that joins it.
_POSITIONS: dict[str, tuple[int, int]] = {}


class Row(NamedTuple):
    step: int
    time: float
    values: Mapping[str, Scalar]


class ExperimentLogger(Callback, ABC):
    """Decides what is logged and when. A subclass passes that on to its tracker's client, and may raise freely.

    The step is the number of training batches over all the fits of the tracker's run.
    """

    predictable = training_only = True
    client_module: ClassVar[str]
    client_package: ClassVar[str]

    def __init__(self, every: int, config: Mapping[str, Any] | None, log_model: bool = False) -> None:
        if not isinstance(every, (int, Integral)) or every < 1:
            raise ValueError(f"every is a number of batches from 1 up, not {every!r}.")
        try:
            with rng.forked():
                importlib.import_module(self.client_module)
        except ImportError as error:
            raise ImportError(f"{type(self).__name__} needs its client: pip install {self.client_package}") from error
        self.every, self.config, self.log_model = every, dict(config or {}), log_model
        self.needs_whole_model = log_model
        self.step = 0
        self.run_id: str | None = None
        self._fits = 0  # The stages of `fine_tune` count as one.
        self._restored = False  # From a checkpoint, since the run was last opened.
        # In this fit: it has tried to open the run; that succeeded; and no call of the client has failed.
        self._has_begun = self._is_open = self._is_working = False
        self._has_reported = False
        self._pending: list[Row] = []
        self._flushed_at = 0.0
        self._pins: dict[str, str] | None = None  # As last logged in this fit.
        self._groups: list[dict[str, Any]] = []  # The optimizer's, as the fit began.

    @property
    def _client(self) -> Any:
        """Not an attribute, since a module cannot be copied or pickled."""
        return importlib.import_module(self.client_module)

    def _check_options(self, options: Mapping[str, Any], function: str) -> None:
        """In a fit, a misspelt option would pass for a failure of the tracker."""
        if unknown := options.keys() - inspect.signature(getattr(self._client, function)).parameters.keys():
            raise TypeError(
                f"{min(unknown)} is an option of neither {type(self).__name__} nor {self.client_module}.{function}."
            )

    # What a subclass defines.

    @abstractmethod
    def _open(self, run: Run) -> str | None:
        """Start the tracker's run or continue it, and return its id if it has one."""

    @abstractmethod
    def _write_settings(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def _write_rows(self, rows: list[Row]) -> None:
        """Their values are floats."""

    @abstractmethod
    def _write_pins(self, pins: Mapping[str, str]) -> None: ...

    def _write_model(self, file: Path) -> None:
        raise NotImplementedError

    @abstractmethod
    def _close(self, error: BaseException | None) -> None:
        """At the end of a fit, with the error that ended it."""

    # The events.

    def around_run(self, run: Run) -> Iterator[None]:
        if not run.fitting or run.trial:
            yield
            return
        self._groups = [{k: v for k, v in group.items() if k != "params"} for group in run.opt.param_groups]
        try:
            yield
            if self.log_model:
                self._upload(run)
        except BaseException as error:
            self._end(run, error)
            raise
        self._end(run, None)

    def after_batch(self, run: Run) -> None:
        if run.training and self._begin(run):
            self.step += 1
            if run.has_loss and (self.step % self.every == 0 or run.seen == 1):
                lr = rate_of(run.hypers or run.opt.param_groups[-1])
                self._add({"batch/loss": run.loss.detach(), "batch/lr": lr, "batch/loss_scale": run.loss_scale})
            if len(self._pending) >= READ_EVERY or time.monotonic() > self._flushed_at + FLUSH_SECONDS:
                self._flush()

    def after_epoch(self, run: Run) -> None:
        if self._begin(run):
            self._add({name: v for name, v in run.record.items() if isinstance(v, Real) or getattr(v, "ndim", 1) == 0})
            self._flush()
            self._log_pins(run)

    def state_dict(self) -> dict[str, Any]:
        self._flush()  # A resumed fit will not see these batches again.
        return {"step": self.step, "run_id": self.run_id, "fits": self._fits}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # Checkpoints of 0.2.0 have only the step.
        self.step, self.run_id, self._fits = state["step"], state.get("run_id"), state.get("fits", 1)
        self._restored = True

    def _begin(self, run: Run) -> bool:
        """Whether this process logs this fit. The run opens after the first batch, when a resumed fit has its id."""
        if run.trial or run.world.rank != 0:
            return False
        if not self._has_begun:
            self._has_begun = self._is_working = True
            self._has_reported &= run.second_stage
            self._pins = None
            with self._calling_client():
                run_id, self._is_open = self._open(run), True
                if run_id is not None and run_id != self.run_id and not self._restored:
                    self.step, self._fits = _POSITIONS.get(run_id, (0, 0))
                self.run_id, self._restored = run_id, False
                self._fits = max(self._fits, 1) if run.resumed or run.second_stage else self._fits + 1
                # A tracker's settings cannot change, so only the first fit's have plain names.
                prefix = (f"fit_{self._fits}/" if self._fits > 1 else "") + ("frozen/" if run.first_stage else "")
                settings = {prefix + name: value for name, value in settings_of(run, self._groups).items()}
                self._write_settings(settings | self.config)
            self._log_pins(run)
            self._flushed_at = time.monotonic()
        return True

    def _add(self, values: Mapping[str, Scalar]) -> None:
        if self._is_working:
            self._pending.append(Row(self.step, time.time(), values))

    def _flush(self) -> None:
        pending, self._pending, self._flushed_at = self._pending, [], time.monotonic()
        if pending and self._is_working:
            read = iter(to_floats([value for row in pending for value in row.values.values()]))
            rows = [row._replace(values={name: float(next(read)) for name in row.values}) for row in pending]
            with self._calling_client():
                self._write_rows(rows)

    def _log_pins(self, run: Run) -> None:
        if self._is_working and (pins := pins_of(run.model)) != self._pins:
            self._pins = pins
            with self._calling_client():
                self._write_pins(pins)

    def _upload(self, run: Run) -> None:
        with as_predicted(run):  # On all ranks, like every event.
            if self._is_working:
                with self._calling_client(), TemporaryDirectory() as folder:
                    self._write_model(save_state(Path(folder, "model.pth"), run.model, dls=run.dls))

    def _end(self, run: Run, error: BaseException | None) -> None:
        try:
            self._flush()
            self._log_pins(run)
        finally:
            if self._is_open:
                if self.run_id is not None:
                    _POSITIONS[self.run_id] = self.step, self._fits
                with self._calling_client():
                    self._close(error)
            self._has_begun = self._is_open = self._is_working = False

    @contextmanager
    def _calling_client(self) -> Iterator[None]:
        """An error ends this fit's logging, since a client may wait minutes before it gives up on each call."""
        try:
            # MLflow draws a run's name from the global RNG. Merely forked, that would give seeded runs the same name.
            with rng.seeded(time.time_ns()):
                yield
        except Exception as error:
            if not self._has_reported:
                say(f"{type(self).__name__} failed, so this fit goes on without it. {type(error).__name__}: {error}")
            self._is_working, self._has_reported = False, True

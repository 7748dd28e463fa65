"""Keep the best weights of a fit."""

import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from learnkit._utils.notices import say
from learnkit._utils.tree import map_tensors
from learnkit.callbacks.tracker import TrackerCallback
from learnkit.checkpoint import file_format, frozen, save_load
from learnkit.checkpoint.atomic import check_writable, restore_name
from learnkit.checkpoint.loss_weights import loss_weights
from learnkit.checkpoint.state_dicts import load_weights, weights_of
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.events import Run


class SaveModelCallback(TrackerCallback):
    """Save the weights that were scored whenever `monitor` is the best so far, and restore the best after the fit.

    fname: a name for `learn.load`. A file of that name which this fit did not write is kept as `fname.1`.
    every_epoch: save each epoch, or each nth, as `fname_0`, `fname_1` and so on instead, and restore nothing.
    at_end: save only once, after the last epoch, whatever its score.
    with_opt: save the optimizer's state too. See `TrackerCallback` for the other options.
    """

    needs_whole_model = True

    def __init__(
        self,
        monitor: str = "valid_loss",
        comp: Callable[[float, float], Any] | None = None,
        min_delta: float = 0.0,
        fname: str | Path = "model",
        every_epoch: bool | int = False,
        at_end: bool = False,
        with_opt: bool = False,
        reset_on_fit: bool = True,
    ) -> None:
        super().__init__(monitor, comp, min_delta, reset_on_fit)
        if every_epoch and at_end:
            raise ValueError("Pass every_epoch=True or at_end=True, not both.")
        self.fname, self.every_epoch, self.at_end, self.with_opt = fname, every_epoch, at_end, with_opt
        self.last_saved_path: Path | None = None
        self.best_epoch: int | None = None  # None if it was in an earlier fit.
        self._weights: dict[str, Tensor] = {}  # In host memory: another process, or a later run, may own the file.
        self._of_loss: dict[str, Any] = {}  # The loss's parameters that go with those weights.
        self._writer = ""  # The id of the fit, which its files hold.

    def around_run(self, run: Run) -> Iterator[None]:
        if not run.fitting or run.trial:
            yield
            return
        self.best_epoch, self._weights = None, {} if self.reset_on_fit else self._weights
        if run.second_stage and self.best is not None and not self._weights and not (self.every_epoch or self.at_end):
            self._keep(run)  # The first stage left its best in the model.
        if self.every_epoch or not (run.second_stage and self._writer):
            self._writer = run.world.gather(uuid.uuid4().hex)[0]
        self._file = save_load.file_for(self.fname, run.path)
        with save_load.on_all_ranks(run.world):
            if run.world.rank == 0:  # A folder that cannot be written fails now, and not after training.
                check_writable(self._file)
        try:
            yield
        finally:
            self._weights = {} if self.reset_on_fit else self._weights

    def remembers(self, run: Run) -> bool:
        return super().remembers(run) or run.second_stage

    def before_train(self, run: Run) -> None:
        if not (self.every_epoch or self.at_end):
            super().before_train(run)

    def judge(self, run: Run, improved: bool) -> None:
        if self.every_epoch:
            if run.epoch % self.every_epoch == 0:
                self._save(run, self._file_of_epoch(run.epoch))
        elif improved and not self.at_end:
            self.best_epoch = run.epoch
            self._save(run, self._file, keep=True)

    def after_fit(self, run: Run) -> None:
        if run.trial:
            return
        if self.every_epoch and run.resumed:
            self._take_back_files(run)
        if self.at_end:
            self._save(run, self._file)
        elif self._weights:
            load_weights(run.model, self._weights, without=frozen.left_out(run.model, None))
            save_load.load_callback_states(self._of_loss, loss_weights(run.loss_func, run.model))
            if self.best_epoch is not None or run.second_stage:
                self._take_back_files(run)
            earlier = "the first stage" if run.second_stage else "an earlier fit"
            when = earlier if self.best_epoch is None else f"epoch {self.best_epoch}"
            say(f"Kept the weights of {when}, with {self.monitor} {self.best:.6g}. They are in {self._file}.")

    def fit_skipped(self, run: Run) -> None:
        self._file = save_load.file_for(self.fname, run.path)
        self._take_back_files(run)

    def _take_back_files(self, run: Run) -> None:
        """Another fit may have reused the names of this one's files, which the script may be about to load."""
        files = [self._file_of_epoch(i) for i in range(run.epoch)] if self.every_epoch else [self._file]
        with save_load.on_all_ranks(run.world):
            for file in files if run.world.rank == 0 else ():
                if not self._restore_name(file) and self._weights:  # The model has them.
                    self._write(run, file)

    def _restore_name(self, file: Path) -> bool:
        return restore_name(file, lambda other: file_format.peek(other).get("writer") == self._writer)

    def _file_of_epoch(self, epoch: int) -> Path:
        return self._file.with_stem(f"{self._file.stem}_{epoch}")

    def _keep(self, run: Run) -> None:
        weights = weights_of(run.model, frozen.left_out(run.model, None))
        self._weights = map_tensors(lambda t: t.to("cpu", copy=True), weights)
        self._of_loss = save_load.callback_states(loss_weights(run.loss_func, run.model))

    def _save(self, run: Run, file: Path, keep: bool = False) -> None:
        with as_predicted(run):
            if keep:
                self._keep(run)
            with save_load.on_all_ranks(run.world):
                if run.world.rank == 0:
                    if run.resumed:  # So that this fit's earlier file is replaced, and not kept beside the new one.
                        self._restore_name(file)
                    self._write(run, file, self.with_opt)
        self.last_saved_path = file

    def _write(self, run: Run, file: Path, with_opt: bool = False) -> None:
        opt, of_loss = run.opt if with_opt else None, loss_weights(run.loss_func, run.model)
        save_load.save_state(file, run.model, opt, of_loss, dls=run.dls, writer=self._writer)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "best_epoch": self.best_epoch,
            "weights": dict(self._weights),
            "of_loss": self._of_loss,
            "writer": self._writer,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._writer = state.get("writer", self._writer)
        if self.is_own(state):
            self.best_epoch, self._weights = state["best_epoch"], dict(state["weights"])
            self._of_loss = state.get("of_loss", {})

"""Resume an interrupted script at the exact batch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from learnkit._utils.cancel import CancelFitException
from learnkit._utils.notices import say
from learnkit.checkpoint.resume.fit import CheckpointedFit, Options
from learnkit.checkpoint.resume.fit_files import FitFiles
from learnkit.checkpoint.resume.rng_state import fresh_workers
from learnkit.checkpoint.save_load import on_all_ranks
from learnkit.engine.events import Callback, ReadBatches, Run

# A script may make a new Checkpoint for each fit, so the count of its fits is kept with the model too.
_FILES: WeakKeyDictionary[nn.Module, dict[Path, FitFiles]] = WeakKeyDictionary()


class Checkpoint(Callback):
    """Save the whole state of a fit, and resume from it when the script is run again.

        learn.fine_tune(10, cbs=Checkpoint("run.pth", every=200))

    path: the file, relative to `learn.path`. It holds the latest fit, and each earlier one gets a file beside it.
    every: optimizer steps between writes, or None. It also writes after each epoch, and on Ctrl-C or SIGTERM.
    resume: False ignores the file, and overwrites it.
    keep: keep the files of only this many earlier fits, for a script that does not use the others' weights.
    with_frozen: as for `learn.save`.
    """

    predictable = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: int | None = 1000,
        resume: bool = True,
        keep: int | None = None,
        with_frozen: bool | None = None,
    ) -> None:
        if every is not None and (not isinstance(every, Integral) or every < 1):
            raise ValueError(f"every is a number of optimizer steps from 1 up, or None, not {every!r}.")
        if keep is not None and (not isinstance(keep, Integral) or keep < 0):
            raise ValueError(f"keep is a number of files from 0 up, or None, not {keep!r}.")
        self.path, self.every, self.resume, self.keep = Path(path), every, resume, keep
        self.with_frozen = with_frozen
        self._files: FitFiles | None = None
        self._fit: CheckpointedFit | None = None
        self._announced = False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def around_fit(self, run: Run) -> Iterator[None]:
        if run.trial:
            yield
            return
        files = self._files_for(run)
        with ExitStack() as stack:
            with on_all_ranks(run.world):
                if run.world.rank == 0:
                    stack.enter_context(files.locked(self.resume))
                fit = CheckpointedFit(run, files, Options(self.every, self.resume, self.keep, self.with_frozen))
            stack.enter_context(fit.rollback)
            if not fit.start():
                raise CancelFitException
            try:
                self._fit = fit
                with fit.signals.deferring(), fresh_workers(run):
                    yield
                    fit.finish()
            except BaseException as error:
                fit.note_interrupt(error)
                raise
            finally:
                self._fit = None

    def around_epoch(self, run: Run) -> Iterator[None]:
        fit = None if run.trial else self._fit
        if fit is not None:
            fit.begin_epoch()
        yield
        if fit is not None:
            fit.save(run.epoch + 1, None if run.n_steps is None else fit.start_of_pass)

    def wrap_batch_reader(self, run: Run, read: ReadBatches) -> Iterator[Any]:
        return self._fit.batches(read) if self._fit is not None and run.training and not run.trial else read()

    def before_validate(self, run: Run) -> None:
        self._announced = False

    def batch_done(self, run: Run) -> None:
        if not run.training and self._fit is not None and self._fit.signals.received and not self._announced:
            say("Checkpoint: saving as soon as this validation is done. Ctrl-C stops at once, without saving.")
            self._announced = True

    def _files_for(self, run: Run) -> FitFiles:
        if sum(isinstance(cb, Checkpoint) for cb in run.cbs) > 1:
            raise ValueError("This fit has two Checkpoint callbacks. Remove one: learn.remove_cb(Checkpoint).")
        path = Path(os.path.abspath(run.path / self.path.expanduser()))
        if path.is_dir() or path.suffix == ".safetensors":
            raise ValueError(f"Checkpoint cannot write to {path}. Give it the name of a file, such as 'run.pth'.")
        own = self._files if self._files is not None and self._files.path == path else FitFiles(path)
        self._files = _FILES.setdefault(run.model, {}).setdefault(path, own)
        return self._files

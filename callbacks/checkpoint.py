"""Resume an interrupted script at the exact batch."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from learnkit._utils.cancel import CancelFitException
from learnkit._utils.notices import say
from learnkit._utils.tree import tensors
from learnkit.checkpoint import sharded, stand_in
from learnkit.checkpoint.atomic import check_writable
from learnkit.checkpoint.differences import BEHAVIOUR, changed
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.fit_state import (
    edits_since,
    epoch_start,
    fit_state_of,
    load_epoch_start,
    load_fit_state,
    load_loader_state,
)
from learnkit.checkpoint.history import History
from learnkit.checkpoint.preemption import Preemption
from learnkit.checkpoint.rng_state import fresh_workers, rng_state_of, set_rng_state
from learnkit.checkpoint.run_lock import run_lock
from learnkit.checkpoint.run_signature import behaviour_of, loss_tensors_of, mutable_signature_of, signature_of
from learnkit.checkpoint.save_load import (
    all_or_nothing,
    apply_state,
    callback_states,
    load_callback_states,
    on_all_ranks,
)
from learnkit.engine.events import Callback, ReadBatches, Run

# A script may make a new Checkpoint for each fit, so its place among the fits is kept with the model too.
_HISTORIES: WeakKeyDictionary[nn.Module, dict[Path, History]] = WeakKeyDictionary()


class Checkpoint(Callback):
    """Save the whole state of a fit, and resume from it when the script is run again.

        learn.fine_tune(10, cbs=Checkpoint("run.pth", every=200))

    path: the file, from `learn.path`.
    every: optimizer steps between writes, or None. Each epoch's end, Ctrl-C and SIGTERM are written too.
    resume: False ignores the file, and overwrites it.
    keep: how many earlier fits of the script keep their end beside the file, or None for all. One that the
        script went on to predict with, or that was its model's last, is always kept.
    with_frozen: as for `learn.save`.
    """

    predictable = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        every: int | None = 1000,
        resume: bool = True,
        keep: int | None = 4,
        with_frozen: bool | None = None,
    ) -> None:
        if every is not None and (not isinstance(every, Integral) or every < 1):
            raise ValueError(f"every is a number of optimizer steps from 1 up, or None, not {every!r}.")
        if keep is not None and (not isinstance(keep, Integral) or keep < 0):
            raise ValueError(f"keep is a number of files from 0 up, or None, not {keep!r}.")
        self.path, self.every, self.resume, self.keep = Path(path), every, resume, keep
        self.with_frozen = with_frozen
        self._history: History | None = None
        self._fit: _Fit | None = None
        self._told = False

    def state_dict(self) -> dict[str, Any]:
        return {}

    def around_fit(self, run: Run) -> Iterator[None]:
        if run.trial:
            yield
            return
        history = self._history_for(run)
        with ExitStack() as stack:
            with on_all_ranks(run.world):
                if run.world.rank == 0:
                    stack.enter_context(run_lock(history.path))
                    history.check_not_taken(self.resume)
            yield from self._around_locked_fit(run, history)

    def _around_locked_fit(self, run: Run, history: History) -> Iterator[None]:
        signature, saved = self._find(run, history)
        history.begin_fit(run.model)
        if saved is not None and (saved["finished"] or len(saved["fits"]) > len(history.passed) + 1):
            _skip(run, history, signature, saved)
            raise CancelFitException
        with on_all_ranks(run.world):
            if run.world.rank == 0:
                check_writable(history.path)
        run.resumed, history.ends_last = saved is not None, history.ends_last and saved is None
        fit = _Fit(run, history, signature, self, saved)
        del saved  # It holds a copy of every weight.
        try:
            self._fit = fit
            with fit.preemption.deferring(), fresh_workers(run):
                yield
                fit.finish()
        except BaseException as error:
            if not fit.ended:
                history.interrupted = signature, (left := mutable_signature_of(run))
                # Only a notebook tries again in the same process.
                if run.world.size == 1 and not isinstance(error, (SystemExit, GeneratorExit)):
                    with suppress(Exception):  # The error may have left the data or the device unusable.
                        left |= behaviour_of(run, twice=False)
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
        self._told = False

    def batch_done(self, run: Run) -> None:
        if not run.training and self._fit is not None and self._fit.preemption.signals.received and not self._told:
            say("Checkpoint: saving as soon as this validation is done. Ctrl-C stops at once, without that.")
            self._told = True

    def _history_for(self, run: Run) -> History:
        if sum(isinstance(cb, Checkpoint) for cb in run.cbs) > 1:
            raise ValueError("This fit has two Checkpoint callbacks. Remove one: learn.remove_cb(Checkpoint).")
        path = Path(os.path.abspath(run.path / self.path.expanduser()))
        if path.is_dir() or path.suffix == ".safetensors":
            raise ValueError(f"Checkpoint cannot write to {path}. Give it the name of a file, such as 'run.pth'.")
        own = self._history if self._history is not None and self._history.path == path else History(path)
        self._history = _HISTORIES.setdefault(run.model, {}).setdefault(path, own)
        return self._history

    def _find(self, run: Run, history: History) -> tuple[State, State | None]:
        with on_all_ranks(run.world):
            signature = signature_of(run)
        signature = run.world.gather(signature)[0]
        with on_all_ranks(run.world):
            saved = history.find(signature, self.resume)
        found = run.world.gather((history.token, saved and saved["moment"]["position"]))
        if any(position != found[0][1] for _, position in found):
            raise CheckpointError(
                f"The processes do not all see the same {history.path}. Put it on a disk that they share."
            )
        history.token = found[0][0]
        return signature, saved


def _skip(run: Run, history: History, signature: State, saved: State) -> None:
    index, path = len(history.passed), history.path
    line = f"Checkpoint: skipping fit {index + 1}, which is already finished in {path}."
    with on_all_ranks(run.world):
        if (end_state := history.end_state(saved)) is not None:
            with all_or_nothing(path, run.model, run.opt, run.cbs):
                load_fit_state(run, end_state, edits_since(end_state, saved["fits"][index], signature))
                load_loader_state(run, end_state, between_passes=True)
            for cb in run.cbs:
                cb.fit_skipped(run)
            say(f"{line} The learner is as that fit left it. To train anew, pass resume=False.")
        else:
            holds = "the weights it had before"
            with suppress(CheckpointError), all_or_nothing(path, run.model, None, run.cbs):
                apply_state(later := sharded.resolved(saved, run.model), run.model, None)
                load_callback_states(later["callbacks"], run.cbs)
                holds = "the weights of a later fit"
            load_callback_states(saved["fits"][index].get("outcome", {}), run.cbs)
            stand_in.mark(run.model)
            say(f"{line} {history.end_of(index).name} is missing, so the learner has {holds}. keep=None keeps all.")
    history.pass_fit(saved["fits"][index], ends_last=end_state is saved, restored=end_state is not None)


class _Fit:
    """One fit under a Checkpoint. It acts between the other callbacks' events, so their order cannot matter."""

    def __init__(self, run: Run, history: History, signature: State, owner: Checkpoint, saved: State | None) -> None:
        self.run, self.history, self.signature, self.saved = run, history, signature, saved
        self.every, self.keep, self.resume = owner.every, owner.keep, owner.resume
        self.with_frozen = owner.with_frozen
        self.edits = {} if saved is None else edits_since(saved, saved["fits"][-1], signature)
        self.preemption = Preemption(run.world)
        self.start_of_epoch: State = {}
        self.start_of_pass: State = {}  # Over the data. In a fit by steps, one may span several epochs.
        self.saved_at = 0
        self.begun = self.ended = self.in_mid_epoch = False

    def begin_epoch(self) -> None:
        run = self.run
        if not self.begun:
            self.begun = True
            if self.saved is not None:
                self.restore(self.saved)
        if self.saved is None or "start" not in self.start_of_epoch:
            self.start_of_epoch = {"start": epoch_start(run)}

    def restore(self, saved: State) -> None:
        run, path = self.run, self.history.path
        with on_all_ranks(run.world), all_or_nothing(path, run.model, run.opt, run.cbs):
            load_fit_state(run, saved, self.edits)
        opening = saved["moment"]["processes"][run.world.rank]["opening"] or {}
        self.saved_at, self.in_mid_epoch = run.step, "start" in opening
        self.start_of_epoch, self.start_of_pass = (_only(key, opening) for key in ("start", "chance"))
        done = not self.in_mid_epoch and (run.stop or run.epoch >= run.n_epochs)
        place = f"at epoch {run.epoch}, batch {run.iter}" if run.n_steps is None else f"at step {run.step}"
        place = "after its last epoch" if done else place
        say(f"Checkpoint: resuming fit {len(self.history.passed) + 1} from {path}, {place}.")
        if self.in_mid_epoch:
            # The epoch is started again, for what that does to the data. `batches` undoes what it does to the state.
            load_epoch_start(run, opening["start"], self.edits)
        elif done or not self.start_of_pass:
            load_loader_state(run, saved, between_passes=True)
            self.saved = None
        if done:
            raise CancelFitException

    def resume_pass(self, read: ReadBatches, saved: State) -> Iterator[Any]:
        run, place, now = self.run, saved["moment"]["position"]["iter"], rng_state_of(self.run)
        set_rng_state(run, self.start_of_pass["chance"])
        run.iter = 0 if load_loader_state(run, saved) else place
        batches, run.iter = read(), place
        load_fit_state(run, saved, self.edits) if self.in_mid_epoch else set_rng_state(run, now)
        return batches

    def batches(self, read: ReadBatches) -> Iterator[Any]:
        run, preemption = self.run, self.preemption
        if self.saved is None:
            self.start_of_pass = {"chance": rng_state_of(run)}
            batches = read()
        else:
            batches, self.saved = self.resume_pass(read, self.saved), None
        try:
            while True:
                try:
                    yield next(batches)
                except StopIteration:
                    return
                except Exception:  # A signal to the whole process group ends the loader's workers too.
                    if preemption.signals.received and run.world.size == 1 and run.iter and not run.pending:
                        self.save(run.epoch, self.start_of_epoch | self.start_of_pass)
                    raise
                due = self.every is not None and run.step // self.every > self.saved_at // self.every
                if (preemption.poll() or due) and not run.pending:
                    self.save(run.epoch, self.start_of_epoch | self.start_of_pass)
        finally:
            del batches  # A notebook keeps the traceback, which would keep the workers.

    def save(self, epoch: int, start_of_epoch: State | None = None) -> None:
        self.write(fit_state_of(self.run, epoch, start_of_epoch, self.with_frozen, self.history.path))
        self.stop_if_asked()

    def finish(self) -> None:
        """A fit that was cancelled in mid-epoch, perhaps for lack of time, can go on until a later fit replaces it."""
        finished = bool(self.run.stop or self.run.epoch >= self.run.n_epochs)
        with on_all_ranks(self.run.world):
            now = mutable_signature_of(self.run) | behaviour_of(self.run, twice=False)
        self.note_changes(now, (*BEHAVIOUR, "facts"))
        states = callback_states(self.run.cbs)  # Such as the recorder's, for when the fit's end is no longer kept.
        self.signature["outcome"] = {name: state for name, state in states.items() if state and not tensors(state)}
        self.write(
            fit_state_of(self.run, self.run.epoch, None, self.with_frozen, self.history.path),
            finished=finished,
            aside=not finished,
        )
        self.history.pass_fit(self.signature, ends_last=finished)
        self.ended = True
        self.stop_if_asked()

    def note_changes(self, now: State, parts: tuple[str, ...]) -> None:
        """What the fit itself changes is state rather than a setting, and is no sign of an edit."""
        self.signature["varies"] = sorted({*self.signature["varies"], *changed(self.signature, now, parts)})

    def write(self, state: State | None, **how: bool) -> None:
        self.note_changes({"loss_tensors": loss_tensors_of(self.run)}, ("loss_tensors",))
        with on_all_ranks(self.run.world):
            self.history.write(state, self.signature, self.keep, self.resume, **how)
            if state is not None:
                sharded.remove_unused(self.history.path)
        self.saved_at = self.run.step

    def stop_if_asked(self) -> None:
        if number := self.preemption.agreed():
            say(f"Checkpoint: saved {self.history.path} at step {self.run.step}. Run the same code again to go on.")
            self.preemption.signals.deliver(number)


def _only(key: str, state: State) -> State:
    return {key: state[key]} if key in state else {}

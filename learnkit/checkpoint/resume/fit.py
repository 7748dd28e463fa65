"""One fit under a `Checkpoint`: skip it, resume it or start it, and write it as it goes."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from learnkit._utils.cancel import CancelFitException
from learnkit._utils.notices import say
from learnkit._utils.signals import DeferredSignals
from learnkit._utils.tree import tensors
from learnkit.checkpoint import missing_weights, sharded
from learnkit.checkpoint.atomic import check_writable
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.resume.differences import changed, changed_options
from learnkit.checkpoint.resume.fit_files import FitFiles, is_extended
from learnkit.checkpoint.resume.fit_state import FitState, edits_since
from learnkit.checkpoint.resume.results import Results
from learnkit.checkpoint.resume.rng_state import rng_state_of, set_rng_state
from learnkit.checkpoint.resume.signature import loss_digests, mutable_signature_of, signature_of
from learnkit.checkpoint.save_load import callback_states, load_callback_states, naming_file, on_all_ranks
from learnkit.engine.events import ReadBatches, Run

_IF_UNCHANGED = (
    " If the script is unchanged, a callback may set a value that the code reads: restore it in load_state_dict."
)


@dataclass
class Options:
    """The arguments of `Checkpoint`."""

    every: int | None
    resume: bool
    keep: int | None
    with_frozen: bool | None


class CheckpointedFit:
    """It acts between the events of the other callbacks, so their order does not matter."""

    def __init__(self, run: Run, files: FitFiles, options: Options) -> None:
        self.run, self.files, self.options = run, files, options
        self.state, self.results = FitState(run), Results(run)
        # A loader's workers must last until the ranks have all saved.
        self.signals = DeferredSignals(signal.SIGINT, signal.SIGTERM, shields_workers=run.world.size > 1)
        self.signature: State = {}
        self.file = files.path  # Where this fit is read and written.
        self.saved: State | None = None  # What it resumes from, until that is fully restored.
        self.rollback = ExitStack()  # Undoes the restore, if the code turns out to be edited.
        self.start_of_epoch: State = {}
        self.start_of_pass: State = {}  # Over the data. In a fit by steps, one may span several epochs.
        self.saved_at = 0
        self.can_roll_back = self.begun = self.ended = self.in_mid_epoch = False

    def start(self) -> bool:
        """Look for this fit in the files. Returns whether it needs training."""
        run, files, options = self.run, self.files, self.options
        latest, number = self._find(), len(files.done) + 1
        is_earlier = latest is not None and number < len(latest["fits"])
        self.file = files.own_file if is_earlier else files.path
        with on_all_ranks(run.world):
            saved = files.read_own_file() if is_earlier else latest
            if saved is not None:
                with naming_file(self.file):
                    saved = self.saved = sharded.resolved(saved, run.model)
                self.state.edits = edits_since(saved, self.signature)
                self.rollback.enter_context(self.state.restored_on_error(saved))
                self.can_roll_back = True
        if saved is None and latest is not None and options.keep is not None:
            self._skip_without_weights(latest["fits"][number - 1])
            return False
        if saved is not None and self._is_over(saved, is_earlier):
            self._skip(saved)
            return False
        if is_earlier and saved is None:
            say(
                f"Checkpoint: training fit {number} again, since {self.file.name} is missing. If the script does not "
                "use that fit's weights, pass keep=4 to skip it."
            )
        with on_all_ranks(run.world):
            if run.world.rank == 0:
                check_writable(self.file)
                if latest is None:
                    files.keep_previous_fit(options.keep, options.resume)
        run.resumed = saved is not None
        return True

    def _find(self) -> State | None:
        run, files = self.run, self.files
        with on_all_ranks(run.world):
            signature = signature_of(run, self.results)
        self.signature = run.world.gather(signature)[0]
        with on_all_ranks(run.world):
            latest = files.find(self.signature, self.options.resume)
        tokens, positions = zip(*run.world.gather((files.token, latest and latest["moment"]["position"])), strict=True)
        if any(position != positions[0] for position in positions):
            raise CheckpointError(f"The processes do not all see the same {files.path}. Put it on a shared disk.")
        files.token = tokens[0]
        return latest

    def _is_over(self, saved: State, is_earlier: bool) -> bool:
        """Whether the saved fit has nothing left to train. One that was made longer is prepared to continue."""
        if is_earlier:
            return not saved.get("partial")
        position = saved["moment"]["position"]
        if position["stop"] or not is_extended(saved, self.signature):
            return bool(saved["finished"])
        if self.run.n_steps is not None:  # Its last epoch was cut short by the earlier number of steps.
            position["epoch"] = min(position["epoch"], position["step"] // self.run.valid_every)
        return False

    def _skip(self, saved: State) -> None:
        run = self.run
        self._load(saved)
        self.state.load_loader_state(saved, between_passes=True)
        self._check_results(saved)
        for cb in run.cbs:
            cb.fit_skipped(run)
        self._mark_as_done(saved["fits"][-1])
        say(
            f"Checkpoint: skipping fit {len(self.files.done)}, which is already finished in {self.files.path}. "
            "The learner is as that fit left it. To train it again, pass resume=False."
        )

    def _skip_without_weights(self, signature: State) -> None:
        number, name = len(self.files.done) + 1, self.files.own_file.name
        load_callback_states(signature.get("outcome", {}), self.run.cbs)
        missing_weights.refuse_use(
            self.run.model,
            f"The model lacks the weights of fit {number}, which was skipped although {name} is missing. Remove keep= "
            "from the Checkpoint, and the next run trains that fit again.",
        )
        self._mark_as_done(signature)
        say(f"Checkpoint: skipping fit {number}, which is already finished. Its weights were not kept.")

    def _mark_as_done(self, signature: State) -> None:
        self.files.done.append(signature)
        self.files.interrupted, self.ended = None, True

    def _load(self, saved: State) -> None:
        with on_all_ranks(self.run.world), naming_file(self.file):
            self.state.load(saved)

    def _check_results(self, saved: State) -> None:
        """The last part of a restore, at the point of the fit where the checkpoint was written."""
        found = self.results.differences(saved["moment"].get("results"))
        if found := self.run.world.gather(found)[0]:  # The stored results are those of rank 0.
            settings, edits = saved["fits"][-1]["settings"], self.state.edits
            for name in filter(lambda name: name.startswith("model."), edits):
                found += changed_options(name.removeprefix("model."), settings[name], edits[name])
            self.files.refuse(found, _IF_UNCHANGED)
        self.rollback.close()
        self.can_roll_back = False

    def begin_epoch(self) -> None:
        """A resumed fit is restored here, since callbacks may create their state in `before_fit`."""
        if not self.begun and self.saved is not None:
            self._restore(self.saved)
        self.begun = True
        if self.saved is None or not self.in_mid_epoch:
            self.start_of_epoch = {"start": self.state.epoch_start()}

    def _restore(self, saved: State) -> None:
        run = self.run
        self._load(saved)
        start = saved["moment"]["processes"][run.world.rank]["opening"] or {}
        self.saved_at, self.in_mid_epoch = run.step, "start" in start
        self.start_of_epoch, self.start_of_pass = (_only(key, start) for key in ("start", "chance"))
        done = not self.in_mid_epoch and (run.stop or run.epoch >= run.n_epochs)
        place = f"at epoch {run.epoch}, batch {run.iter}" if run.n_steps is None else f"at step {run.step}"
        if self.in_mid_epoch:
            # The epoch's first events run again, to set up the data. `_resume_pass` undoes their effect on the state.
            self.state.load_epoch_start(start["start"])
        else:
            self._check_results(saved)
            if done or not self.start_of_pass:
                self.state.load_loader_state(saved, between_passes=True)
                self.saved = None
        place = "after its last epoch" if done else place
        say(f"Checkpoint: resuming fit {len(self.files.done) + 1} from {self.file}, {place}.")
        if done:
            raise CancelFitException

    def _resume_pass(self, read: ReadBatches, saved: State) -> Iterator[Any]:
        run, place, rng_state = self.run, saved["moment"]["position"]["iter"], rng_state_of(self.run)
        set_rng_state(run, self.start_of_pass["chance"])
        run.iter = 0 if self.state.load_loader_state(saved) else place
        batches, run.iter, self.saved = read(), place, None
        if self.in_mid_epoch:
            self._load(saved)
            self._check_results(saved)
        else:
            set_rng_state(run, rng_state)
        return batches

    def batches(self, read: ReadBatches) -> Iterator[Any]:
        """The training batches, from the saved position on, with a write between two of them when one is due."""
        run, every = self.run, self.options.every
        if self.saved is None:
            self.start_of_pass = {"chance": rng_state_of(run)}
            batches = read()
        else:
            batches = self._resume_pass(read, self.saved)
        try:
            while True:
                try:
                    yield next(batches)
                except StopIteration:
                    return
                except Exception:  # A signal to the whole process group ends the loader's workers too.
                    if self.signals.received and run.world.size == 1 and run.iter and not run.pending:
                        self.save(run.epoch, self.start_of_epoch | self.start_of_pass)
                    raise
                if run.seen == 1:  # Report state that cannot be saved now, not at the first write.
                    self.state.variables.state_dict()
                due = every is not None and run.step // every > self.saved_at // every
                if (run.world.is_signalled() or due) and not run.pending:
                    self.save(run.epoch, self.start_of_epoch | self.start_of_pass)
        finally:
            del batches  # A notebook keeps the traceback, which would keep the workers.

    def save(self, epoch: int, start_of_epoch: State | None) -> None:
        self._write(self.file, epoch, start_of_epoch, finished=False, partial=True)
        self._stop_if_signalled()

    def finish(self) -> None:
        """A fit that was cancelled in mid-epoch, perhaps for lack of time, is resumed until a later fit follows it."""
        run = self.run
        finished = bool(run.stop or run.epoch >= run.n_epochs)
        with on_all_ranks(run.world):
            self._note_changes(mutable_signature_of(run, Results(run)))
        states = callback_states(run.cbs)  # Such as the recorder's, for a rerun that lacks this fit's file.
        self.signature["outcome"] = {name: state for name, state in states.items() if state and not tensors(state)}
        start = None if run.n_steps is None else self.start_of_pass
        self._write(self.file if finished else self.files.own_file, run.epoch, start, finished=finished)
        self._mark_as_done(self.signature)
        self._stop_if_signalled()

    def note_interrupt(self, error: BaseException) -> None:
        """For a notebook, which tries again with the learner as the interrupted fit left it."""
        if not (self.ended or self.can_roll_back or isinstance(error, (SystemExit, GeneratorExit))):
            with suppress(Exception):  # The error may have left the data or the device unusable.
                self.files.interrupted = self.signature, mutable_signature_of(self.run, Results(self.run))

    def _note_changes(self, now: State) -> None:
        self.signature["varies"] = sorted({*self.signature["varies"], *changed(self.signature, now)})

    def _write(self, file: Path, epoch: int, start_of_epoch: State | None, **flags: bool) -> None:
        run, files = self.run, self.files
        run.stepper.raise_if_out_of_range()  # Weights that were trained on a replaced label must not be resumed from.
        self._note_changes({"digests": loss_digests(run)})
        results = self.results.to_store(epoch)
        state = self.state.collect(epoch, start_of_epoch, self.options.with_frozen, files.path)
        with on_all_ranks(run.world):
            if state is not None:
                state["moment"]["results"] = results
                files.write(file, state | flags, self.signature, self.options.resume)
        if file == files.path:
            files.note_write()
        self.saved_at = run.step

    def _stop_if_signalled(self) -> None:
        if number := max(self.run.world.gather(self.signals.received)):
            say(f"Checkpoint: saved {self.file} at step {self.run.step}. Run the same code again to resume.")
            self.signals.deliver(number)


def _only(key: str, state: State) -> State:
    return {key: state[key]} if key in state else {}

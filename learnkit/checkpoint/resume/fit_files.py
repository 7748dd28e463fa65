"""The files of a script's fits, one for each.

The checkpoint's own path has the latest fit, and `run.fit1.pth`, `run.fit2.pth` and so on have the earlier ones. Every
file also has the signatures of the fits up to its own.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from learnkit.checkpoint import file_format, sharded
from learnkit.checkpoint.atomic import atomic_write
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.lock import try_lock
from learnkit.checkpoint.resume.differences import Entry, differences
from learnkit.checkpoint.resume.signature import EPOCHS, LOSS, STEPS
from learnkit.checkpoint.state_dicts import some


@dataclass
class FitFiles:
    """Knows which fits of the script this process has finished or skipped."""

    path: Path
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # Marks the files of one run.
    done: list[State] = field(default_factory=list)  # The signatures of those fits.
    stamp: tuple[int, ...] | None = None  # Of the checkpoint, as this run last saw it.
    interrupted: tuple[State, State] | None = None  # The signature of an interrupted fit, at its start and its end.

    @property
    def own_file(self) -> Path:
        """The file of the current fit, once a later one has started."""
        return self._file_of(len(self.done) + 1)

    @contextmanager
    def locked(self, resume: bool) -> Iterator[None]:
        """For the rank that writes. The lock is held only during a fit, so another run may have come between two."""
        target = self.path.resolve()
        with suppress(OSError):  # The first write reports a folder that cannot be made.
            target.parent.mkdir(parents=True, exist_ok=True)
        with try_lock(target.with_name(f".{target.name[:200]}.lock")) as locked:
            if locked is False:
                raise CheckpointError(
                    f"Another fit is writing {self.path} right now. Give Checkpoint another path, or stop that fit."
                )
            was_written = self.done and _stamp(self.path) not in (None, self.stamp)
            if was_written and not (resume and self._is_ours(self.path)):
                raise CheckpointError(
                    f"Another run has written {self.path} since this one's last fit. Give Checkpoint another path."
                )
            yield

    def find(self, signature: State, resume: bool) -> State | None:
        """The checkpoint, if it has the fit with this signature or a later one. Raises if it is of another run."""
        if not self.path.exists() and self.stamp is not None:  # Deleting it starts the run afresh.
            vars(self).update(vars(FitFiles(self.path)))
        if not resume or not self.path.exists():
            return None
        latest = file_format.read(self.path)
        if "moment" not in latest:
            raise CheckpointError(
                f"{self.path} holds weights, but no fit to resume. Load it with learn.load, and give Checkpoint "
                "another path."
            )
        if latest["token"] != self.token:
            vars(self).update(vars(FitFiles(self.path, latest["token"])))
        self.stamp, fits, index = _stamp(self.path), latest["fits"], len(self.done)
        if index >= len(fits):
            return None
        self._undo_interrupted_changes(signature)
        # After an interrupt, a notebook's cell starts again with its first fit, which may be an earlier one.
        for candidate in range(index, -1, -1) if self.interrupted else [index]:
            if not differences(fits[candidate], signature, self._ignored(latest, candidate, signature)):
                signature["varies"] = list(fits[candidate]["varies"])
                del self.done[candidate:]
                return latest
        self.refuse(differences(fits[index], signature, self._ignored(latest, index, signature)))

    def refuse(self, found: list[str], advice: str = "") -> NoReturn:
        which = f", in its fit {len(self.done) + 1}" if self.done else ""
        raise CheckpointError(
            f"{self.path} is from a different run{which}: {some(found, '; ')}. Give Checkpoint another path, or pass "
            f"resume=False to overwrite it. To start from its weights, call learn.load(path) first.{advice}"
        )

    def _ignored(self, latest: State, index: int, signature: State) -> set[Entry]:
        """What may differ from the fit at `index` although the script is unchanged, or only trains for longer."""
        then = latest["fits"][index]
        # A fit that is skipped does not repeat its changes to the data or the code.
        ignored = {entry for fit in self.done for entry in fit["varies"]}
        ignored |= {(part, label) for part, label in then["varies"] if part == "digests" and label.startswith(LOSS)}
        if index == len(latest["fits"]) - 1 and is_extended(latest, signature):
            ignored |= {("facts", EPOCHS if EPOCHS in then["facts"] else STEPS)}
        return ignored

    def _undo_interrupted_changes(self, signature: State) -> None:
        """What an interrupted fit did to the model, the data or the callbacks is no edit of the script."""
        start, end = self.interrupted or ({}, {})
        for part, entries in end.items():
            unedited = (label for label, value in entries.items() if signature[part].get(label) == value)
            signature[part] = signature[part] | {
                label: start[part][label] for label in unedited if label in start[part]
            }

    def read_own_file(self) -> State | None:
        with suppress(FileNotFoundError):
            state = file_format.read(self.own_file)
            if state.get("token") == self.token and len(state["fits"]) == len(self.done) + 1:
                return state
        return None

    def keep_previous_fit(self, keep: int | None, resume: bool) -> None:
        """Give the previous fit its own file, before a new one writes to the checkpoint's path."""
        n, latest = len(self.done), file_format.peek(self.path) if self.done else {}
        if latest.get("token") == self.token and latest["finished"] and len(latest["fits"]) == n:
            with atomic_write(self._file_of(n), lambda old: self._replaces(old, resume)) as temporary:
                try:
                    os.link(self.path.resolve(), temporary)
                except OSError:  # Some drives have no hard links.
                    shutil.copyfile(self.path, temporary)
        if keep is not None and self._is_ours(oldest := self._file_of(n - keep)):
            oldest.unlink()

    def write(self, file: Path, state: State, signature: State, resume: bool) -> None:
        fits = [*self.done, signature]
        # Each signature goes without the parts that equal those of the one before, so a loop of fits adds little.
        packed = [
            {part: value for part, value in fit.items() if part == "outcome" or before.get(part) != value}
            for before, fit in zip([{}, *fits], fits, strict=False)
        ]
        unchanged = file == self.path and _stamp(file) == self.stamp  # That saves reading it at each write.
        state |= {"token": self.token, "fits": packed}
        file_format.write(file, state, None if unchanged else lambda old: self._replaces(old, resume))
        sharded.remove_unused(self.path)

    def note_write(self) -> None:
        """Every rank calls this after a write to the checkpoint's path."""
        self.stamp = _stamp(self.path)

    def _file_of(self, number: int) -> Path:
        return self.path.with_name(f"{self.path.stem}.fit{number}{self.path.suffix}")

    def _is_ours(self, file: Path) -> bool:
        return file_format.peek(file).get("token") == self.token

    def _replaces(self, file: Path, resume: bool) -> bool:
        token = file_format.peek(file).get("token")
        return token == self.token or (token is not None and not resume)


def is_extended(saved: State, signature: State) -> bool:
    """Whether the fit is longer now than the saved one, whose learning rate was constant, so that it can continue."""
    then, now = saved["fits"][-1]["facts"], signature["facts"]
    has_schedule = any(label.startswith("the schedule of") for label in then)
    is_constant = not has_schedule and len(set(saved["callbacks"].get("Recorder", {}).get("lrs", ()))) <= 1
    return is_constant and any(label in then and now.get(label, 0) > then[label] for label in (EPOCHS, STEPS))


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None

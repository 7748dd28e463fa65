"""The fits of a script, in order, and the files that hold them.

The checkpoint itself has the latest fit. The ends of the fits just before it are kept beside it, so that the code
after a skipped fit finds the learner as that fit left it.
"""

import copy
import operator
import os
import shutil
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from torch import nn

from learnkit.checkpoint import file_format, stand_in
from learnkit.checkpoint.atomic import atomic_write
from learnkit.checkpoint.differences import BEHAVIOUR, Entry, changed, differences
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.notebook import Cell, current_cell
from learnkit.checkpoint.state_dicts import some


@dataclass
class History:
    """Which fits of the script this process has finished or skipped."""

    path: Path
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # Marks the files of one run.
    exists: bool = False  # The checkpoint has been read or written.
    passed: list[State] = field(default_factory=list)  # Their signatures.
    ends_last: bool = False  # The checkpoint holds the end of the last of those.
    # An interrupted fit's signature, and the signature of the model and callbacks that it left.
    interrupted: tuple[State, State] | None = None
    cells: dict[int, Cell | None] = field(default_factory=dict)  # In a notebook, where each fit last began.
    stamp: tuple[int, ...] | None = None  # Of the checkpoint, as this run last saw it.
    restored: bool = True  # The learner is as the last of the passed fits left it.
    needed: set[int] = field(default_factory=set)  # The fits whose ends the script has used.
    model: Callable[[], nn.Module | None] = lambda: None  # That of the last fit, by a weak reference.

    def find(self, signature: State, resume: bool) -> State | None:
        """The checkpoint, if it holds the fit with this signature or a later one. Raises if it holds another."""
        if not self.path.exists():
            if self.exists:  # Deleting it is a way to start afresh.
                vars(self).update(vars(History(self.path)))
            return None
        if not resume:
            return None
        saved = file_format.read(self.path)
        if "moment" not in saved:
            raise CheckpointError(
                f"{self.path} holds weights, but no fit to resume. Load it with learn.load, and give Checkpoint "
                "another path."
            )
        if saved["token"] != self.token:
            vars(self).update(vars(History(self.path, saved["token"], exists=True)))
        saved["fits"] = _unpacked(saved["fits"])
        index, signatures, self.stamp = len(self.passed), saved["fits"], _stamp(self.path)
        if index >= len(signatures):
            return None
        for earlier in self._candidates():
            then, ignored = signatures[earlier], self._ignored(signature, signatures, earlier)
            if not differences(then, again := self._as_before_the_interrupt(signature, then), ignored):
                signature.update(again, varies=list(then["varies"]))
                for part, label in ignored:
                    if part in BEHAVIOUR and label in then[part]:
                        signature[part][label] = then[part][label]
                del self.passed[earlier:]
                return saved
        again = self._as_before_the_interrupt(signature, signatures[index])
        found = differences(signatures[index], again, self._ignored(signature, signatures, index))
        which = f", in its fit {index + 1}" if len(signatures) > 1 else ""
        raise CheckpointError(
            f"{self.path} is from a different run{which}: "
            f"{some(found, '; ')}. Give Checkpoint another path, or pass resume=False to "
            "overwrite it. To start from its weights, call learn.load(path) first."
        )

    def _candidates(self) -> list[int]:
        """Which fit this may be. A cell that is run again after an interrupt starts with its first fit."""
        index, cell = len(self.passed), current_cell()
        if self.interrupted is None:
            return [index]
        again = cell is not None and cell.repeats(broken := self.cells.get(index))
        of_cell = [i for i in range(index) if again and self.cells.get(i) == broken]
        return [*of_cell, *range(index, -1, -1)]

    def begin_fit(self, model: nn.Module) -> None:
        self.cells[len(self.passed)] = current_cell()
        if self.model() is not model or model not in stand_in.unused:
            self.needed.add(len(self.passed) - 1)
        self.model = weakref.ref(model)

    def check_not_taken(self, resume: bool) -> None:
        """For the process that writes. It holds the lock only in a fit, so another run may have come between two."""
        if not self.passed or _stamp(self.path) in (None, self.stamp):
            return
        if not resume or file_format.peek(self.path).get("token") != self.token:
            raise CheckpointError(
                f"Another run has written {self.path} since this one's last fit. Give Checkpoint another path."
            )

    def _ignored(self, signature: State, signatures: list[State], index: int) -> set[Entry]:
        """What may differ from fit `index` in a script that nobody has edited."""
        # A skipped fit does not make again the changes that it made, unless its end is restored and holds them.
        ignored = {entry for fit in signatures[:index] for entry in fit["varies"]}
        ignored = {entry for entry in ignored if entry[0] != "facts" or not self.restored}
        ignored |= {entry for entry in signatures[index]["varies"] if entry[0] == "loss_tensors"}
        if not self.restored and index < len(signatures) - 1:
            # The code since the last fit has seen other weights, and may have made rates or labels from them.
            ignored |= {(part, label) for part in BEHAVIOUR for label in signature[part]}
            ignored |= {("facts", label) for label in signature["facts"] if "learning rate" in label}
        if self.interrupted is not None:
            left = self.interrupted[1]
            parts = [part for part in BEHAVIOUR if part in left]
            ignored |= {(part, label) for part in parts for label in left[part]} - {*changed(signature, left, parts)}
        return ignored

    def _as_before_the_interrupt(self, signature: State, saved: State) -> State:
        """What an interrupted fit did to the model and the callbacks does not make a second try another run."""
        if self.interrupted is None:
            return signature
        (first, left), signature = self.interrupted, copy.deepcopy(signature)
        for part in ("facts", "settings"):
            for key, value in left[part].items():
                if first[part].get(key) != value == signature[part].get(key) and key in saved[part]:
                    signature[part][key] = saved[part][key]
        return signature

    def end_of(self, index: int) -> Path:
        return self.path.with_name(f"{self.path.stem}.fit{index + 1}{self.path.suffix}")

    def end_state(self, saved: State) -> State | None:
        """The state at the end of the present fit, which `saved` has finished. None if that file is gone."""
        index = len(self.passed)
        if index == len(saved["fits"]) - 1:
            return saved
        with suppress(FileNotFoundError):
            state = file_format.read(self.end_of(index))
            if state.get("token") == self.token and len(state["fits"]) == index + 1:
                return state
        return None

    def write(
        self,
        state: State | None,
        signature: State,
        keep: int | None,
        resume: bool,
        *,
        finished: bool = False,
        aside: bool = False,
    ) -> None:
        """`state` is None in all processes but the one that writes. `aside` leaves the checkpoint itself as it is."""

        def replaces(old: State) -> bool:
            return old.get("token") == self.token or ("token" in old and not resume)

        if state is not None:
            if self.ends_last and self.path.exists() and (keep != 0 or len(self.passed) - 1 in self.needed):
                self._keep(self.end_of(len(self.passed) - 1), replaces)
            state |= {"token": self.token, "fits": _packed([*self.passed, signature]), "finished": finished}
            if aside:
                file_format.write(self.end_of(len(self.passed)), state, replaces)
            else:
                ours = self.stamp is not None and self.stamp == _stamp(self.path)  # This saves a look at each write.
                file_format.write(self.path, state, None if ours else replaces)
                self._drop_ends(0 if keep is None else len(self.passed) - keep)
                self.stamp = _stamp(self.path)
        self.ends_last, self.exists = False, self.exists or not aside

    def _keep(self, end: Path, replaces: Callable[[State], bool]) -> None:
        with atomic_write(end, lambda old: replaces(file_format.peek(old))) as temporary:
            try:
                os.link(self.path.resolve(), temporary)
            except OSError:
                shutil.copyfile(self.path, temporary)

    def _drop_ends(self, n: int) -> None:
        """Remove the ends of this run's first `n` fits, but for those that a rerun needs."""
        for end in map(self.end_of, set(range(n)) - self.needed):
            if end.exists() and file_format.peek(end).get("token") == self.token:
                end.unlink()

    def pass_fit(self, signature: State, ends_last: bool, restored: bool = True) -> None:
        self.passed.append(signature)
        self.ends_last, self.interrupted, self.restored = ends_last, None, restored
        if (model := self.model()) is not None:
            stand_in.unused.add(model)


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _packed(signatures: list[State]) -> list[State]:
    """Each without the parts that are as in the one before, so that the fits of a loop add next to nothing."""
    return [
        {part: value for part, value in signature.items() if part == "outcome" or before.get(part) != value}
        for before, signature in zip([{}, *signatures], signatures, strict=False)
    ]


def _unpacked(signatures: list[State]) -> list[State]:
    return list(accumulate(signatures, operator.or_))

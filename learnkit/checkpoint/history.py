"""The fits of a script, in order, and the files that hold them.

The checkpoint itself has the latest fit. The end of each earlier one is kept beside it, so that the code after a
skipped fit finds the learner as that fit left it.
"""

import copy
import os
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from learnkit.checkpoint import file_format
from learnkit.checkpoint.atomic import atomic_write
from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.checkpoint.run_signature import differences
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
        index, signatures = len(self.passed), saved["fits"]
        if index >= len(signatures):
            return None
        # A notebook cell that is run again after an interrupt starts with its first fit.
        for earlier in range(index, -1 if self.interrupted else index - 1, -1):
            if not differences(
                signatures[earlier], again := self._as_before_the_interrupt(signature, signatures[earlier])
            ):
                signature.update(again)
                del self.passed[earlier:]
                return saved
        found = differences(signatures[index], self._as_before_the_interrupt(signature, signatures[index]))
        which = f", in its fit {index + 1}" if len(signatures) > 1 else ""
        raise CheckpointError(
            f"{self.path} is from a different run{which}: "
            f"{some(found, '; ')}. Give Checkpoint another path, or pass resume=False to "
            "overwrite it. To start from its weights, call learn.load(path) first."
        )

    def _as_before_the_interrupt(self, signature: State, saved: State) -> State:
        """What an interrupted fit did to the model and the callbacks does not make a second try another run."""
        if self.interrupted is None:
            return signature
        (first, left), signature = self.interrupted, copy.deepcopy(signature)
        for part, values in left.items():
            for key, value in values.items():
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

    def write(self, state: State | None, signature: State, *, finished: bool = False, aside: bool = False) -> None:
        """`state` is None in all processes but the one that writes. `aside` leaves the checkpoint itself as it is."""
        if state is not None:
            if self.ends_last and self.path.exists():
                self._keep(self.end_of(len(self.passed) - 1))
            state |= {"token": self.token, "fits": [*self.passed, signature], "finished": finished}
            file_format.write(self.end_of(len(self.passed)) if aside else self.path, state)
        self.ends_last, self.exists = False, self.exists or not aside

    def _keep(self, end: Path) -> None:
        with atomic_write(end) as temporary:
            try:
                os.link(self.path.resolve(), temporary)
            except OSError:
                shutil.copyfile(self.path, temporary)

    def pass_fit(self, signature: State, ends_last: bool) -> None:
        self.passed.append(signature)
        self.ends_last, self.interrupted = ends_last, None

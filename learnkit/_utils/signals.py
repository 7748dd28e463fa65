"""Defer Ctrl-C and SIGTERM to a point where the state of training is consistent.

A signal can raise between any two lines, where no `finally` helps, and could leave only some of the weights updated.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_LONG_WORK = {"forward", "backward", "__next__"}
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}


class DeferredSignals:
    """Inside `deferring()`, a signal that lands where `may_wait(frame)` is only recorded, for a later `deliver()`.

    A second Ctrl-C never waits.

    shields_workers: processes that are forked meanwhile leave the process group, all of which torchrun signals.
    """

    def __init__(
        self,
        *numbers: int,
        may_wait: Callable[[FrameType | None], bool] = lambda _: True,
        shields_workers: bool = False,
    ) -> None:
        self.numbers, self.may_wait, self.shields_workers = numbers, may_wait, shields_workers
        self.received = 0  # The number of the pending signal.
        self._handlers: dict[int, Any] = {}
        self._pid = 0

    @contextmanager
    def deferring(self) -> Iterator[None]:
        try:
            self._pid = os.getpid()
            _deferring.append(self)
            for number in self.numbers if _in_main_thread() else ():
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    self._handlers[number] = handler
                    signal.signal(number, self.receive)
            yield
        finally:
            if self in _deferring:
                _deferring.remove(self)
            while self._handlers:
                number, handler = self._handlers.popitem()
                if signal.getsignal(number) in (self.receive, signal.SIG_DFL):  # Otherwise the user has set one since.
                    signal.signal(number, handler)

    def receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A forked worker, which must outlive Ctrl-C but not `terminate()`.
            if number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        elif (self.received and number == signal.SIGINT) or not self.may_wait(frame):
            self.deliver(number)
        else:
            self.received = number
            # The signal may kill a loader's workers too, and torch's SIGCHLD handler would then raise in mid-step.
            if hasattr(signal, "SIGCHLD") and callable(handler := signal.getsignal(signal.SIGCHLD)):
                self._handlers.setdefault(signal.SIGCHLD, handler)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def deliver(self, number: int) -> None:
        """Do what the signal would have done. This returns only if the user's own handler does."""
        self.received = 0
        if callable(handler := self._handlers.get(number)):
            handler(number, None)
        else:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


_deferring: list[DeferredSignals] = []


def a_signal_waits() -> bool:
    return any(signals.received for signals in _deferring)


def _shield_worker() -> None:
    if any(signals.shields_workers for signals in _deferring):
        os.setpgid(0, 0)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shield_worker)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _in_bookkeeping(frame: FrameType | None) -> bool:
    """Whether the nearest caller outside the libraries is learnkit, and is not waiting for a pass or a batch."""
    while frame is not None and frame.f_code.co_name not in _LONG_WORK:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module == "torch.overrides":  # It is taking one of our function modes off torch's stack, or putting it back.
            return True
        if package not in _LIBRARIES and not package.startswith("namedtuple_"):
            return package == "learnkit"
        frame = frame.f_back
    return False


ctrl_c = DeferredSignals(signal.SIGINT, may_wait=_in_bookkeeping)


@contextmanager
def at_safe_points() -> Iterator[None]:
    """Inside, Ctrl-C raises at once in the user's code, in the model or a loader, or if it is pressed twice.

    Anywhere else it waits for `safe_point` or the end of the block.
    """
    if not _in_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        with ctrl_c.deferring():
            yield
    finally:
        safe_point()


def safe_point() -> None:
    if ctrl_c.received and _in_main_thread():
        ctrl_c.deliver(signal.SIGINT)

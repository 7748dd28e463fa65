"""Keep Ctrl-C out of learnkit's own bookkeeping.

No `finally` is proof against an exception between any two lines, and one in mid-step would update half the weights.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_LONG_WORK = {"forward", "backward", "__next__"}
_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}

_waiting = False


@contextmanager
def at_safe_points() -> Iterator[None]:
    """Inside, Ctrl-C strikes at once in the user's code, a pass of the model or a loader, and if it is pressed twice.

    Anywhere else it waits for `safe_point` or the end of the block.
    """
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _receive)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is _receive:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        safe_point()


def safe_point() -> None:
    global _waiting
    if _waiting and threading.current_thread() is threading.main_thread():
        _waiting = False
        raise KeyboardInterrupt


def _receive(number: int, frame: FrameType | None) -> None:
    global _waiting
    _waiting = not _waiting and _in_bookkeeping(frame)
    if not _waiting:
        raise KeyboardInterrupt


def _in_bookkeeping(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _LONG_WORK:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module == "torch.overrides":  # It is taking one of our function modes off torch's stack, or putting it back.
            return True
        if package not in _LIBRARIES and not package.startswith("namedtuple_"):
            return package == "learnkit"
        frame = frame.f_back
    return False

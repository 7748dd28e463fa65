"""Guard work on rows that were taken out of their batch or shuffled, and so may hold an index that points nowhere."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from learnkit._utils.asserts import AssertGuard, OutOfRangeError
from learnkit._utils.notices import add_context
from learnkit.engine.events import Run


@contextmanager
def guarded(run: Run, what: str, independent_rows: bool) -> Iterator[None]:
    """Inside, a bad index on a GPU raises an error instead of a device-side assert. `what` starts the explanation."""
    guard = AssertGuard()
    try:
        with ExitStack() as stack:
            if not independent_rows and run.device.type != "cpu":
                if "torch._dynamo" in sys.modules:  # The guard cannot see into compiled code.
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                stack.enter_context(guard)
            try:
                yield
            finally:  # Any other error may just follow from the value that the guard put in.
                if bad_value := guard.error():
                    raise bad_value
    except (IndexError, RuntimeError, OutOfRangeError) as error:
        if not independent_rows:
            add_context(error, f"{what} That cannot work if the rows of a batch refer to each other, as in a graph.")
        raise

"""Guard work on rows that were taken out of their batch or shuffled, and so may hold an index that points nowhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from learnkit._utils.asserts import AssertGuard, OutOfRangeError
from learnkit._utils.attention import padding_as_if_fused
from learnkit._utils.notices import add_context
from learnkit.engine.events import Run


@contextmanager
def guarded(run: Run) -> Iterator[None]:
    """Inside, a bad index on a GPU raises an error instead of tripping a device-side assert."""
    if run.independent_rows or run.device.type == "cpu":
        yield
        return
    # The guard cannot see into compiled code.
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, padding_as_if_fused(run.model.modules()), AssertGuard() as guard:
        try:
            yield
        finally:  # Any other error may just follow from the value that the guard put in.
            if bad_value := guard.error():
                raise bad_value


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Add to an error `what` was done with the rows."""
    try:
        yield
    except (IndexError, RuntimeError, OutOfRangeError) as error:
        add_context(error, f"{what} That cannot work if the rows of a batch refer to each other, as in a graph.")
        raise

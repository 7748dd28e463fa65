"""Call the callbacks' events, and name the callback in an error that one raises."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from learnkit._utils.cancel import Signal
from learnkit._utils.notices import add_context
from learnkit.engine.events import Callback, Run, hook_table
from learnkit.precision.record import lock_of

_NO_SCOPE = nullcontext()


class Dispatcher:
    """Looks up the callbacks' methods once."""

    def __init__(self, run: Run) -> None:
        self.run, self.hooks = run, hook_table(run.cbs)

    def fire(self, event: str) -> None:
        for cb, hook in self.hooks[event]:
            try:
                hook(self.run)
            except Signal:
                raise
            except Exception as error:
                _blame(error, cb, event)
                raise

    def has_scopes(self, event: str) -> bool:
        return bool(self.hooks[event])

    def scopes(self, event: str) -> AbstractContextManager[None]:
        """The callbacks' scopes for an `around_*` event."""
        return self._all_scopes(event) if self.hooks[event] else _NO_SCOPE

    @contextmanager
    def _all_scopes(self, event: str) -> Iterator[None]:
        with ExitStack() as stack:
            for cb, hook in self.hooks[event]:
                stack.enter_context(_scope(cb, event, hook, self.run))
            yield


@contextmanager
def as_predicted(run: Run) -> Iterator[None]:
    """A block in which the model holds the weights and buffers that validation and prediction use."""
    with lock_of(run.model).writing(), Dispatcher(run).scopes("around_inference"):
        yield


def _blame(error: Exception, cb: Callback, event: str) -> None:
    add_context(error, f"Raised by the callback {type(cb).__name__}, at {event}.")


@contextmanager
def _scope(cb: Callback, event: str, hook: Callable[[Run], Any], run: Run) -> Iterator[None]:
    """Enter a callback's scope. Only errors that are the callback's own get its name."""
    from_body = None
    try:
        scope = hook(run)
        if inspect.isgenerator(scope):
            scope = contextmanager(lambda generator: generator)(scope)
        if not hasattr(scope, "__enter__"):
            raise TypeError(f"{event} must yield once, or return a context manager.")
        with scope:
            try:
                yield
            except Exception as error:
                from_body = error
                raise
    except Exception as error:
        if error is not from_body and not isinstance(error, Signal):
            _blame(error, cb, event)
        raise
    finally:
        from_body = None  # The traceback holds this frame, and the cycle would keep a batch's tensors alive.

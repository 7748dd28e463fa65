"""Advice for the errors that people meet most in a step."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit.engine.events import Run

_INTEGER_INPUT = re.compile(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)")


def explain_forward_error(error: Exception, run: Run) -> None:
    """The message only chooses the advice. The error is raised either way."""
    message = str(error)
    if isinstance(error, NotImplementedError):
        add_context(error, "A model needs a forward to predict, even if its training step calls only its parts.")
    elif len(run.xb) > 1 and "positional argument" in message:
        add_context(error, f"The batch has {len(run.xb)} inputs. If some are targets, give the data n_inp=.")
    elif _INTEGER_INPUT.search(message):
        add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")


def name_bad_label(pred: Any, run: Run) -> None:
    """After the loss has raised on a CPU: raise an error that names the label and its item, if that was the cause."""
    if isinstance(pred, Tensor) and pred.ndim > 1 and run.yb and pred.is_cpu:
        run.dl.check_labels(run.yb[0], pred.shape[getattr(run.loss_func, "axis", 1)], run.ignore_index)


def unknown_optimizer(name: str, names: Iterable[str]) -> ValueError:
    known = ", ".join(map(repr, filter(None, names)))
    advice = f"The optimizers are {known}." if known else "There is one optimizer, so leave the name out."
    return ValueError(f"The step names the optimizer {name!r}, which the Learner does not have. {advice}")

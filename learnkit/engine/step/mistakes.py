"""The mistakes that people make most in a step, their own or the default one, each with a message."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from learnkit._utils.notices import add_context, say
from learnkit._utils.params import params_of
from learnkit.engine.events import Run
from learnkit.engine.optim.optimizers import named_parts
from learnkit.state.gradients import graph_leaves
from learnkit.state.hooks import reachable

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


def check_step(step: Any) -> None:
    if not callable(step):
        raise TypeError(f"step must be a function of the run, not {step!r}. For a fit by steps, use fit(steps=).")
    try:
        inspect.signature(step).bind("run")
    except TypeError:
        raise TypeError("step is handed only the run, which has the model and the batch: `def step(run):`.") from None


class Mistakes:
    """Reports each thing that a custom step leaves untrained, once. That is an error only if nothing is trained."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._searched: set[str] = set()  # Optimizers, by name.
        self.updated: set[str] = set()
        self._said: set[str] = set()
        self._held = params_of(run.opt) if run.fitting else []

    def check_reach(self, loss: Tensor) -> None:
        run = self.run
        if run.opt_name in self._searched:
            return
        self._searched.add(run.opt_name)
        reached = set(graph_leaves(loss))
        if run.opt_name and run.params and reached.isdisjoint(run.params):
            self._say(f"The loss for {run.opt_name!r} depends on none of its parameters. Is something detached?")
        outside = reached - {*run.model.parameters(), *self._held}
        for part in reachable([run.custom_step]) if outside else ():
            if isinstance(part, nn.Module) and part is not run.loss_func and not outside.isdisjoint(part.parameters()):
                self._say(
                    f"The step uses a {type(part).__name__} that is not in the model, and no optimizer of the Learner "
                    "holds its parameters. To train it, put it in the model; else freeze it."
                )

    def check_batch(self) -> None:
        if not self.updated:
            raise ValueError(
                "The step did not call run.update, so nothing would be trained. Hand it the loss: run.update(loss). "
                "To leave a batch out, raise CancelBatchException."
            )

    def check_first_epoch(self) -> None:
        for name in named_parts(self.run.opt) if self.updated and "" not in self.updated else ():
            if name not in self.updated:
                self._say(f"The step has not updated {name!r} so far. That takes run.update(loss, {name!r}).")

    def no_validation_loss(self) -> None:
        self._say("The step gave no loss in validation, so valid_loss is NaN. run.update(loss) only records it there.")

    def _say(self, message: str) -> None:
        if message not in self._said and not self.run.trial:
            self._said.add(message)
            say(message)

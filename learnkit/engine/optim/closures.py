"""Step an optimizer that may need a closure, as LBFGS and sharpness-aware optimizers do."""

from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from learnkit._utils.params import params_of
from learnkit.engine.events import Run
from learnkit.engine.optim.fused_adam import can_skip_on_device, launch
from learnkit.engine.optim.optimizers import needs_closure, with_closure
from learnkit.precision.by_hand import has_checked_gradients
from learnkit.state.checksum import checksum
from learnkit.state.gradients import changed_gradients, gradient_marks


def step_optimizer(opt: Optimizer, run: Run, recompute: Callable[[], None]) -> None:
    """recompute: makes `run.loss` and the gradients anew."""
    if not needs_closure(opt):
        try:
            if not (can_skip_on_device(opt) and has_checked_gradients(opt) and launch(opt) is not None):
                opt.step()
            return
        except Exception as error:
            if not _asks_for_closure(error):
                raise
        with_closure[opt] = True
    loss = run.loss
    opt.step(_closure(params_of(opt), run, recompute))  # type: ignore[arg-type]
    run.loss = loss


def _asks_for_closure(error: Exception) -> bool:
    """Nearly every optimizer declares its closure as optional, so only the error tells that one needs it.

    Trying again after any error would hide real ones, and repeat a part of the update.
    """
    return "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error)


def _closure(params: list[Tensor], run: Run, recompute: Callable[[], None]) -> Callable[[], Tensor]:
    """A first call that finds the weights and gradients untouched needs no further pass."""
    marks, weights, is_first = gradient_marks(params), list(map(checksum, params)), True

    def untouched() -> bool:
        same_gradients = gradient_marks(params).keys() == marks.keys() and not changed_gradients(params, marks)
        return same_gradients and weights == list(map(checksum, params))

    def closure() -> Tensor:
        nonlocal is_first
        if not (is_first and untouched()):
            recompute()
        is_first = False
        return run.loss

    return closure

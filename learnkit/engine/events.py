"""Callbacks, the events they can act at, and the state they are handed."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.storable import is_storable
from learnkit.data import DataLoaders, Loader
from learnkit.engine.world import World
from learnkit.precision.by_hand import params_of
from learnkit.precision.settings import HalfSettings

ReadBatches = Callable[[], Iterator[Any]]
"""Starts reading the batches of `run.dl`, from `run.iter` on."""


@dataclass(eq=False, repr=False)
class Run:
    """The state of one call of the Learner. Callbacks may read all of it, and write what their event produces."""

    model: nn.Module
    dls: DataLoaders
    cbs: list["Callback"]
    device: torch.device
    loss_func: Callable[..., Tensor] | None = None  # None where only predictions are wanted.
    optimizer: Optimizer | None = None
    path: Path = Path()
    world: World = field(default_factory=World)
    ignore_index: int | None = None
    own_step: Callable[["Run"], Any] | None = None  # The Learner's `step`, in a call that has a loss.
    fitting: bool = False  # False in `validate`, `get_preds`, `predict` and `show_results`.
    trial: bool = False  # A fit that will be undone, such as `lr_find`. Nothing of it should be kept.
    resumed: bool = False  # The fit goes on from a checkpoint. Callbacks get their state after `before_fit`.
    second_stage: bool = False  # The second fit of `fine_tune`, which goes on from the first.

    n_epochs: int = 0
    epoch: int = 0
    n_train: int | None = None  # Training batches in an epoch, if known.
    seen: int = 0  # Training batches so far in this fit.
    step: int = 0  # Optimizer steps so far in this fit.
    names: list[str] = field(default_factory=list)  # The keys that `record` will have.
    record: dict[str, float] = field(default_factory=dict)  # The epoch's scores, from `after_epoch` on.
    stop: bool = False  # Set it to end the fit once this epoch is done.

    training: bool = False
    dl: Loader = field(init=False)
    n_iter: int | None = None
    iter: int = 0

    xb: tuple[Any, ...] = ()
    yb: tuple[Any, ...] = ()
    pred: Any = None
    loss: Tensor = field(init=False)  # Never scaled. Not there, or the last batch's, unless `has_loss`.
    has_loss: bool = False
    will_step: bool = True
    loss_weight: float | Tensor = 1.0  # This batch's share of the step's gradient.
    loss_scale: float = 1.0
    skipped: bool = False  # The batch was left out because something in it was not finite.
    pending: bool = False  # There are gradients that no step has used yet.

    @property
    def opt(self) -> Optimizer:
        if self.optimizer is None:
            raise AttributeError("Only a fit has an optimizer. Check run.fitting first.")
        return self.optimizer

    @property
    def params(self) -> list[Tensor]:
        """The fp32 parameters that are being trained."""
        return [p for p in params_of(self.opt) if p.requires_grad]

    @property
    def progress(self) -> float:
        """The share of the fit that came before this batch."""
        within = (self.iter / self.n_train if self.n_train else 0.0) if self.training else 1.0
        return min((self.epoch + within) / max(self.n_epochs, 1), 1.0)


class Callback:
    """Subclass it and define the events you need:

        class PrintLoss(Callback):
            def after_batch(self, run):
                print(run.loss.item())

    An `around_*` event is a generator or a context manager: set up, `yield`, and undo it in a `finally`.
    No order among callbacks is promised. What one event produces is for later events to read.
    """

    # What the loop must know of a callback. The first two are promises about the events, so a subclass that defines
    # an event of its own does not inherit them.
    in_lockstep: ClassVar[bool] = False
    """Within a training batch it cancels, or sets `run.stop`, on all ranks or on none. That saves them a barrier."""
    training_only: ClassVar[bool] = False
    """It changes no batch and no prediction outside training, so an export does not lack it."""
    in_run_signature: ClassVar[bool] = False
    """If it acts on batches or steps, a checkpoint resumes only with it, and with the same options."""
    weighs_batches: ClassVar[bool] = False
    """It gives each batch its share of the step through `run.loss_weight`, across ranks too."""
    half_settings: HalfSettings | None = None
    """The precision that the model is to have while this callback is on."""

    def around_fit(self, run: Run) -> Any:
        """Outside every other event of a fit. `CancelFitException` before the `yield` skips them all."""

    def around_run(self, run: Run) -> Any:
        """Every call of the Learner, fit or not."""

    def before_fit(self, run: Run) -> None: ...

    def around_epoch(self, run: Run) -> Any:
        """From `before_epoch` to `epoch_done`."""

    def before_epoch(self, run: Run) -> None: ...

    def around_phase(self, run: Run) -> Any:
        """One pass over a loader, for training or not."""

    def before_train(self, run: Run) -> None: ...

    def around_inference(self, run: Run) -> Any:
        """Put in the weights that are to be scored, to predict, and to be exported."""

    def before_validate(self, run: Run) -> None: ...

    def before_batch(self, run: Run) -> None:
        """Change `xb` and `yb`, set hyper-parameters, decide `will_step` and `loss_weight`."""

    def around_batch(self, run: Run) -> Any:
        """Forward and backward. In half precision, these run again after a rescue."""

    def around_forward(self, run: Run) -> Any: ...

    def after_pred(self, run: Run) -> None:
        """`pred` is fp32."""

    def after_loss(self, run: Run) -> None: ...

    def before_backward(self, run: Run) -> None: ...

    def after_backward(self, run: Run) -> None:
        """The batch's gradients are in `params`, added to any earlier ones."""

    def prepare_grads(self, run: Run) -> None:
        """Turn the sum of the batches' gradients into the step's."""

    def before_step(self, run: Run) -> None:
        """`params` hold the step's true fp32 gradients."""

    def after_step(self, run: Run) -> None: ...

    def after_batch(self, run: Run) -> None: ...

    def batch_done(self, run: Run) -> None:
        """Read only: every callback has finished with the batch."""

    def after_train(self, run: Run) -> None: ...

    def after_validate(self, run: Run) -> None: ...

    def score_epoch(self, run: Run) -> None:
        """Write to `record`."""

    def after_epoch(self, run: Run) -> None: ...

    def epoch_done(self, run: Run) -> None:
        """Read only: every callback has finished with the epoch."""

    def after_fit(self, run: Run) -> None:
        """Not reached after an error; clean up in `around_run`."""

    def wrap_batch_reader(self, run: Run, read: ReadBatches) -> Iterator[Any]:
        """The batches of a phase. Code between two of them runs outside every batch event of every callback."""
        return read()

    def filter_scheduled_lr(self, lr: float) -> float:
        """The rate to use where a schedule asks for `lr`."""
        return lr

    def leave_learner(self, run: Run) -> None:
        """At the end of a fit to which the callback was passed for that call only."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: by default, each public attribute made of numbers, text, tensors and arrays."""
        return {name: value for name, value in vars(self).items() if name[0] != "_" and is_storable(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, member in vars(cls).items():
            if inspect.isfunction(member):
                _check_hook(cls.__name__, name, member)
        if vars(cls).keys() & EVENTS:
            cls.in_lockstep = vars(cls).get("in_lockstep", False)
            cls.training_only = vars(cls).get("training_only", False)


_METHODS = tuple(name for name, member in vars(Callback).items() if inspect.isfunction(member))
EVENTS = _METHODS[: _METHODS.index("after_fit") + 1]
INFERENCE_EVENTS = (
    *("around_run", "around_inference", "around_phase", "before_validate", "before_batch", "around_batch"),
    *("around_forward", "after_pred", "after_loss", "after_batch", "batch_done", "after_validate"),
)


Callbacks = Callback | type[Callback] | Iterable[Callback | type[Callback]] | None
Hook = tuple[Callback, Callable[[Run], Any]]


def as_callbacks(cbs: Callbacks) -> list[Callback]:
    listed = [] if cbs is None else list(cbs) if isinstance(cbs, Iterable) else [cbs]
    made = [cb() if isinstance(cb, type) and issubclass(cb, Callback) else cb for cb in listed]
    for cb in made:
        if not isinstance(cb, Callback):
            raise TypeError(f"{cb!r} is not a callback. Subclass learnkit.Callback.")
    return made


def hook_table(cbs: list[Callback]) -> dict[str, list[Hook]]:
    """For each event, the callbacks that act at it, each with its method."""
    table: dict[str, list[Hook]] = {event: [] for event in EVENTS}
    for cb in cbs:
        owners = [cb, *(kind for kind in type(cb).__mro__ if kind not in (Callback, object))]
        for event in table.keys() & {name for owner in owners for name in vars(owner)}:
            table[event].append((cb, getattr(cb, event)))
    return table


def hooks(cbs: list[Callback], event: str) -> list[Hook]:
    return hook_table(cbs)[event]


def half_settings(cbs: Iterable[Callback]) -> HalfSettings | None:
    """Those of the last callback that has any."""
    return next((cb.half_settings for cb in reversed(list(cbs)) if cb.half_settings is not None), None)


def _check_hook(owner: str, name: str, function: Callable[..., Any]) -> None:
    if name in EVENTS:
        try:
            inspect.signature(function).bind("self", "run")
        except TypeError:
            raise TypeError(f"{owner}.{name} is handed the run: write `def {name}(self, run):`.") from None
        return
    meant = re.sub(
        r"^on_(\w+)_(begin|start)$|^begin_(\w+)$", r"before_\1\3", re.sub(r"^on_(\w+)_end$", r"after_\1", name)
    )
    looks_like_one = meant.startswith(("before_", "after_", "around_", "on_"))
    near = get_close_matches(meant, EVENTS, n=1, cutoff=0 if looks_like_one else 0.9)
    if near and name[0] != "_":
        raise TypeError(
            f"{owner}.{name} is not an event, so it would never be called. Did you mean {near[0]}? "
            "If it is a helper, start its name with an underscore."
        )

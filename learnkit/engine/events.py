"""Callbacks, the events they can act at, and the state they are handed."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.params import params_of
from learnkit._utils.storable import is_storable
from learnkit.data import DataLoaders, Loader
from learnkit.engine.world import World
from learnkit.precision.training.settings import HalfSettings

ReadBatches = Callable[[], Iterator[Any]]
"""Starts reading the batches of `run.dl`, from `run.iter` on."""

_OWN_COLUMNS = ("epoch", "step", "loss", "train_loss", "valid_loss", "time")


StepFunction = Callable[["Run"], Any]


class Stepper(Protocol):
    """What carries out a step function's calls on the run."""

    def forward(self) -> Any: ...

    def compute_loss(self, pred: Any) -> Tensor: ...

    def update(self, loss: Tensor | None, name: str, retain_graph: bool) -> bool: ...

    def backward(self, loss: Tensor, name: str | None, retain_graph: bool) -> bool: ...

    def raise_if_out_of_range(self) -> None: ...


@dataclass(eq=False, repr=False)
class Run:
    """The state of one call of the Learner. Callbacks may read all of it, and write what their event produces."""

    model: nn.Module
    dls: DataLoaders
    cbs: list["Callback"]
    device: torch.device
    loss_func: Callable[..., Tensor] | None = None  # None where only predictions are wanted.
    optimizer: Optimizer | None = None
    opt_name: str = ""  # During `update(loss, name)`, that name. `opt` and `params` are then that optimizer's.
    keep_eval: list[nn.Module] = field(default_factory=list)  # These stay in eval mode while the rest trains.
    stepper: Stepper = field(init=False)
    path: Path = Path()
    world: World = field(default_factory=World)
    ignore_index: int | None = None
    custom_step: StepFunction | None = None  # The Learner's `step`, in a call that has a loss.
    independent_rows: bool = False  # The Learner's.
    fitting: bool = False  # False in `validate`, `get_preds`, `predict` and `show_results`.
    trial: bool = False  # A fit that will be undone, such as `lr_find`. Nothing of it should be kept.
    resumed: bool = False  # The fit goes on from a checkpoint. Callbacks get their state after `before_fit`.
    first_stage: bool = False  # The first fit of `fine_tune`, which trains only the last group.
    second_stage: bool = False  # The second fit of `fine_tune`, which goes on from the first.

    n_epochs: int = 0
    epoch: int = 0
    n_steps: int | None = None  # The length of a fit by steps, each of whose epochs is `valid_every` steps long.
    valid_every: int = 0
    n_train: int | None = None  # Training batches in an epoch, if known.
    seen: int = 0  # Training batches so far in this fit.
    step: int = 0  # Optimizer steps so far in this fit. Those of one batch count as one.
    names: list[str] = field(default_factory=list)  # The keys that `record` will have.
    record: dict[str, float] = field(default_factory=dict)  # The epoch's scores, from `after_epoch` on.
    stop: bool = False  # Set it to end the fit once this epoch is done.

    training: bool = False
    dl: Loader = field(init=False)
    train_dl: Loader = field(init=False)  # This process's part of the training data, in a fit.
    is_quiet: bool = False  # In this phase the model is replayed, and none of the user's code runs between batches.
    n_iter: int | None = None
    iter: int = 0

    xb: tuple[Any, ...] = ()
    yb: tuple[Any, ...] = ()
    whole_batch: tuple[Any, Any] | None = None  # `(xb, yb)`, while those hold a micro-batch of it.
    pred: Any = None
    loss: Tensor = field(init=False)  # Never scaled. Not there, or the last batch's, unless `has_loss`.
    has_loss: bool = False
    will_step: bool = True
    loss_weight: float | Tensor = 1.0  # This batch's share of the step's gradient.
    loss_scale: float = 1.0
    skipped: bool = False  # The batch was left out because something in it was not finite.
    pending: bool = False  # There are gradients that no step has used yet.
    hypers: dict[str, Any] | None = None  # The last parameter group as this batch's step used it, if there was one.
    logged: list[tuple[str, Tensor | float]] = field(default_factory=list)  # For this batch, by `log`.

    def forward(self) -> Any:
        """The model's output for `xb`, which also becomes `pred`."""
        return self.stepper.forward()

    def compute_loss(self, pred: Any) -> Tensor:
        """The Learner's loss function, on `pred` and `yb`."""
        return self.stepper.compute_loss(pred)

    def update(self, loss: Tensor | None = None, name: str = "", *, retain_graph: bool = False) -> bool:
        """Backward and step, for the optimizer of this name or for all. Returns whether there was a step.

        With no loss, it steps on the gradients from `backward`. In validation it only records the loss.
        """
        return self.stepper.update(loss, name, retain_graph)

    def backward(self, loss: Tensor, name: str | None = None, *, retain_graph: bool = False) -> bool:
        """Add the loss's true gradients, by way of the loss scale. In validation it returns False instead."""
        return self.stepper.backward(loss, name, retain_graph)

    def log(self, values: Mapping[str, Tensor | float] | None = None, /, **named: Tensor | float) -> None:
        """Give each value's mean a column in the table of epochs: `name` in training, `valid_name` in validation."""
        for name, value in {**(values or {}), **named}.items():
            if name in _OWN_COLUMNS:
                raise ValueError(f"The table of epochs has its own {name!r}. Log this value under another name.")
            if not isinstance(value, Real) and math.prod(getattr(value, "shape", (0,))) != 1:
                raise TypeError(f"run.log takes one number for each name, such as a mean, but {name} is {value!r}.")
            self.logged.append((name, value.detach().reshape(()) if isinstance(value, Tensor) else float(value)))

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
        if self.n_steps is not None:
            return min(self.step / max(self.n_steps, 1), 1.0)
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
    predictable: ClassVar[bool] = False
    """Within a training batch it makes no tensor of its own require gradients, and it cancels, or sets `run.stop`, on
    all ranks or on none. That saves a search of the batch's graph, and a barrier."""
    training_only: ClassVar[bool] = False
    """It changes no batch and no prediction outside training, so an export does not lack it."""
    in_run_signature: bool = False
    """If it acts on batches or steps, a checkpoint resumes only with it, and with the same options."""
    weighs_batches: ClassVar[bool] = False
    """It gives each batch its share of the step through `run.loss_weight`, across ranks too."""
    needs_whole_model: bool = False
    """It reads all of the weights in one process, so it is refused for a sharded model."""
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
        """Forward and backward, but no step. Entered again on a retry, and after each update of a custom step."""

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

    def batches_per_step(self, bs: int) -> int:
        """How many batches of this size the callback makes one optimizer step of."""
        return 1

    def sample_schedules(self, run: Run) -> dict[str, list[Any]]:
        """For a callback that is `in_run_signature`: the values that it will set, at some points of the fit."""
        return {}

    def filter_scheduled_lr(self, lr: float) -> float:
        """The rate to use where a schedule asks for `lr`."""
        return lr

    def fit_skipped(self, run: Run) -> None:
        """In place of a fit's events, if a checkpoint has it as finished. The callback has its state from the end."""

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
            cls.predictable = vars(cls).get("predictable", False)
            cls.training_only = vars(cls).get("training_only", False)


_METHODS = tuple(name for name, member in vars(Callback).items() if inspect.isfunction(member))
EVENTS = _METHODS[: _METHODS.index("after_fit") + 1]
IN_A_BATCH = frozenset(EVENTS[EVENTS.index("before_batch") : EVENTS.index("batch_done") + 1])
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
    """`hook_table(cbs)[event]`."""
    unset = vars(Callback)[event]
    return [(cb, hook) for cb in cbs if getattr(hook := getattr(cb, event), "__func__", None) is not unset]


def unpredictable_events(table: dict[str, list[Hook]]) -> set[str]:
    """The events of a batch at which a callback acts that is not `predictable`."""
    return {event for event in IN_A_BATCH for cb, _ in table[event] if not cb.predictable or event in vars(cb)}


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
    meant = re.sub(r"^on_(\w+)_end$", r"after_\1", name)
    meant = re.sub(r"^on_(\w+)_(begin|start)$|^begin_(\w+)$", r"before_\1\3", meant)
    near = get_close_matches(meant, EVENTS, n=1, cutoff=0 if _LIKE_AN_EVENT.match(meant) else 0.85)
    if near and name[0] != "_":
        raise TypeError(
            f"{owner}.{name} is not an event, so it would never be called. Did you mean {near[0]}? "
            "If it is a helper, start its name with an underscore."
        )


# An event of another library, or a guess at one of ours. `after_warmup` is neither.
_LIKE_AN_EVENT = re.compile(
    r"(before|after|around|on)_"
    r"(fit|epoch|train|valid|test|eval|batch|forward|pred|loss|backward|step|opt|cancel|create)"
)

"""Save and load the state of training: weights, pins, the optimizer and callbacks."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.notices import say
from learnkit._utils.storable import storable
from learnkit._utils.torch_private import plain_name
from learnkit.checkpoint import file_format, frozen, missing_weights, sharded
from learnkit.checkpoint.file_format import SUFFIXES, CheckpointError, State
from learnkit.checkpoint.optimizer_state import kind_of, load_optimizer_state, optimizer_state
from learnkit.checkpoint.schema import conflicts, data_schema, normalization_for
from learnkit.checkpoint.state_dicts import MismatchError, load_constants, load_weights, some, weights_of
from learnkit.data import DataLoaders, Normalize
from learnkit.data.normalize import same_statistics
from learnkit.engine.events import Callback
from learnkit.engine.world import World
from learnkit.precision import pins_of, precision_of, set_pins
from learnkit.precision.record import INPUT, LAYOUT, lock_of
from learnkit.state.snapshot import Snapshot

Name = str | os.PathLike[str]


def save_state(
    path: Name,
    model: nn.Module,
    opt: Optimizer | None = None,
    cbs: Iterable[Callback] = (),
    *,
    dls: DataLoaders | None = None,
    writer: str | None = None,
    with_frozen: bool | None = None,
    state: State | None = None,
) -> Path:
    """Write the exact weights and the rest to `path`, atomically. A file of another kind there gets a number.

    writer: the id of a fit, which replaces only the files that have its id.
    state: what `state_of` gave, for a sharded model, whose state all processes must gather together.
    """
    path = Path(path)
    if path.suffix == ".safetensors":
        raise ValueError(f"{path} would not be a safetensors file. Use learn.export, or a name that ends in .pth.")

    def replaces(file: Path) -> bool:
        old = file_format.peek(file)
        return bool(old) and "token" not in old and writer in (None, old.get("writer"))

    with lock_of(model).reading():
        about = {"meaning": {} if dls is None else data_schema(dls), "writer": writer}
        file_format.write(path, (state or state_of(model, opt, cbs, with_frozen)) | about, replaces)
    return path


def load_state(
    path: Name,
    model: nn.Module,
    opt: Optimizer | None = None,
    cbs: Iterable[Callback] = (),
    *,
    strict: bool = True,
    dls: DataLoaders | None = None,
    read: Callable[[Path], State] = file_format.read,
) -> None:
    """Load a file from `save_state`, or a plain `state_dict`, in the model's precision. An error changes nothing."""
    state, cbs = read(Path(path)), list(cbs)
    notes = []
    with naming_file(path), restored_on_error(model, [opt, *cbs]):
        state = sharded.resolved(state, model)
        saved, schema = state.get("optimizer"), state.get("meaning", {})
        if opt is not None and saved is not None and saved.get("kind") != kind_of(opt):
            notes.append(f"its optimizer is {saved.get('kind')}, so this {type(opt).__name__} starts afresh")
            state["optimizer"] = None
        faults = [] if dls is None else conflicts(schema, data_schema(dls))
        # A table's other columns also change the model's shapes, and are the cause to name.
        notes += apply_state(state, model, opt, strict=strict and not (faults and "encoding" in schema))
        load_callback_states(state.get("callbacks", {}), cbs)
        take_normalization = None
        if dls is not None and schema.keys() & {"normalize", "rounded_statistics"}:
            try:
                take_normalization = partial(_take_normalization, dls, normalization_for(schema, dls), path)
            except CheckpointError as error:
                faults.append(str(error))
        if faults and strict:
            raise CheckpointError(f"{faults[0]}. To take the weights all the same, pass strict=False")
        if notes or faults:
            warnings.warn(f"Loaded {path}, but {'; '.join(notes + faults)}.", stacklevel=3)
        _mention_unused_average(path, state, cbs)
        if take_normalization:
            take_normalization()


def _take_normalization(dls: DataLoaders, normalize: Normalize | None, path: Name) -> None:
    if not same_statistics(normalize, dls.normalize):
        taken = "no normalization" if normalize is None else "another normalization"
        say(f"{path} was trained with {taken}, so this learner now does the same. It is in learn.dls.normalize.")
    dls.bind_normalization(normalize)


def _mention_unused_average(path: Name, state: State, cbs: list[Callback]) -> None:
    weights, taken = state["model"], by_name(cbs)
    for name, saved in state.get("callbacks", {}).items():
        average = saved.get("average") if name not in taken and isinstance(saved, dict) else None
        pairs = [(t, weights.get(plain_name(str(key)))) for key, t in average.items()] if type(average) is dict else []
        if any(isinstance(a, Tensor) and isinstance(b, Tensor) and not a.equal(b) for a, b in pairs):
            say(
                f"{path} predicted with the average of its {name}, but this learner has none, and takes the trained "
                f"weights. For the same predictions, call learn.add_cb({name}()) before load."
            )


def state_of(
    model: nn.Module, opt: Optimizer | None, cbs: Iterable[Callback], with_frozen: bool | None = None
) -> State:
    """The tensors are not copied."""
    left_out = frozen.left_out(model, with_frozen)
    return {
        "model": weights_of(model, left_out),
        **({"left_out": left_out} if left_out else {}),
        "precision": precision_of(model),
        "pins": {plain_name(name): reason for name, reason in pins_of(model).items()},
        "optimizer": None if opt is None else optimizer_state(opt, model),
        "callbacks": callback_states(cbs),
    }


def apply_state(
    state: State, model: nn.Module, opt: Optimizer | None, *, strict: bool = True, exactly: bool = False
) -> list[str]:
    """Returns what did not match. Without `exactly`, the model keeps its own pins and hyperparameters."""
    left_out = state.get("left_out", {})
    if strict:
        frozen.check_same(model, left_out)
    try:
        differences = load_weights(model, state["model"], strict, left_out)
    except MismatchError as error:
        hint = ". To load only the weights that match, pass strict=False" if error.some_fit else ""
        raise CheckpointError(f"it is from another model: {error}{hint}") from None
    load_constants(model, state.get("constants", {}))
    if opt is not None:
        load_optimizer_state(opt, model, state.get("optimizer"), hypers=exactly)
    names = {plain_name(name): name for name in (INPUT, LAYOUT, *dict(model.named_modules()))}
    pins = {names[name]: reason for name, reason in state.get("pins", {}).items() if name in names}
    set_pins(model, pins if exactly else pins_of(model) | pins)
    return differences


def by_name(cbs: Iterable[Callback]) -> dict[str, Callback]:
    """Each callback under its class's name; a second one of a class is "Name 2"."""
    counts: Counter[str] = Counter()
    named = {}
    for cb in cbs:
        counts[name := type(cb).__name__] += 1
        named[name if counts[name] == 1 else f"{name} {counts[name]}"] = cb
    return named


def callback_states(cbs: Iterable[Callback]) -> dict[str, State]:
    return {name: storable(cb.state_dict(), f"{name}.state_dict()") for name, cb in by_name(cbs).items()}


def load_callback_states(states: dict[str, State], cbs: Iterable[Callback]) -> None:
    for name, cb in by_name(cbs).items():
        if name in states:
            cb.load_state_dict(states[name])


@contextmanager
def restored_on_error(model: nn.Module, others: list[Any]) -> Iterator[None]:
    """The scope of a load. It replaces the tensors of optimizers and callbacks, so only the model's need a copy."""
    with lock_of(model).writing(), missing_weights.being_loaded(model):
        before = Snapshot(on_host=True).add_model(model).add_object(others, values=False)
        with before.restored_on_error():
            yield


@contextmanager
def naming_file(path: Name) -> Iterator[None]:
    """Turn any error into a `CheckpointError` that names the file."""
    try:
        yield
    except Exception as error:
        reason = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        cause = None if isinstance(error, CheckpointError) else error
        raise CheckpointError(f"Cannot load {path}: {reason.rstrip('.')}. The learner is unchanged.") from cause


def file_for(name: Name, folder: Path) -> Path:
    """A name means `folder/models/name.pth`. One with a suffix such as .pth or .pt is a path from `folder`."""
    path = Path(name).expanduser()
    if not path.name:
        raise ValueError(f"{name!r} is not a name for a file. Try learn.save('stage-1').")
    return folder / path if path.suffix in SUFFIXES else folder / "models" / f"{path}.pth"


def find(name: Name, folder: Path) -> Path:
    path, models = file_for(name, folder), folder / "models"
    places = [path, models / name, folder / Path(name).expanduser()]
    if folder != Path() and Path(name).is_relative_to(folder):  # As `save` returns it, with `folder` in front.
        places.insert(0, Path(name))
    for place in places:
        if place.is_file():
            return place
    saved = sorted(file.stem for file in models.glob("*.pth"))
    hint = f"{models} has {some(saved)}." if saved else "Save one with learn.save(name), or check learn.path."
    if Path(name).is_file():
        hint = f"Relative paths start at learn.path. For the file in the working folder, pass {Path(name).absolute()}."
    raise FileNotFoundError(f"There is no checkpoint {path}. {hint}")


@contextmanager
def on_all_ranks(world: World) -> Iterator[None]:
    """All ranks leave the block together, and an error on one is raised on all."""
    try:
        yield
    except Exception as error:
        world.gather(str(error))
        raise
    for rank, failure in enumerate(world.gather(None)):
        if failure is not None:
            raise CheckpointError(f"In process {rank}: {failure}")

"""The whole state of a fit between two batches, as a checkpoint holds it.

The file format fixes the keys: "moment" is that state, "chance" an RNG state, and "opening" the start of the epoch.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from learnkit._utils.shards import is_shard, is_sharded
from learnkit._utils.storable import storable
from learnkit._utils.torch_private import plain_name
from learnkit._utils.tree import map_tensors, tensors
from learnkit.checkpoint import sharded
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.resume.rng_state import forked, rng_state_of, set_rng_state
from learnkit.checkpoint.resume.signature import is_setting, modules_of
from learnkit.checkpoint.resume.variables import ChangedVariables
from learnkit.checkpoint.save_load import (
    apply_state,
    by_name,
    callback_states,
    load_callback_states,
    restored_on_error,
    state_of,
)
from learnkit.checkpoint.schema import data_schema
from learnkit.engine.events import Callback, Run, hooks
from learnkit.precision.record import record
from learnkit.state.modules import has_state_dict, is_stock, own_attributes
from learnkit.state.walk import SCALARS

# State with more elements than this, such as averaged weights, is assumed to be the same on every rank.
SMALL_STATE = 2**18

_EPOCH_START_EVENTS = ("before_epoch", "around_phase", "before_train")


class FitState:
    """Collects and restores the state of one fit."""

    def __init__(self, run: Run) -> None:
        self.run, self.variables = run, ChangedVariables(run)
        self.edits: dict[str, State] = {}  # Settings that the user has edited, which a restore must not overwrite.

    def collect(self, epoch: int, start_of_epoch: State | None, with_frozen: bool | None, path: Path) -> State | None:
        """Every rank calls this, and rank 0 gets the state. `start_of_epoch` is given in the middle of one."""
        run, model, first = self.run, self.run.model, self.run.world.rank == 0
        state = state_of(model, run.opt, (), with_frozen) if first or is_sharded(model) else {"model": {}}
        parts = callback_states(run.cbs) | _state_outside_state_dict(run, state["model"])
        if is_sharded(model):
            both, folder = sharded.written({"state": state, "parts": parts}, path, run.world)
            state, parts = both["state"] | {"shards": folder}, both["parts"]
        loader = run.train_dl.source.resumable
        own = {
            "parts": _with_devices(({} if first else _small(parts)) | {"variables": self.variables.state_dict()}),
            "chance": rng_state_of(run),
            "opening": start_of_epoch,
            "loader": None if loader is None else storable(loader.state_dict(), "The training loader's state_dict()"),
        }
        processes = run.world.gather(map_tensors(Tensor.cpu, own))
        if not first:
            return None
        state["callbacks"] = {name: parts.pop(name) for name in by_name(run.cbs)}
        state["meaning"] = data_schema(run.dls)
        state["moment"] = {
            "position": {"epoch": epoch, "iter": run.iter, "seen": run.seen, "step": run.step, "stop": bool(run.stop)},
            "n_train": run.n_train,
            "record": storable(run.record, "The epoch's record"),
            "inferred": record(model).inference_batches,
            "frozen": [plain_name(name) for name, p in model.named_parameters() if not p.requires_grad],
            "evaluating": [plain_name(name) for name, module in model.named_modules() if not module.training],
            "parts": parts,
            "on_device": _with_devices(state["callbacks"] | parts)["on_device"],
            "processes": processes,
        }
        return state

    def load(self, state: State) -> None:
        run, model, fit = self.run, self.run.model, state["moment"]
        own, frozen, evaluating = fit["processes"][run.world.rank], set(fit["frozen"]), set(fit["evaluating"])
        for name, p in model.named_parameters():
            p.requires_grad_(plain_name(name) not in frozen)
        apply_state(state, model, run.opt, exactly=True)
        shared = {"state": state["callbacks"] | fit["parts"], "on_device": fit["on_device"]}
        parts = _edited(_on_devices(shared, run) | _on_devices(own["parts"], run), self.edits)
        for name, module in model.named_modules():
            module.training = plain_name(name) not in evaluating
        for name, module in modules_of(run).items():
            _set_attributes(module, parts.get(name, {}))
        for name, held in (_stateful_attributes(run) | {"variables": self.variables}).items():
            if name in parts:
                held.load_state_dict(parts[name])
        load_callback_states(parts, run.cbs)
        vars(run).update(fit["position"], n_train=fit["n_train"], record=dict(fit["record"]))
        record(model).inference_batches = fit["inferred"]
        set_rng_state(run, own["chance"])

    @contextmanager
    def restored_on_error(self, state: State) -> Iterator[None]:
        """If the block raises, undo whatever loading `state` has changed."""
        run, fit = self.run, state["moment"]
        paths = (fit["parts"] | fit["processes"][run.world.rank]["parts"]["state"]).get("variables", ())
        variables, rng_state = self.variables.copy_of(paths), rng_state_of(run)
        trained = {p: p.requires_grad for p in run.model.parameters()}
        try:
            with restored_on_error(run.model, [run.opt, *run.cbs, *_stateful_attributes(run).values()]):
                yield
        except BaseException:
            for p, flag in trained.items():
                p.requires_grad_(flag)
            self.variables.load_state_dict(variables)
            set_rng_state(run, rng_state)
            raise

    def epoch_start(self) -> State:
        """What the first events of an epoch depend on, so that a resume can repeat them exactly."""
        run, states = self.run, {}
        acting = {id(cb) for event in _EPOCH_START_EVENTS for cb, _ in hooks(run.cbs, event)}
        for name, cb in by_name(run.cbs).items():
            with suppress(AttributeError):  # Its state may first be made in this epoch.
                state = storable(cb.state_dict(), f"{name}.state_dict()")  # For all, so that a mistake shows at once.
                if id(cb) in acting and not any(map(is_shard, tensors(state))):
                    states[name] = state
        callbacks = _with_devices(map_tensors(torch.clone, _small(states)))
        return {"seen": run.seen, "step": run.step, "callbacks": callbacks, "chance": rng_state_of(run)}

    def load_epoch_start(self, start: State) -> None:
        run = self.run
        run.seen, run.step, run.iter, run.stop = start["seen"], start["step"], 0, False
        load_callback_states(_edited(_on_devices(start["callbacks"], run), self.edits), run.cbs)
        set_rng_state(run, start["chance"])

    def load_loader_state(self, state: State, between_passes: bool = False) -> bool:
        """Returns whether the training loader has a `load_state_dict`, with which it has restored its position."""
        run = self.run
        loader, saved = run.train_dl.source.resumable, state["moment"]["processes"][run.world.rank].get("loader")
        if loader is None or saved is None:
            return False
        loader.load_state_dict(copy.deepcopy(saved))
        if between_passes and isinstance(loader, DataLoader):  # torchdata's would otherwise continue the last pass.
            with forked(run):
                iter(loader)
        return True


def edits_since(state: State, signature: State) -> dict[str, State]:
    """The settings that differ from those that the saved fit began with, and that the fit itself did not change."""
    saved, now = state["callbacks"] | state["moment"]["parts"], signature["settings"]
    return {
        owner: {
            key: value
            for key, value in now[owner].items()
            if key in old and is_setting(saved[owner].get(key, ...)) and saved[owner][key] == old[key] != value
        }
        for owner, old in state["fits"][-1]["settings"].items()
        if owner in now and isinstance(saved.get(owner), dict)
    }


def _edited(parts: State, edits: dict[str, State]) -> State:
    return {owner: state | edits[owner] if edits.get(owner) else state for owner, state in parts.items()}


def _state_outside_state_dict(run: Run, weights: State) -> State:
    """What a `state_dict` leaves out: a recurrent layer's carry, a counter, a buffer that is not persistent."""
    loose = {}
    for name, module in modules_of(run).items():
        stock, path = is_stock(module), name.removeprefix("model.")
        found = {k: v for k, v in own_attributes(module).items() if type(v) in SCALARS or (not stock and _is_carry(v))}
        found |= {k: t for k, t in module.named_buffers(recurse=False) if f"{path}.{k}".lstrip(".") not in weights}
        loose[name] = storable(found, f"The module {name}")
    return loose | {name: storable(held.state_dict(), name) for name, held in _stateful_attributes(run).items()}


def _stateful_attributes(run: Run) -> dict[str, Any]:
    """The loss, the step, and the schedulers and other models of callbacks that define no `state_dict` themselves."""
    found: dict[str, Any] = {"the loss function": run.loss_func, "the step": run.custom_step}
    for name, cb in by_name(run.cbs).items():
        if type(cb).state_dict is Callback.state_dict:
            found |= {f"{name}.{key}": value for key, value in vars(cb).items() if key[0] != "_"}
    saved = {id(part) for part in (run.opt, *run.cbs, *run.model.modules())}
    return {
        name: part
        for name, part in found.items()
        if has_state_dict(part)
        and not isinstance(part, type)
        and saved.isdisjoint(map(id, part.modules() if isinstance(part, nn.Module) else [part]))
    }


def _is_carry(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) in SCALARS for key in value) and _is_carry(list(value.values()))
    if type(value) in (list, tuple):
        return bool(tensors(value)) and all(item is None or _is_carry(item) for item in value)
    return type(value) is Tensor


def _set_attributes(module: nn.Module, attributes: State) -> None:
    for key, value in attributes.items():
        present = getattr(module, key, ())
        if isinstance(value, Tensor) and isinstance(present, Tensor):
            alike = (value.dtype, value.device, value.layout) == (present.dtype, present.device, torch.strided)
            if not (alike and value.equal(present)):  # An equal one stays, since it may be a view of a weight.
                setattr(module, key, value)
        elif type(value) not in SCALARS or type(present) is not type(value) or present != value:
            setattr(module, key, value)


def _small(states: State) -> State:
    return {name: state for name, state in states.items() if sum(t.numel() for t in tensors(state)) <= SMALL_STATE}


def _with_devices(state: State) -> State:
    """Files are read onto the CPU, so note which tensors were not there."""
    return {"state": state, "on_device": [not t.is_cpu for t in tensors(state) if not is_shard(t)]}


def _on_devices(placed: State, run: Run) -> State:
    """A copy, since the state may be loaded twice, and its owner may edit it in place."""
    on_device = iter(placed["on_device"])
    state = map_tensors(lambda t: t.to(run.device) if not is_shard(t) and next(on_device) else t, placed["state"])
    return copy.deepcopy(state)  # type: ignore[no-any-return]

"""What a Learner is made of, and how its parts are kept in step. `learner.py` has the verbs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from learnkit._utils.collectives import own_device
from learnkit._utils.notices import say
from learnkit._utils.torch_private import all_modules, uncompiled
from learnkit._utils.tree import cast_floats
from learnkit.callbacks import MixedPrecision, ProgressCallback, Recorder
from learnkit.data import DataLoaders, Target
from learnkit.data.batches import inputs_and_targets
from learnkit.data.targets import other_numbers
from learnkit.distributed.batchnorm import synchronize
from learnkit.distributed.processes import current_world
from learnkit.engine import optim
from learnkit.engine.events import Callback, Callbacks, Run, as_callbacks
from learnkit.engine.loss_call import ignoring, own_loss
from learnkit.engine.model_call import ModelCall
from learnkit.engine.world import World
from learnkit.precision.convert import (
    DTYPES,
    Precision,
    device_of,
    exact_dtype,
    exact_weights,
    masters,
    params_of,
    precision_of,
    sync,
    sync_if_mixed,
)
from learnkit.precision.link import link
from learnkit.state.snapshot import in_mode

Self = TypeVar("Self", bound="Parts")


class Parts:
    def __init__(
        self,
        dls: DataLoaders,
        model: nn.Module,
        loss_func: Callable[..., Tensor] | None = None,
        opt_func: optim.OptFunc = optim.default_optimizer,
        lr: optim.PerGroup | None = None,
        wd: optim.PerGroup | None = None,
        metrics: Any = (),
        cbs: Callbacks = (),
        splitter: optim.Splitter | None = None,
        path: str | Path = ".",
        *,
        device: torch.device | str | None = None,
        train_bn: bool = True,
    ) -> None:
        self.opt_func, self.wd, self.splitter, self.path, self.train_bn = opt_func, wd, splitter, Path(path), train_bn
        self.lr = (opt_func.keywords if isinstance(opt_func, partial) else {}).get("lr", 1e-3) if lr is None else lr
        self.world = current_world()
        self.recorder = Recorder(metrics)
        self._cbs: list[Callback] = [self.recorder, ProgressCallback(self._losses)]
        self._opt: Optimizer | None = None
        self._built_with: object = None  # None for an optimizer that the user made.
        self._loss_func, self._known = loss_func, dict[str, Any]()
        _check_types(dls, model)
        self._model = uncompiled(model).to(device or _default_device(model, dls, self.world))
        self._dls = dls.view(self)
        self.model = model
        self.add_cbs(cbs)
        self._materialize()

    def _losses(self) -> list[float]:
        return self.recorder.losses

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        _check_types(self._dls, model)
        plain = uncompiled(model).to(self.device)
        sync(plain)
        self._model, self._known = plain, {}
        self._compiled: Callable[..., Any] | None = None if plain is model else model

    @property
    def dls(self) -> DataLoaders:
        """A view of the loaders that follows the model's device and precision."""
        return self._dls

    @dls.setter
    def dls(self, dls: DataLoaders) -> None:
        _check_types(dls, self._model)
        known = {name: i for i, name in enumerate(self._dls.vocab or ())}
        if any(known.get(name, i) != i for i, name in enumerate(dls.vocab or ())):
            raise ValueError(f"{other_numbers(self._dls.vocab, dls.vocab)} For a new task, make a new Learner.")
        self._dls, self._known = dls.view(self, normalize=self._dls.normalize), {}

    @property
    def precision(self) -> Precision:
        return precision_of(self._model)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def device(self) -> torch.device:
        return device_of(self._model)

    @property
    def metrics(self) -> Any:
        return self.recorder.metrics

    @metrics.setter
    def metrics(self, metrics: Any) -> None:
        self.recorder.metrics = Recorder(metrics).metrics

    @property
    def loss_func(self) -> Callable[..., Tensor]:
        """The one that was given; or else the model's own, or the usual one for the data's kind of target."""
        if self._loss_func is not None:
            return self._loss_func
        if "loss" not in self._known:
            self._known["loss"] = own_loss if self._has_own_loss() else self.target.loss()
        return self._known["loss"]  # type: ignore[no-any-return]

    @loss_func.setter
    def loss_func(self, loss_func: Callable[..., Tensor] | None) -> None:
        self._loss_func, self._known = loss_func, {}

    @property
    def target(self) -> Target:
        """The kind of target. Raises, and says what to pass, if neither the data nor the loss tells."""
        if self._dls.target is not None:
            return self._dls.target  # type: ignore[no-any-return]
        if "target" not in self._known:
            loss_func = own_loss if self._loss_func is None and self._has_own_loss() else self._loss_func
            self._known["target"] = self._dls.target_for(loss_func)
        return self._known["target"]  # type: ignore[no-any-return]

    def known_target(self) -> Target:
        """`target`, or one that leaves predictions as they are."""
        if "known" not in self._known:
            self._known["known"] = Target()
            with suppress(ValueError):
                self._known["known"] = self.target
        return self._dls.target or self._known["known"]  # type: ignore[no-any-return]

    def known_loss(self) -> Callable[..., Tensor] | None:
        """`loss_func`, or None if it cannot be told. Predicting needs it only for its activation."""
        with suppress(ValueError):
            return self.loss_func
        return None

    def _has_own_loss(self) -> bool:
        if not self._dls.has_data:
            return False
        if "own" not in self._known:
            xb, yb = self._sample(1)
            by_name = len(xb) == 1 and isinstance(xb[0], Mapping)
            self._known["own"] = by_name and (not yb or ModelCall(self._model).target_argument is not None)
        return bool(self._known["own"])

    def _sample(self, rows: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        train = self._dls.train
        return inputs_and_targets(cast_floats(train.first(rows), exact_dtype(self._model)), train.labelled)

    def _materialize(self) -> None:
        """Lazy modules have no weights to convert or to train until they have seen a batch."""
        model = self._model
        if self._dls.has_data and any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with exact_weights(model), in_mode(model, training=False), torch.no_grad():
                ModelCall(model)(model, *self._sample(2))

    @property
    def opt(self) -> Optimizer:
        """It always holds the fp32 masters. Made on first use, and made anew, with its state, for a new layer."""
        self._materialize()
        opt, recipe = self._opt, (self.opt_func, self.splitter)
        if opt is None or (self._built_with and (self._built_with != recipe or not _holds_all(opt, self._model))):
            old = opt if isinstance(self._built_with, tuple) and self._built_with[0] is self.opt_func else None
            opt = optim.build(self._model, self.splitter, self.opt_func, 1e-3, old)
            optim.set_hypers(opt, self.lr, self.wd)
            self._opt, self._built_with = opt, recipe
        link(opt, self._model)
        return opt

    @opt.setter
    def opt(self, opt: Optimizer | None) -> None:
        self._opt, self._built_with = opt, None
        if opt is not None:
            link(opt, self._model)
            self.lr = [group["lr"] for group in opt.param_groups] if "group" not in opt.param_groups[0] else self.lr

    @property
    def cbs(self) -> list[Callback]:
        """The callbacks of every call. There is one `MixedPrecision` among them exactly when the model is half."""
        precision = self.precision
        own = [cb for cb in self._cbs if isinstance(cb, MixedPrecision) and cb.precision == precision][-1:]
        self._cbs[:] = [cb for cb in self._cbs if not isinstance(cb, MixedPrecision) or cb in own]
        if precision != "fp32" and not own:
            self._cbs.append(MixedPrecision(precision))
        return self._cbs

    def add_cbs(self, cbs: Callbacks) -> None:
        for cb in as_callbacks(cbs):
            if isinstance(cb, MixedPrecision):
                cb.switch(self._model)
            self._cbs.append(cb)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Under torchrun: in this block the learner works as if this were the only process, and waits for no other."""
        world, self.world = self.world, World()
        try:
            yield
        finally:
            self.world = world

    def sync_batchnorm(self: Self) -> Self:
        """Have BatchNorm take its statistics from the rows of all processes. With one process, nothing changes."""
        if self.world.size > 1 and self.device.type != "cuda":
            say("sync_batchnorm needs GPUs, so each process goes on normalizing by its own rows.")
        elif self.world.size > 1:
            with exact_weights(self._model):
                synchronize(self._model)
        return self

    def new_run(self, cbs: Callbacks = (), *, loss: bool = True, fitting: bool = False, eager: bool = False) -> Run:
        """The state for one call, with `cbs` beside the learner's own callbacks."""
        model, extra = self._model, as_callbacks(cbs)
        modules = all_modules(model)
        sync_if_mixed(model, modules)
        if fitting:
            sync(model)
        replaced = MixedPrecision if any(isinstance(cb, MixedPrecision) for cb in extra) else ()
        own = [cb for cb in self.cbs if not isinstance(cb, replaced) and (fitting or cb is not self.recorder)]
        loss_func, device = self.loss_func if loss else None, self.device
        if isinstance(loss_func, nn.Module):
            loss_func.to(device)
        if loss_func is not None and self._dls.target is not None:
            loss_func = ignoring(loss_func, self._dls.target.ignore_index)
        opt = self.opt if fitting else None
        if opt is not None:
            optim.align_state(opt, device)
            self._mention_untrained(loss_func, opt)
        net = model if eager or self._compiled is None else self._compiled
        call = self._known.get("call") or self._known.setdefault(
            "call", ModelCall(model, self.known_loss() is own_loss)
        )
        guests = [cb for cb in extra if not any(cb is other for other in own)]
        ignored = self.known_target().ignore_index if loss else None
        ignored = getattr(loss_func, "ignore_index", None) if ignored == -100 else ignored
        run = Run(model, net, call, self._dls, own + guests, device, loss_func, opt, self.path, self.world, ignored)
        run.fitting, run.guests, run.modules = fitting, guests, modules
        return run

    def _mention_untrained(self, loss_func: Any, opt: Optimizer) -> None:
        """A loss's parameters may be meant to train, as in ArcFace, or not, as in a perceptual loss."""
        if isinstance(loss_func, nn.Module) and not self._known.get("mentioned"):
            held = {*params_of(opt), *self._model.parameters()}
            if any(p.requires_grad and p not in held for p in loss_func.parameters()):
                self._known["mentioned"] = True
                say(
                    f"{type(loss_func).__name__} has parameters of its own, which are not being trained. To train "
                    "them, set learn.opt to an optimizer that holds them too; else call requires_grad_(False) on it."
                )


def _check_types(dls: Any, model: Any) -> None:
    if not isinstance(dls, DataLoaders):
        raise TypeError(f"The data must be DataLoaders(train, valid), not a {type(dls).__name__}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an instance of torch.nn.Module, not {model!r}.")


def _holds_all(opt: Optimizer, model: nn.Module) -> bool:
    return set(masters(model)) <= set(params_of(opt))


def _default_device(model: nn.Module, dls: DataLoaders, world: World) -> torch.device:
    """Where the user put the data or the model, or else the best there is."""
    if world.size > 1 and dls.device != torch.device("cpu"):  # A script's `.cuda()` would put all on one GPU.
        return own_device()
    if dls.device is not None or device_of(model).type != "cpu":
        return dls.device or device_of(model)
    return torch.device("cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu")

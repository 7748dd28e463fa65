"""The Learner: its parts, kept in step, and its verbs, each a few lines that delegate."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer

from learnkit._utils import shards
from learnkit._utils.asserts import AssertGuard
from learnkit._utils.collectives import own_device
from learnkit._utils.notices import say
from learnkit._utils.params import params_of
from learnkit._utils.shards import is_sharded, refuse_if_sharded
from learnkit._utils.torch_private import all_modules, uncompiled
from learnkit.analysis.benchmark import Benchmark, benchmark
from learnkit.analysis.overview import overview
from learnkit.analysis.predictions import check_tabular, predictions_frame
from learnkit.analysis.summary import Summary, summarize
from learnkit.analysis.tta import tta
from learnkit.callbacks import MixedPrecision, ProgressCallback, Recorder
from learnkit.callbacks.schedule import flat_cos, one_cycle
from learnkit.callbacks.scores import Scores
from learnkit.callbacks.torch_schedulers import Scheduler, add_schedulers
from learnkit.checkpoint import file_format, save_load
from learnkit.checkpoint.loss_weights import loss_weights
from learnkit.checkpoint.optimizer_state import load_optimizer_state, optimizer_state
from learnkit.checkpoint.schema import conflicts, data_schema
from learnkit.checkpoint.state_dicts import some
from learnkit.data import DataLoaders, Loader, Target
from learnkit.data.normalize import same_statistics
from learnkit.data.targets.kinds import other_numbers
from learnkit.display.text import listing
from learnkit.distributed import replicas, sharding
from learnkit.distributed.batchnorm import synchronize
from learnkit.distributed.fully_sharded import strategy_for
from learnkit.distributed.processes import current_world
from learnkit.engine import inference
from learnkit.engine.calls.loss_call import takes_scores
from learnkit.engine.calls.model_call import ModelCall
from learnkit.engine.calls.objective import LossFunc, Objective
from learnkit.engine.compiling import CompiledBlocks, CompiledWithGraphs, uses_own_graphs
from learnkit.engine.dispatch import as_predicted
from learnkit.engine.events import Callback, Callbacks, Run, StepFunction, as_callbacks, half_settings, hooks
from learnkit.engine.feed import check_length
from learnkit.engine.graphs.scope import CudaGraphs, vouched_modules
from learnkit.engine.loop import Loop
from learnkit.engine.optim import groups as optim
from learnkit.engine.optim.groups import PerGroup
from learnkit.engine.optim.loss_parameters import loss_parameters
from learnkit.engine.optim.optimizers import Optimizers, as_optimizer, parts_of
from learnkit.engine.outline import outline
from learnkit.engine.placement import Placement, default_device, on_device
from learnkit.engine.step.mistakes import check_step
from learnkit.engine.world import World
from learnkit.export.container import is_export
from learnkit.export.load import export_as_state
from learnkit.export.onnx.writer import export_onnx
from learnkit.export.save import export
from learnkit.lr_find import Suggest, Sweep, lr_find, valley
from learnkit.precision import Precision, by_hand, exact_weights, pins_of, precision_of, set_precision
from learnkit.precision.pins import Selector, module_at, select
from learnkit.precision.record import lock_of
from learnkit.precision.switch import sync, sync_if_changed
from learnkit.state import rng
from learnkit.state.modules import in_mode

Self = TypeVar("Self", bound="Learner")


class Learner:
    """A model with its data, loss and optimizer.

        learn = Learner(dls, model, metrics=accuracy).to_fp16()
        learn.fit_one_cycle(3, 1e-3)
        learn.show_results()

    loss_func: None takes the model's own loss, or else the usual one for the data's kind of target.
    opt_func: any `torch.optim` class or partial. The default is fused AdamW with no decay on norms and biases.
        A dict of them gives each submodule that it names an optimizer of its own.
    lr, wd: None takes 1e-3 (or the partial's own rate) and the optimizer's own decay.
    splitter: from the model to a list of groups, each a module, or a list of modules or parameters.
    device: None takes CUDA, MPS or the CPU, whichever there is first.
    train_bn: norm layers go on training in frozen groups.
    step: a function of the `Run` that replaces the forward pass, the loss and the update. See `Run.update`.
    keep_eval: modules that stay in eval mode during training, by name, pattern or class.
    independent_rows: the model can run on any subset of a batch's rows, so the audit may take just a few.
    cuda_graphs: what a GPU replays as CUDA graphs. None is library code, True your own `forward` too, and False
        nothing. Names, patterns or classes add those modules of your own.
    """

    def __init__(
        self,
        dls: DataLoaders,
        model: nn.Module,
        loss_func: LossFunc | None = None,
        opt_func: optim.OptFuncs = optim.default_optimizer,
        lr: PerGroup | None = None,
        wd: PerGroup | None = None,
        metrics: Any = (),
        cbs: Callbacks = (),
        splitter: optim.Splitter | None = None,
        path: str | Path = ".",
        *,
        device: torch.device | str | None = None,
        train_bn: bool = True,
        step: StepFunction | None = None,
        keep_eval: Selector | Iterable[Selector] = (),
        independent_rows: bool = False,
        cuda_graphs: CudaGraphs = None,
    ) -> None:
        _check_types(dls, model)
        self.opt_func, self.wd, self.splitter, self.path, self.train_bn = opt_func, wd, splitter, Path(path), train_bn
        self.lr = optim.own_rate(opt_func) if lr is None else lr
        if step is not None:
            check_step(step)
        self.step, self.keep_eval, self.independent_rows = step, keep_eval, independent_rows
        select(model, keep_eval, "keep_eval")  # Refuses a wrong name now.
        self.cuda_graphs = cuda_graphs
        vouched_modules(model, cuda_graphs)  # Likewise.
        self.world = current_world()
        self.recorder = Recorder(metrics)
        self._cbs: list[Callback] = [self.recorder, ProgressCallback(partial(getattr, self.recorder, "losses"))]
        self._opt: Optimizer | None = None
        self._built_with: tuple[Any, Any] | None = None  # None for an optimizer that the user made.
        self._stage = 0  # Of `fine_tune`, while that runs.
        self._mentioned_loss: nn.Module | None = None
        plain = on_device(uncompiled(model), device or default_device(model, dls, self.world))
        self._placement = Placement(plain, loss_func)
        self._dls = dls.view(self._placement)
        self.model = model
        self.add_cbs(cbs)
        self._materialize()

    def __repr__(self) -> str:
        opt = self.opt_func if self._built_with or self._opt is None else self._opt
        title = f"{type(self).__name__} in {self.precision} on {self.device}"
        rows = overview(self.model, self._dls, self.step, self._objective.settled_loss, opt, self.metrics, self.cbs)
        return listing(title if self._compiled is None else f"{title}, compiled", rows)

    # The parts.

    @property
    def model(self) -> nn.Module:
        return self._placement.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        _check_types(self._dls, model)
        plain = on_device(uncompiled(model), self.device)
        sync(plain)
        self.independent_rows &= plain is self.model  # It was declared of the earlier model.
        self._placement.model = plain
        self._compiled: CompiledBlocks | Callable[..., Any] | None = None if plain is model else model
        self._reset_objective()

    @property
    def dls(self) -> DataLoaders:
        """A view of the loaders that follows the model's device and precision."""
        return self._dls

    @dls.setter
    def dls(self, dls: DataLoaders) -> None:
        _check_types(dls, self.model)
        dls = self._accept(dls)
        known = {name: i for i, name in enumerate(self._dls.vocab or ())}
        if any(known.get(name, i) != i for i, name in enumerate(dls.vocab or ())):
            raise ValueError(f"{other_numbers(self._dls.vocab, dls.vocab)} For a new task, make a new Learner.")
        if faults := conflicts(data_schema(self._dls) | {"vocab": None}, data_schema(dls)):
            raise ValueError(f"The model cannot take this data: {faults[0]}. For a new task, make a new Learner.")
        old, new = self._dls, dls.view(self._placement, normalize=self._dls.normalize)
        if old.normalization_is_bound or (old.normalize and self.recorder.losses):
            if not same_statistics(old.normalize, new.normalize):
                say("Keeping the normalization that the model was trained with. To change it, set learn.dls.normalize.")
            new.bind_normalization(old.normalize)
        self._dls = new
        self._reset_objective()

    def _accept(self, dls: DataLoaders) -> DataLoaders:
        """An application's learner encodes new data as its model needs it."""
        return dls

    @property
    def loss_func(self) -> LossFunc:
        """The one that was given; or else the model's own, or the usual one for the data's kind of target."""
        return self._objective.loss_func

    @loss_func.setter
    def loss_func(self, loss_func: LossFunc | None) -> None:
        self._placement.loss_func = loss_func
        self.independent_rows &= loss_func is None or takes_scores(loss_func)  # Another may compare the rows.
        self._reset_objective()

    @property
    def target(self) -> Target:
        """The kind of target. Raises, and says what to pass, if neither the data nor the loss tells."""
        return self._objective.target

    @property
    def precision(self) -> Precision:
        return precision_of(self.model)

    @property
    def dtype(self) -> torch.dtype:
        return self._placement.dtype

    @property
    def device(self) -> torch.device:
        return self._placement.device

    @property
    def metrics(self) -> Any:
        return self.recorder.metrics

    @metrics.setter
    def metrics(self, metrics: Any) -> None:
        self.recorder.metrics = Recorder(metrics).metrics

    @property
    def opt(self) -> Optimizer:
        """Made on first use, and made anew, with its state, for a new layer."""
        self._materialize()
        opt, recipe, before = self._opt, (self.opt_func, self.splitter), self._built_with
        model, of_loss = self.model, self._loss_parameters()
        if opt is None or (before and (before != recipe or optim.lacks_layers(opt, model, self.opt_func, of_loss))):
            old = opt if before and before[0] is self.opt_func else None
            opt = optim.build(model, self.splitter, self.opt_func, old, of_loss)
            optim.set_hypers(opt, self.lr, self.wd)
            self._opt, self._built_with = opt, recipe
        for part in parts_of(opt):
            by_hand.prepare(part)
        return opt

    @opt.setter
    def opt(self, given: Optimizer | Sequence[Optimizer] | Mapping[str, Any] | None) -> None:
        """A list is stepped as one optimizer. Those of a dict are for `run.update(loss, name)`."""
        opt = None if given is None else as_optimizer(given)
        self._opt, self._built_with = opt, None
        if opt is not None and not all("group" in group for group in opt.param_groups):
            self.lr = optim.rates_of(opt)

    @property
    def cbs(self) -> list[Callback]:
        """The callbacks of every call. One of them has `half_settings` exactly when the model is half."""
        precision = self.precision
        current = [cb for cb in self._cbs if cb.half_settings and cb.half_settings.precision == precision][-1:]
        missing = [MixedPrecision(precision)] if precision != "fp32" and not current else []
        # In one assignment, since other threads may be reading the list.
        self._cbs[:] = [cb for cb in self._cbs if cb.half_settings is None or cb in current] + missing
        return self._cbs

    def add_cbs(self, cbs: Callbacks) -> None:
        for cb in as_callbacks(cbs):
            if cb.half_settings is not None:
                cb.half_settings.switch(self.model)
            self._cbs.append(cb)

    def add_cb(self: Self, cb: Callback | type[Callback]) -> Self:
        self.add_cbs([cb])
        return self

    def remove_cb(self: Self, cb: Callback | type[Callback]) -> Self:
        """Remove a callback, or all of a class."""
        gone = [own for own in self.cbs if (isinstance(own, cb) if isinstance(cb, type) else own is cb)]
        self._cbs[:] = [own for own in self._cbs if not any(own is other for other in gone)]
        return self.to_fp32() if half_settings(gone) else self

    def new_loop(self, cbs: Callbacks = (), *, loss: bool = True, fitting: bool = False, single: bool = False) -> Loop:
        """The loop for one call, with `cbs` beside the learner's own callbacks.

        single: for one batch, which is not worth a progress bar, compiling for or sharing among ranks.
        """
        model, objective, device, given = self.model, self._objective, self.device, as_callbacks(cbs)
        with lock_of(model).reading():
            modules = all_modules(model)
            sync(model) if fitting else sync_if_changed(model, modules)
            own = [cb for cb in self.cbs if fitting or cb is not self.recorder]
        if single:
            own = [cb for cb in own if type(cb) is not ProgressCallback]
        if half_settings(given):
            own = [cb for cb in own if cb.half_settings is None]
        per_call_callbacks = [cb for cb in given if not any(cb is other for other in own)]
        run = Run(
            model,
            self._dls,
            own + per_call_callbacks,
            device,
            path=self.path,
            independent_rows=self.independent_rows,
            world=World() if single and not is_sharded(model) else self.world,
        )
        run.custom_step = self.step if loss else None
        self._placement.has_custom_step = objective.has_custom_step = self.step is not None
        if run.custom_step is not None and not objective.has_loss:
            objective = objective.for_predictions()
        elif loss:
            run.loss_func, run.ignore_index = objective.for_scoring(device)
        if fitting:
            run.fitting, run.optimizer = True, self.opt
            run.first_stage, run.second_stage = self._stage == 1, self._stage == 2
            run.keep_eval = [module_at(model, name) for name in select(model, self.keep_eval, "keep_eval")]
            self._check_all_are_trained(run.opt)
            self._mention_untrained(objective.known_loss, run.opt)
        loop = Loop(run, objective, modules, per_call_callbacks, strategy_for)
        if not single:
            loop.compiled, loop.cuda_graphs = self._compiled, self.cuda_graphs
        return loop

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        """`dl` as one of this learner's loaders, or the validation loader."""
        if dl is not None:
            return self.dls.adopt(dl)
        if self.dls.valid is None:
            raise ValueError("There is no validation data. Pass a loader: dl=learn.dls.test_dl(items), for instance.")
        return self.dls.valid

    def _reset_objective(self) -> None:
        self._objective = Objective(self.model, self._dls, self._placement.loss_func)

    def _materialize(self) -> None:
        """Lazy modules have no weights to convert or to train until they have seen a batch."""
        model = self.model
        if self._dls.has_data and any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            with exact_weights(model), in_mode(model, training=False), torch.no_grad(), AssertGuard(blocking=True):
                ModelCall(model)(model, *self._objective.sample())

    def _loss_parameters(self) -> list[nn.Parameter]:
        """None beside a sharded model, since FSDP2 averages only the gradients of the model."""
        loss_func = self._placement.loss_func
        if not (found := loss_parameters(loss_func, self.model)) or is_sharded(self.model):
            return []
        cast(nn.Module, loss_func).to(self.device)  # Some optimizers make their state at once.
        return list(found.values())

    def _check_all_are_trained(self, opt: Optimizer) -> None:
        """One optimizer of the user's own may be meant for a part of the model."""
        if names := optim.untrained(self.model, opt):
            text = f"No optimizer holds {some(names)}. To train a parameter, add it to one; else freeze it."
            if isinstance(opt, Optimizers) or self.step is not None:
                raise ValueError(f"{text[:-1]} with requires_grad_(False).")
            say(text)

    def _mention_untrained(self, loss_func: Any, opt: Optimizer) -> None:
        """A network in a loss may be meant to train, as a projection head is, or not, as in a perceptual loss."""
        if isinstance(loss_func, nn.Module) and loss_func is not self._mentioned_loss:
            held = {*params_of(opt), *self.model.parameters()}
            if any(p.requires_grad and p not in held for p in loss_func.parameters()):
                self._mentioned_loss = loss_func
                say(
                    f"{type(loss_func).__name__} has parameters which are not being trained. To train "
                    "them, set learn.opt to an optimizer that holds them too; else call requires_grad_(False) on it."
                )

    # Precision.

    def to_fp16(self: Self, **options: Any) -> Self:
        """Switch the model, the loaders and the statistics to fp16. The options are `MixedPrecision`'s."""
        return self._to_half("fp16", options)

    def to_bf16(self: Self, **options: Any) -> Self:
        return self._to_half("bf16", options)

    def to_fp32(self: Self) -> Self:
        """Switch back. The weights are the masters, to the last bit."""
        set_precision(self.model.float(), "fp32")
        self._cbs = self.cbs  # Without the `MixedPrecision`, so a later switch starts from the defaults.
        return self

    def _to_half(self: Self, precision: Precision, options: dict[str, Any]) -> Self:
        if options or self.precision != precision:
            return self.add_cb(MixedPrecision(precision, **options))
        set_precision(self.model, precision)
        return self

    @property
    def pins(self) -> dict[str, str]:
        """The modules that stay fp32 in half precision, each with the reason."""
        return pins_of(self.model)

    # Training.

    def fit(
        self,
        n_epoch: int | None = None,
        lr: PerGroup | None = None,
        wd: PerGroup | None = None,
        cbs: Callbacks = (),
        *,
        steps: int | None = None,
        valid_every: int | None = None,
        scheduler: Scheduler | Mapping[str, Scheduler] | None = None,
    ) -> None:
        """Train for `n_epoch` epochs or `steps` optimizer steps. `lr` may be `slice(lo, hi)` or a list, for the groups.

        valid_every: steps from one validation to the next. None is one pass over the data, or 1,000 for a stream.
        scheduler: such as `lambda opt, steps: CosineAnnealingLR(opt, steps)`. Without one the rate is constant.
        """
        check_length(n_epoch, steps, valid_every)
        loop = self.new_loop(cbs, fitting=True)
        run = loop.run
        add_schedulers(run, scheduler, rate_given=lr is not None)
        optim.set_hypers(run.opt, self.lr if lr is None else lr, self.wd if wd is None else wd)
        run.n_epochs, run.n_steps, run.valid_every = n_epoch or 0, steps, valid_every or 0
        loop.fit()

    def fit_one_cycle(
        self,
        n_epoch: int | None = None,
        lr_max: PerGroup | None = None,
        *,
        div: float = 25.0,
        div_final: float = 1e5,
        pct_start: float = 0.25,
        moms: tuple[float, float, float] | None = (0.95, 0.85, 0.95),
        wd: PerGroup | None = None,
        cbs: Callbacks = (),
        steps: int | None = None,
        valid_every: int | None = None,
    ) -> None:
        """The rate rises from `lr_max / div` and falls to `lr_max / div_final`; the momentum does the opposite."""
        lr_max = self.lr if lr_max is None else lr_max
        schedule = one_cycle(self.opt, lr_max, div, div_final, pct_start, moms)
        self.fit(n_epoch, lr_max, wd, [schedule, *as_callbacks(cbs)], steps=steps, valid_every=valid_every)

    def fit_flat_cos(
        self,
        n_epoch: int | None = None,
        lr: PerGroup | None = None,
        div_final: float = 1e5,
        pct_start: float = 0.75,
        wd: PerGroup | None = None,
        cbs: Callbacks = (),
        *,
        steps: int | None = None,
        valid_every: int | None = None,
    ) -> None:
        """The rate stays at `lr` for the first `pct_start` of the fit, and then falls to `lr / div_final`."""
        lr = self.lr if lr is None else lr
        schedule = flat_cos(self.opt, lr, div_final, pct_start)
        self.fit(n_epoch, lr, wd, [schedule, *as_callbacks(cbs)], steps=steps, valid_every=valid_every)

    def fine_tune(
        self,
        epochs: int,
        base_lr: float = 2e-3,
        freeze_epochs: int = 1,
        lr_mult: float = 100,
        pct_start: float = 0.3,
        div: float = 5.0,
        cbs: Callbacks = (),
        **options: Any,
    ) -> None:
        """One cycle with the body frozen, then one for all at half the rate, the first group at `1 / lr_mult` of it."""
        check_length(epochs)
        cbs, rates = as_callbacks(cbs), self._unfrozen_rates(base_lr, lr_mult, pct_start, div)
        if freeze_epochs:
            with self._in_stage(1):
                self.freeze_to(-1).fit_one_cycle(freeze_epochs, slice(base_lr), pct_start=0.99, cbs=cbs, **options)
        self._fit_unfrozen(epochs, rates, bool(freeze_epochs), pct_start=pct_start, div=div, cbs=cbs, **options)

    def _unfrozen_rates(self, base_lr: float, lr_mult: float, pct_start: float, div: float) -> slice:
        if isinstance(base_lr, slice):
            raise TypeError("fine_tune takes one base_lr, and spreads it by lr_mult. For a slice, use fit_one_cycle.")
        rates = slice(base_lr / 2 / lr_mult, base_lr / 2)
        one_cycle(self.opt, rates, div, 1.0, pct_start, None)  # Refuses bad settings before the first stage, not after.
        return rates

    def _fit_unfrozen(self, epochs: int, rates: slice, second_stage: bool, **options: Any) -> None:
        self.unfreeze()
        if epochs:
            with self._in_stage(2 if second_stage else 0):
                self.fit_one_cycle(epochs, rates, **options)

    @contextmanager
    def _in_stage(self, stage: int) -> Iterator[None]:
        try:
            self._stage = stage
            yield
        finally:
            self._stage = 0

    def lr_find(
        self,
        start_lr: float = 1e-7,
        end_lr: float = 10.0,
        num_it: int = 100,
        stop_div: bool = True,
        show_plot: bool = True,
        suggest_funcs: Suggest | Iterable[Suggest] | None = valley,
        cbs: Callbacks = (),
    ) -> Sweep:
        """Try rising rates for up to `num_it` steps and suggest one, `.valley`. The learner is left as it was."""
        found = lr_find(self.new_loop(cbs, fitting=True), self.wd, start_lr, end_lr, num_it, stop_div, suggest_funcs)
        if show_plot:
            found.plot()
        return found

    def show_training_loop(self, cbs: Callbacks = ()) -> None:
        """Print the events of a fit, each with the callbacks that act at it."""
        print(outline([*self.cbs, *as_callbacks(cbs)]))

    def as_predicted(self) -> AbstractContextManager[None]:
        """In this block, the model holds the weights and buffers that predictions use, such as an `EMA`'s."""
        return as_predicted(self.new_loop(loss=False).run)

    def freeze_to(self: Self, n: int) -> Self:
        """Train only the groups from `n` on."""
        optim.freeze_to(self.model, self.splitter, n, self.train_bn)
        return self

    def freeze(self: Self) -> Self:
        """Train only the last group."""
        if self.splitter is None:
            warnings.warn(
                "freeze() froze nothing: the model is one group. Pass splitter= to the Learner.", stacklevel=2
            )
        return self.freeze_to(-1)

    def unfreeze(self: Self) -> Self:
        return self.freeze_to(0)

    def compile(self: Self, **options: Any) -> Self:
        """Run the model's repeated blocks, or else all of it, through `torch.compile(**options)`.

        Single items are predicted without it, and `learn.model` stays as it is.
        """
        refuse_if_sharded(self.model, "compile", "Compile each block with block.compile() before learn.shard().")
        self._compiled = (
            CompiledWithGraphs(self.model, options) if uses_own_graphs(options) else CompiledBlocks(options)
        )
        return self

    # Results.

    def summary(self) -> Summary:
        """Each layer's shape, parameters and dtypes on a training batch, and the memory beside fp32's."""
        refuse_if_sharded(self.model, "summary")
        return summarize(self.new_loop(loss=False), self._objective.sample(), self._opt)

    def benchmark(self, steps: int = 10, precisions: Iterable[Precision] = ("fp32", "fp16", "bf16")) -> Benchmark:
        """Print the time and the peak memory of a training step in each precision. The learner is left as it was."""
        refuse_if_sharded(self.model, "benchmark")
        return benchmark(partial(self.new_loop, fitting=True), self.lr, self.wd, steps, precisions)

    @rng.sharing()
    def validate(self, dl: Iterable[Any] | None = None, cbs: Callbacks = ()) -> dict[str, float]:
        """`valid_loss` and each metric, on `dl` or the validation data."""
        scores = Scores(self.metrics)
        self.new_loop([scores, *as_callbacks(cbs)]).infer(self.world.shard(self.loader(dl), training=False))
        return scores.values

    @rng.sharing()
    def get_preds(
        self, dl: Iterable[Any] | None = None, *, act: Callable[[Any], Any] | None = None, cbs: Callbacks = ()
    ) -> tuple[Any, Any]:
        """Predictions and targets (or None), on the CPU and in item order. `act` replaces the loss's activation."""
        return inference.get_preds(self.new_loop(cbs, loss=False), self.loader(dl), act or self._objective.activation())

    def tta(self, dl: Iterable[Any] | None = None, n: int = 4, **options: Any) -> tuple[Any, Any]:
        """As `get_preds`, averaged over augmented copies of each item. The options are those of `analysis.tta`."""
        return tta(partial(self.new_loop, loss=False), self._objective, self.loader(dl), n, **options)

    @rng.sharing()
    def predict(self, item: Any, *, full_size: bool = False) -> tuple[Any, Any, Any]:
        """`(decoded, index, probs)` for one raw item. With `full_size`, a decoded mask has the photo's own size."""
        return inference.predict(self.new_loop(loss=False, single=True), item, full_size)

    def predict_df(self, items: Any = None, tta: bool | Mapping[str, Any] = False) -> Any:
        """A pandas DataFrame in item order: the `item` if it is named, the `prediction`, and each class's probability.

        items: what `test_dl` takes, such as a folder of images; or a loader. None is the validation data.
        tta: True, or the options of `tta`.
        """
        check_tabular(self.target)
        if not isinstance(tta, (bool, Mapping)):
            raise TypeError(f"tta is True, or options such as {{'n': 8}} or {{'flips': 'horizontal'}}; got {tta!r}.")
        dl = self.loader(items if items is None or isinstance(items, Loader) else self.dls.test_dl(items))
        probs = self.tta(dl, **(tta if isinstance(tta, Mapping) else {}))[0] if tta else self._by_head(dl)
        return predictions_frame(self.dls, dl, self._objective.output_kind, probs)

    def _by_head(self, dl: Loader) -> Any:
        activation = self._objective.activation()
        return self.get_preds(dl, act=lambda pred: activation.by_head(pred)[1])[0]

    def show_results(self, max_n: int = 9, dl: Iterable[Any] | None = None, **layout: Any) -> Any:
        """Draw the first items of `dl` or the validation data (or else the training data) with their predictions.

        layout: `nrows`, `ncols` and `figsize`.
        """
        loader = self.dls.train if dl is None and self.dls.valid is None else self.loader(dl)
        return inference.show_results(self.new_loop(loss=False, single=True), loader, max_n, **layout)

    # Files.

    def save(self, name: save_load.Name, with_opt: bool = True, with_frozen: bool | None = None) -> Path:
        """Write the exact weights, the pins, the optimizer and the loss scale to `path/models/name.pth`.

        with_frozen: False leaves out the frozen weights. None does so only for the base under a learner's `lora=`.
        """
        # An optimizer that is not made yet has no state, and making it would bring a frozen base's masters to the GPU.
        opt, cbs = self.opt if with_opt and self._opt is not None else None, self._saved_cbs(with_opt)
        save = partial(save_load.save_state, save_load.file_for(name, self.path), self.model, opt, cbs)
        state = None
        if is_sharded(self.model):
            self.world.gather(None, "save")
            state = shards.whole(save_load.state_of(self.model, opt, cbs, with_frozen), keep=self.world.rank == 0)
        return self.world.once(f"save {name}", lambda: save(dls=self.dls, with_frozen=with_frozen, state=state))

    def load(self: Self, name: save_load.Name, with_opt: bool = True, strict: bool = True) -> Self:
        """Load what `save`, `Checkpoint` or `export` wrote, with its normalization, or a plain `state_dict` file.

        The learner keeps its precision. strict=False takes the weights that fit, whatever classes they were for.
        """
        file = save_load.find(name, self.path)
        opt, cbs = self.opt if with_opt else None, self._saved_cbs(with_opt)
        read = export_as_state if is_export(file) else file_format.read
        save_load.load_state(file, self.model, opt, cbs, strict=strict, dls=self.dls, read=read)
        return self

    def _saved_cbs(self, with_opt: bool) -> list[Callback]:
        """The loss scale goes with the optimizer. Callbacks that hold weights to predict with go with the model."""
        scalers = [cb for cb in self.cbs if with_opt and cb.half_settings]
        of_loss = loss_weights(self._placement.loss_func, self.model)
        return [*scalers, *of_loss, *(cb for cb, _ in hooks(self.cbs, "around_inference"))]

    def export(
        self,
        file: str | Path | None = None,
        precision: Precision | None = None,
        *,
        dl: Iterable[Any] | None = None,
    ) -> Path:
        """Write what predictions need to `path / file`, for `load_learner`. The learner stays as it is.

        file: None is `export.safetensors`, and keeps an earlier file of that name as `export.1.safetensors`.
        precision: None is the learner's. A half export is audited on the first batch of `dl` or the validation data.
        """
        return self._on_whole_model("export", lambda loop: export(loop, file, precision, dl))

    def export_onnx(
        self,
        file: str | Path | None = None,
        precision: Precision | None = None,
        *,
        dl: Iterable[Any] | None = None,
        act: Callable[[Any], Any] | None = None,
        dynamic_axes: Iterable[int] = (),
    ) -> Path:
        """Write an ONNX graph from unnormalized fp32 inputs to what `get_preds(act=act)` gives, for any batch size.

        file: None is `export.onnx`. It, precision and dl are as for `export`.
        dynamic_axes: further axes of the inputs that may vary in length.
        """
        return self._on_whole_model(
            "export_onnx", lambda loop: export_onnx(loop, file, precision, dl, act, tuple(dynamic_axes))
        )

    def _on_whole_model(self, name: str, write: Callable[[Loop], Path]) -> Path:
        """For a sharded model, the first process works on a whole copy in host memory."""
        if not is_sharded(self.model):
            return write(self.new_loop(loss=False))
        self.world.gather(None, name)
        with self.as_predicted():
            model = sharding.whole_copy(self.model, keep=self.world.rank == 0)

        def write_alone() -> Path:
            assert model is not None
            learn = Learner(self.dls, model, self._placement.loss_func, path=self.path, device="cpu")
            with learn.alone():
                return write(learn.new_loop([cb for cb in self.cbs if not hooks([cb], "around_inference")], loss=False))

        return self.world.once(name, write_alone)

    # Several processes.

    def shard(
        self: Self, blocks: Selector | Iterable[Selector] | None = None, device: torch.device | str | None = None
    ) -> Self:
        """Share the masters, their gradients and the optimizer's state out among the processes, with FSDP2.

        blocks: the modules to gather one at a time. By default the entries of the outermost lists of layers.
        device: by default this process's GPU. So a model that is too large for one can start with `device="cpu"`.
        """
        if self.world.size == 1 or is_sharded(self.model):
            return self
        if self._compiled is not None or (self._opt is not None and self._built_with is None):
            raise ValueError("Call learn.shard() before learn.compile(), and before you set learn.opt.")
        state = self._opt and optimizer_state(self._opt, self.model)
        replicas.start_alike(self.new_loop(loss=False).run)
        sharding.shard(self.model, own_device() if device is None else torch.device(device), blocks)
        self.model, self.opt = self.model, None
        if state and state["state"]:
            load_optimizer_state(self.opt, self.model, state, hypers=False)
        return self

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Under torchrun: in this block the learner works as if this were the only process, and waits for no other."""
        refuse_if_sharded(self.model, "alone()", "Every process must take part in each pass.")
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
            synchronize(self.model)
            sync(self.model)
        return self


def take_options(options: dict[str, Any]) -> dict[str, Any]:
    """Take out of an application's `options` those that are not the Learner's."""
    own = inspect.signature(Learner).parameters
    return {name: options.pop(name) for name in list(options) if name not in own}


def _check_types(dls: Any, model: Any) -> None:
    if not isinstance(dls, DataLoaders):
        raise TypeError(f"The data must be DataLoaders(train, valid), not a {type(dls).__name__}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an instance of torch.nn.Module, not {model!r}.")

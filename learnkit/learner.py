"""The Learner. Each verb is a few lines that delegate."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from learnkit.analysis.benchmark import Benchmark, benchmark
from learnkit.analysis.summary import Summary, summarize
from learnkit.analysis.tta import tta
from learnkit.callbacks import MixedPrecision
from learnkit.callbacks.schedule import SecondStage, flat_cos, one_cycle
from learnkit.callbacks.scores import Scores
from learnkit.checkpoint import save_load
from learnkit.data import Loader
from learnkit.distributed.data_parallel import loop_for
from learnkit.engine import inference, optim
from learnkit.engine.events import Callback, Callbacks, as_callbacks, hooks
from learnkit.engine.loop import as_predicted
from learnkit.engine.model_call import compiled
from learnkit.engine.optim import PerGroup
from learnkit.engine.outline import outline
from learnkit.engine.world import World
from learnkit.export.onnx.writer import export_onnx
from learnkit.export.save import export
from learnkit.lr_find import Suggest, Sweep, lr_find, valley
from learnkit.parts import Parts
from learnkit.precision import Precision, pins_of, set_precision

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Self = TypeVar("Self", bound="Learner")


class Learner(Parts):
    """A model with its data, loss and optimizer.

        learn = Learner(dls, model, metrics=accuracy).to_fp16()
        learn.fit_one_cycle(3, 1e-3)
        learn.show_results()

    loss_func: None takes the model's own loss, or else the usual one for the data's kind of target.
    opt_func: any `torch.optim` class or partial. The default is fused AdamW with no decay on norms and biases.
    lr, wd: None takes 1e-3 (or the partial's own rate) and the optimizer's own decay.
    splitter: from the model to a list of groups, each a module, or a list of modules or parameters.
    device: None takes CUDA, MPS or the CPU, whichever there is first.
    train_bn: norm layers go on training in frozen groups.
    """

    def to_fp16(self: Self, **options: Any) -> Self:
        """Switch the model, the loaders and the statistics to fp16. The options are `MixedPrecision`'s."""
        return self._to_half("fp16", options)

    def to_bf16(self: Self, **options: Any) -> Self:
        return self._to_half("bf16", options)

    def to_fp32(self: Self) -> Self:
        """Switch back. The weights are the masters, to the last bit."""
        set_precision(self.model.float(), "fp32")
        self._cbs = self.cbs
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

    def add_cb(self: Self, cb: Callback | type[Callback]) -> Self:
        self.add_cbs([cb])
        return self

    def remove_cb(self: Self, cb: Callback | type[Callback]) -> Self:
        """Remove a callback, or all of a class."""
        gone = [own for own in self.cbs if (isinstance(own, cb) if isinstance(cb, type) else own is cb)]
        self._cbs[:] = [own for own in self._cbs if not any(own is other for other in gone)]
        return self.to_fp32() if any(isinstance(own, MixedPrecision) for own in gone) else self

    def fit(self, n_epoch: int, lr: PerGroup | None = None, wd: PerGroup | None = None, cbs: Callbacks = ()) -> None:
        """Train at a constant rate. `lr` may be `slice(lo, hi)` or a list, for the splitter's groups."""
        _check_epochs(n_epoch)
        run = self.new_run(cbs, fitting=True)
        if not run.params:
            raise ValueError("Every parameter is frozen, so there is nothing to train. Call unfreeze() first.")
        optim.set_hypers(run.opt, self.lr if lr is None else lr, self.wd if wd is None else wd)
        run.n_epochs = n_epoch
        loop_for(run).fit()

    def fit_one_cycle(
        self,
        n_epoch: int,
        lr_max: PerGroup | None = None,
        *,
        div: float = 25.0,
        div_final: float = 1e5,
        pct_start: float = 0.25,
        moms: tuple[float, float, float] | None = (0.95, 0.85, 0.95),
        wd: PerGroup | None = None,
        cbs: Callbacks = (),
    ) -> None:
        """The rate rises from `lr_max / div` and falls to `lr_max / div_final`; the momentum does the opposite."""
        lr_max = self.lr if lr_max is None else lr_max
        self.fit(
            n_epoch, lr_max, wd, [one_cycle(self.opt, lr_max, div, div_final, pct_start, moms), *as_callbacks(cbs)]
        )

    def fit_flat_cos(
        self,
        n_epoch: int,
        lr: PerGroup | None = None,
        div_final: float = 1e5,
        pct_start: float = 0.75,
        wd: PerGroup | None = None,
        cbs: Callbacks = (),
    ) -> None:
        """The rate stays at `lr` for the first `pct_start` of the fit, and then falls to `lr / div_final`."""
        lr = self.lr if lr is None else lr
        self.fit(n_epoch, lr, wd, [flat_cos(self.opt, lr, div_final, pct_start), *as_callbacks(cbs)])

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
        _check_epochs(epochs)
        if isinstance(base_lr, slice):
            raise TypeError("fine_tune takes one base_lr, and spreads it by lr_mult. For a slice, use fit_one_cycle.")
        cbs, rates = as_callbacks(cbs), slice(base_lr / 2 / lr_mult, base_lr / 2)
        one_cycle(self.opt, rates, div, 1.0, pct_start, None)  # Refuses bad settings before the first stage, not after.
        if freeze_epochs:
            self.freeze_to(-1).fit_one_cycle(freeze_epochs, slice(base_lr), pct_start=0.99, cbs=cbs, **options)
            cbs.append(SecondStage())
        self.unfreeze()
        if epochs:
            self.fit_one_cycle(epochs, rates, pct_start=pct_start, div=div, cbs=cbs, **options)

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
        found = lr_find(self.new_run(cbs, fitting=True), self.wd, start_lr, end_lr, num_it, stop_div, suggest_funcs)
        if show_plot:
            found.plot()
        return found

    def show_training_loop(self, cbs: Callbacks = ()) -> None:
        """Print the events of a fit, each with the callbacks that act at it."""
        print(outline([*self.cbs, *as_callbacks(cbs)]))

    def as_predicted(self) -> AbstractContextManager[None]:
        """In this block, the model holds the weights and buffers that predictions use, such as an `EMA`'s."""
        return as_predicted(self.new_run(loss=False))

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
        """Run the model through `torch.compile(**options)`, but for single items. `learn.model` stays as it is."""
        self._compiled = compiled(self.model, options)
        return self

    def summary(self) -> Summary:
        """Each layer's shape, parameters and dtypes on a training batch, and the memory beside fp32's."""
        run, audits = self.new_run(loss=False), any(isinstance(cb, MixedPrecision) and cb.audit for cb in self.cbs)
        return summarize(self.model, run.call, self._sample(sys.maxsize), self._opt, audits)

    def benchmark(self, steps: int = 10, precisions: Iterable[Precision] = ("fp32", "fp16", "bf16")) -> Benchmark:
        """Print the time and the peak memory of a training step in each precision. The learner is left as it was."""
        return benchmark(self, steps, precisions)

    def validate(self, dl: Iterable[Any] | None = None, cbs: Callbacks = ()) -> dict[str, float]:
        """`valid_loss` and each metric, on `dl` or the validation data."""
        scores = Scores(self.metrics)
        run = self.new_run([scores, *as_callbacks(cbs)])
        loop_for(run).infer(run.world.shard(self.loader(dl), training=False))
        return scores.values

    def get_preds(
        self, dl: Iterable[Any] | None = None, *, act: Callable[[Any], Any] | None = None, cbs: Callbacks = ()
    ) -> tuple[Any, Any]:
        """Predictions and targets (or None), on the CPU and in item order. `act` replaces the loss's activation."""
        act = act or inference.activation(self.known_target(), self.known_loss())
        return inference.get_preds(self.new_run(cbs, loss=False), self.loader(dl), act)

    def tta(self, dl: Iterable[Any] | None = None, n: int = 4, **options: Any) -> tuple[Tensor, Any]:
        """As `get_preds`, averaged over augmented copies of each item. The options are those of `analysis.tta`."""
        return tta(self, self.loader(dl), n, **options)

    def predict(self, item: Any) -> tuple[Any, Any, Tensor]:
        """`(decoded, index, probs)` for one raw item."""
        run = self.new_run(loss=False, eager=True)
        run.world = World()
        return inference.predict(run, item, self.target, self.known_loss())

    def show_results(self, max_n: int = 9, dl: Iterable[Any] | None = None) -> Figure:
        """Draw the first items of `dl` or the validation data (or else the training data) with their predictions."""
        run = self.new_run(loss=False, eager=True)
        run.world = World()
        loader = self.dls.train if dl is None and self.dls.valid is None else self.loader(dl)
        return inference.show_results(run, loader, max_n, self.target, self.known_loss())

    def save(self, name: save_load.Name, with_opt: bool = True) -> Path:
        """Write the exact weights, the pins, the optimizer and the loss scale to `path/models/name.pth`."""
        opt, cbs = self.opt if with_opt else None, self._saved_cbs(with_opt)
        return save_load.save(name, self.path, self.world, self.model, opt, cbs, self.dls.vocab)

    def load(self: Self, name: save_load.Name, with_opt: bool = True, strict: bool = True) -> Self:
        """Load what `save` or `Checkpoint` wrote, or a plain `state_dict` file. The learner keeps its precision."""
        file = save_load.find(name, self.path)
        opt, cbs = self.opt if with_opt else None, self._saved_cbs(with_opt)
        save_load.load_state(file, self.model, opt, cbs, strict=strict, vocab=self.dls.vocab)
        return self

    def _saved_cbs(self, with_opt: bool) -> list[Callback]:
        """The loss scale goes with the optimizer. Callbacks that hold weights to predict with go with the model."""
        scalers = [cb for cb in self.cbs if with_opt and isinstance(cb, MixedPrecision)]
        return [*scalers, *(cb for cb, _ in hooks(self.cbs, "around_inference"))]

    def export(
        self,
        file: str | Path = "export.safetensors",
        precision: Precision | None = None,
        *,
        dl: Iterable[Any] | None = None,
    ) -> Path:
        """Write what predictions need to `path / file`, for `load_learner`. The learner stays as it is.

        precision: None is the learner's. A half export is audited on the first batch of `dl` or the validation data.
        """
        with self.as_predicted():
            return export(self, file, precision, dl)

    def export_onnx(
        self,
        file: str | Path = "export.onnx",
        precision: Precision | None = None,
        *,
        dl: Iterable[Any] | None = None,
        act: Callable[[Any], Any] | None = None,
        dynamic_axes: Iterable[int] = (),
    ) -> Path:
        """Write an ONNX graph from unnormalized fp32 inputs to what `get_preds(act=act)` gives, for any batch size.

        precision and dl are as for `export`. dynamic_axes: further axes of the inputs that may vary in length.
        """
        with self.as_predicted():
            return export_onnx(self, file, precision, dl, act, tuple(dynamic_axes))

    def loader(self, dl: Iterable[Any] | None = None) -> Loader:
        """`dl` as one of this learner's loaders, or the validation loader."""
        if dl is not None:
            return self.dls.adopt(dl)
        if self.dls.valid is None:
            raise ValueError("There is no validation data. Pass a loader: dl=learn.dls.test_dl(items), for instance.")
        return self.dls.valid


def _check_epochs(n: int) -> None:
    if not isinstance(n, Integral) or n < 0:
        raise ValueError(f"The number of epochs must be a whole number that is not negative, not {n!r}.")

"""The training loop. It knows no concrete callback."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit._utils.signals import at_safe_points, safe_point
from learnkit._utils.tree import cast_floats
from learnkit.data import Loader
from learnkit.data.batches import inputs_and_targets
from learnkit.engine.events import (
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelStepException,
    CancelTrainException,
    CancelValidException,
    RetryBatchException,
    Run,
    Signal,
    hook_table,
    hooks,
)
from learnkit.engine.loss_call import compute_loss
from learnkit.precision.convert import exact_dtype, precision_held
from learnkit.state.snapshot import in_mode


class Loop:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.hooks = hook_table(run.cbs)
        self.dtype = exact_dtype(run.model)

    @at_safe_points()
    def fit(self) -> None:
        run = self.run
        train = run.world.shard(run.dls.train, training=True)
        valid = run.dls.valid and run.world.shard(run.dls.valid, training=False)
        run.n_train = train.n_batches
        try:
            self._clear_gradients()
            with suppress(CancelFitException):
                self._within("around_fit", lambda: self._within("around_run", lambda: self._fit(train, valid)))
        finally:
            self._clear_gradients()
            run.model.eval()

    @at_safe_points()
    def infer(self, dl: Loader) -> None:
        """One pass without training. The model's modules are left in the modes they had."""
        with in_mode(self.run.model, False, self.run.modules), suppress(CancelEpochException, CancelFitException):
            self._within("around_run", lambda: self._phase(dl, training=False))

    def _fit(self, train: Loader, valid: Loader | None) -> None:
        run = self.run
        with suppress(CancelFitException), precision_held(run.model):
            self._fire("before_fit")
            while run.epoch < run.n_epochs and not run.stop:
                self._within("around_epoch", lambda: self._epoch(train, valid))
                run.epoch += 1
        self._fire("after_fit")

    def _epoch(self, train: Loader, valid: Loader | None) -> None:
        run = self.run
        try:
            self._fire("before_epoch")
            run.model.train()
            self._phase(train, training=True)
            if valid is not None:
                run.model.eval()
                self._phase(valid, training=False)
        except CancelEpochException:
            self._clear_gradients()
        run.record = {}
        self._fire("score_epoch")
        try:
            self._fire("after_epoch")
        except CancelFitException:
            run.stop = True
        self._fire("epoch_done")

    def _phase(self, dl: Loader, training: bool) -> None:
        run = self.run
        run.dl, run.training, run.n_iter = dl, training, run.n_train if training else dl.n_batches
        try:
            with torch.set_grad_enabled(training):
                if training:
                    self._within("around_phase", self._train)
                else:
                    self._within("around_inference", lambda: self._within("around_phase", self._validate))
        finally:
            run.iter = 0

    def _train(self) -> None:
        run = self.run
        with suppress(CancelTrainException):
            self._fire("before_train")
            self._batches()
            run.n_train = run.iter
        if run.pending:  # The epoch ended before an accumulated step was full.
            with suppress(CancelBatchException):
                self._step()
        self._fire("after_train")

    def _validate(self) -> None:
        with suppress(CancelValidException):
            self._fire("before_validate")
            self._batches()
        self._fire("after_validate")

    def _batches(self) -> None:
        run, labelled = self.run, None
        for batch in run.read(run):
            labelled = run.dl.labelled if labelled is None else labelled
            run.xb, run.yb = self._split(batch, labelled)
            self._batch()
            run.iter += 1
            safe_point()
        if run.iter == 0 and run.world.size == 1:
            role = "training " if run.training else "validation " if run.fitting else ""
            raise ValueError(f"The {role}loader gave no batches. Check its data, and drop_last against the batch size.")

    def _split(self, batch: Any, labelled: bool) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        if labelled and type(batch) in (tuple, list):
            for t in batch:
                if type(t) is not Tensor or (t.dtype is not self.dtype and t.is_floating_point()):
                    break
            else:
                return tuple(batch[:-1]), (batch[-1],)
        return inputs_and_targets(cast_floats(batch, self.dtype), labelled)

    def _batch(self) -> None:
        run, fire = self.run, self._fire
        run.will_step, run.loss_weight, run.skipped, run.has_loss, run.pred = run.training, 1.0, False, False, None
        try:
            fire("before_batch")
            self._passes()
            if run.training:
                run.pending = True
                fire("after_backward")
                if run.will_step:
                    self._step()
        except CancelBatchException:
            pass
        run.seen += run.training
        fire("after_batch")
        fire("batch_done")

    def _passes(self) -> None:
        while True:
            try:
                return self._within("around_batch", self._forward_and_backward)
            except RetryBatchException:
                self.run.has_loss, self.run.pred = False, None

    def _forward_and_backward(self) -> None:
        run, fire = self.run, self._fire
        self._within("around_forward", self._forward)
        fire("after_pred")
        if run.loss_func is None:
            return
        try:
            run.loss, run.has_loss = compute_loss(run.loss_func, run.pred, run.yb), True
        except (IndexError, RuntimeError):
            self._explain_labels()
            raise
        fire("after_loss")
        if run.training:
            try:
                fire("before_backward")
            except CancelBackwardException:
                return
            weight = run.loss_weight * run.loss_scale
            (run.loss if type(weight) is float and weight == 1 else run.loss * weight).backward()  # type: ignore[no-untyped-call]

    def _forward(self) -> None:
        run = self.run
        try:
            run.pred = run.call(run.net, run.xb, run.yb)
        except RuntimeError as error:
            if re.search(r"(dtype|Input type|scalar type).*(Long|Byte|Int|Char|Bool|long|char|\bint)", str(error)):
                add_context(error, "Integer inputs stay integers, since they may be ids. Make any others floats.")
            raise

    def _step(self) -> None:
        run, fire = self.run, self._fire
        try:
            fire("prepare_grads")
            fire("before_step")
            if isinstance(run.opt, torch.optim.LBFGS):
                run.loss = run.opt.step(self._closure)  # type: ignore[no-untyped-call]
            else:
                run.opt.step()
            run.step += 1
            fire("after_step")
        except CancelStepException:
            pass
        self._clear_gradients()

    def _closure(self) -> Tensor:
        self._clear_gradients()
        self._passes()
        return self.run.loss

    def _clear_gradients(self) -> None:
        """As `zero_grad`, whose profiler label alone would be a tenth of a small model's step."""
        for group in self.run.opt.param_groups:
            for p in group["params"]:
                p.grad = None
        self.run.pending = False

    def _explain_labels(self) -> None:
        run = self.run
        if isinstance(run.pred, Tensor) and run.pred.ndim > 1 and run.yb and run.pred.is_cpu:
            classes = run.pred.shape[getattr(run.loss_func, "axis", 1)]
            run.dl.check_labels(run.yb[0], classes, run.ignore_index)

    def _fire(self, event: str) -> None:
        for cb, hook in self.hooks[event]:
            try:
                hook(self.run)
            except Signal:
                raise
            except Exception as error:
                add_context(error, f"Raised by the callback {type(cb).__name__}, at {event}.")
                raise

    def _within(self, event: str, body: Callable[[], None]) -> None:
        if not self.hooks[event]:
            return body()
        with ExitStack() as stack:
            for cb, hook in self.hooks[event]:
                stack.enter_context(_scope(cb, event, hook, self.run))
            body()


@contextmanager
def as_predicted(run: Run) -> Iterator[None]:
    """Inside, the model holds the weights and buffers that validation and prediction use."""
    with ExitStack() as stack:
        for cb, hook in hooks(run.cbs, "around_inference"):
            stack.enter_context(_scope(cb, "around_inference", hook, run))
        yield


@contextmanager
def _scope(cb: Callback, event: str, hook: Callable[[Run], Any], run: Run) -> Iterator[None]:
    """Enter a callback's scope. Only errors that are the callback's own get its name."""
    passing = None
    try:
        scope = hook(run)
        if inspect.isgenerator(scope):
            scope = contextmanager(lambda generator: generator)(scope)
        if not hasattr(scope, "__enter__"):
            raise TypeError(f"{event} must yield once, or return a context manager.")
        with scope:
            try:
                yield
            except Exception as error:
                passing = error
                raise
    except Exception as error:
        if error is not passing and not isinstance(error, Signal):
            add_context(error, f"Raised by the callback {type(cb).__name__}, at {event}.")
        raise
    finally:
        passing = None  # The traceback holds this frame, and the cycle would keep a batch's tensors alive.

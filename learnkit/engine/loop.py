"""The training loop. It runs epochs and batches, and leaves each batch to a `Step`."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from torch import nn

from learnkit._utils.attention_backends import attention_backends_for
from learnkit._utils.cancel import (
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelTrainException,
    CancelValidException,
    Signal,
)
from learnkit._utils.errors import is_out_of_memory
from learnkit._utils.origin import is_core
from learnkit._utils.shards import is_sharded
from learnkit._utils.signals import at_safe_points, ctrl_c, safe_point
from learnkit.data import Loader
from learnkit.data.targets.losses import loss_family
from learnkit.engine.calls.model_call import splitter
from learnkit.engine.calls.objective import Objective
from learnkit.engine.compiling import CompiledBlocks
from learnkit.engine.eval_view import eval_view, has_eval_view
from learnkit.engine.events import (
    INFERENCE_EVENTS,
    Callback,
    ReadBatches,
    Run,
    half_settings,
    hook_table,
    hooks,
    unpredictable_events,
)
from learnkit.engine.feed import Feed, divide_into_epochs
from learnkit.engine.graphs import threads
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.report import advise
from learnkit.engine.graphs.scope import FEWEST_BATCHES, CudaGraphs, Graphs
from learnkit.engine.optim.groups import align_state
from learnkit.engine.optim.optimizers import in_train_mode, parts_of
from learnkit.engine.step.custom_step import CustomStep
from learnkit.engine.step.ensemble_step import EnsembleStep
from learnkit.engine.step.guard import StepGuard
from learnkit.engine.step.memory_advice import release_caches_after
from learnkit.engine.step.step import Step
from learnkit.engine.strategy import Strategy
from learnkit.precision.device_rules import differentiable_rnns
from learnkit.precision.record import lock_of
from learnkit.precision.switch import precision_held
from learnkit.precision.training.half_fit_policy import HalfFitPolicy
from learnkit.precision.training.half_policy import HalfPolicy
from learnkit.precision.training.policy import Policy
from learnkit.state import rng
from learnkit.state.modules import exact_dtype, in_mode


@dataclass(eq=False)
class Loop:
    """One call of the Learner. Until `fit` or `infer` starts it, callbacks may be added to `run.cbs`."""

    run: Run
    objective: Objective
    modules: list[nn.Module]  # The model's. Walking it once matters to a single prediction.
    per_call_callbacks: Sequence[Callback] = ()  # Those of `run.cbs` that were passed for this call only.
    make_strategy: Callable[[Run], Strategy] = Strategy
    compiled: CompiledBlocks | Callable[..., Any] | None = None  # A function is called in place of the model.
    cuda_graphs: CudaGraphs = False
    guards_all_ops: bool = False  # Against device-side asserts, and not only those that a sound model needs.
    graphs: Graphs | None = None  # Once the call has started, if it can have any.

    def fit(self) -> None:
        run = self.run
        with lock_of(run.model).writing(), rng.sharing(False), self._batch_freed_on_error(), at_safe_points():
            if not run.params:
                raise ValueError("Every parameter is frozen, so there is nothing to train. Call unfreeze() first.")
            train = run.world.shard(run.dls.train, training=True)
            valid = run.dls.valid and run.world.shard(run.dls.valid, training=False)
            run.n_train, run.train_dl = train.n_batches, train
            divide_into_epochs(run)
            with self._started(), self._fitting(), suppress(CancelFitException), self._scopes("around_fit"):
                with self._scopes("around_run"):
                    self._epochs(train, valid)
                for cb in self.per_call_callbacks:
                    cb.leave_learner(run)

    def infer(self, dl: Loader, read: ReadBatches | None = None) -> None:
        """One pass without training, over the batches of `dl` or of `read()`. The modules keep their modes.

        Threads share the model, unless it must be changed for the pass.
        """
        run, lock = self.run, lock_of(self.run.model)
        with lock.reading(), self._batch_freed_on_error(), ExitStack() as stack:
            is_training = any(map(attrgetter("training"), self.modules))
            if is_training and self._can_use_a_view():
                stack.callback(self._use, self.modules)
                self._use(stack.enter_context(eval_view(self.modules)))
            elif is_training or hooks(run.cbs, "around_inference"):
                stack.enter_context(lock.writing())
            if self._loss_has_a_mode():
                stack.enter_context(lock.writing())
            stack.enter_context(at_safe_points())
            stack.enter_context(self._started(read, dl.n_batches))
            if is_training:
                stack.enter_context(in_mode(run.model, False, self.modules))
            with suppress(CancelEpochException, CancelFitException), self._scopes("around_run"):
                self._phase(dl, training=False)

    def _loss_has_a_mode(self) -> bool:
        """torch's own losses compute the same in either mode."""
        loss = self.run.loss_func
        return isinstance(loss, nn.Module) and (loss_family(loss) is None or any(True for _ in loss.children()))

    def _use(self, modules: list[nn.Module]) -> None:
        self.modules, self.run.model = modules, modules[0]

    def _can_use_a_view(self) -> bool:
        """A callback that takes part in predictions may reach the model by a reference of its own."""
        table = hook_table(self.run.cbs)
        all_training_only = all(cb.training_only for event in INFERENCE_EVENTS for cb, _ in table[event])
        is_plain = (
            self.compiled is None and self.run.custom_step is None and half_settings(self.per_call_callbacks) is None
        )
        return all_training_only and is_plain and has_eval_view(self.modules)

    @contextmanager
    def _batch_freed_on_error(self) -> Iterator[None]:
        """A notebook keeps the last error, whose frames would keep the batch's activations.

        Other errors than these two keep their frames for the debugger.
        """
        try:
            yield
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or is_out_of_memory(error):
                release_caches_after(error)
                traceback.clear_frames(error.__traceback__)
                self.run.xb, self.run.yb, self.run.pred, self.run.has_loss = (), (), None, False
                vars(self.run).pop("loss", None)
            raise

    @contextmanager
    def _started(self, read: ReadBatches | None = None, n_batches: int | None = None) -> Iterator[None]:
        run, call, strategy = self.run, self.objective.call, self.make_strategy(self.run)
        self._fire, self._scopes, self._dtype = strategy.events.fire, strategy.events.scopes, exact_dtype(run.model)
        self._read = read or strategy.batches
        for cb in run.cbs:
            self._read = partial(cb.wrap_batch_reader, run, self._read)
        with ExitStack() as stack:
            if isinstance(self.compiled, CompiledBlocks):
                stack.enter_context(self.compiled.applied(run.model))
            net = self.compiled if callable(self.compiled) else run.model
            guard = StepGuard(
                run,
                self.modules,
                compiled=net is not run.model,
                model_loss=call.wants_loss,
                all_ops=self.guards_all_ops,
            )
            if guard.asserts is not None:
                self._start_on_gpu(stack, guard.asserts, n_batches)
            usual = EnsembleStep if run.fitting and getattr(run.model, "takes_per_member", False) else Step
            policy, make_step = self._policy(guard), usual if run.custom_step is None else CustomStep
            self._step = run.stepper = make_step(run, call, net, guard, policy, strategy, self.graphs or nullcontext())
            stack.callback(delattr, run, "stepper")  # It refers to the run, and the cycle would keep the model alive.
            stack.enter_context(policy.running())
            stack.enter_context(strategy.running())
            yield

    def _start_on_gpu(self, stack: ExitStack, asserts: ReplayGuard, n_batches: int | None) -> None:
        run, is_alone = self.run, stack.enter_context(threads.in_a_call())
        stack.enter_context(attention_backends_for(self.modules, run.device))
        # Compiled blocks would be compiled again for transformers' other masks, outside a graph.
        pays = n_batches is None or n_batches >= FEWEST_BATCHES or self.compiled is not None
        can_capture = is_alone and not callable(self.compiled) and not is_sharded(run.model)
        if self.cuda_graphs is not False and pays and can_capture:
            self.graphs = Graphs(run, asserts, self.cuda_graphs)
            stack.enter_context(self.graphs.running())

    def _policy(self, guard: StepGuard) -> Policy:
        run = self.run
        if (settings := half_settings(run.cbs)) is None:
            return Policy()
        loss, modules = run.loss_func, self.modules
        if isinstance(loss, nn.Module) and not (loss_family(loss) and is_core(type(loss))):  # Those keep no state.
            modules = modules + list(loss.modules())
        is_custom = run.custom_step is not None
        parts = settings, run.model, modules, run.world, guard.asserts, is_custom
        if not run.fitting:
            return HalfPolicy(*parts)
        predictable = not is_custom and not unpredictable_events(hook_table(run.cbs))
        return HalfFitPolicy(*parts, parts_of(run.opt), predictable, () if self.graphs is None else self.graphs.covered)

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        run = self.run
        self._feed = None if run.n_steps is None else Feed(run, self._read)
        try:
            align_state(run.opt)
            self._step.clear_gradients()
            yield
        finally:
            self._step.clear_gradients()
            run.model.eval()
            if self._feed is not None:
                self._feed.batches.close()

    def _epochs(self, train: Loader, valid: Loader | None) -> None:
        run = self.run
        with suppress(CancelFitException), precision_held(run.model):
            self._fire("before_fit")
            while run.epoch < run.n_epochs and not run.stop:
                with self._scopes("around_epoch"):
                    self._epoch(train, valid)
                run.epoch += 1
        self._fire("after_fit")

    def _epoch(self, train: Loader, valid: Loader | None) -> None:
        run = self.run
        try:
            self._fire("before_epoch")
            run.model.train()
            for module in run.keep_eval:
                module.eval()
            self._phase(train, training=True)
            if valid is not None:
                run.model.eval()
                self._phase(valid, training=False)
        except CancelEpochException:
            self._step.clear_gradients()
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
        by_steps = run.n_steps is not None  # The pass over the training data then goes on after a validation.
        place = run.iter
        if not training:
            run.iter = 0
        if self.graphs is not None:
            self.graphs.before_phase()
        try:
            with torch.set_grad_enabled(training), self._modes(training), self._scopes("around_phase"):
                self._train() if training else self._validate()
        except Signal:  # The phase was cut short, before `after_phase` read the guard.
            self._step.raise_if_out_of_range()
            raise
        finally:
            if not by_steps:
                run.iter = 0
            elif not training:
                run.iter = place

    @contextmanager
    def _modes(self, training: bool) -> Iterator[None]:
        run = self.run
        if training:
            with in_train_mode(run.opt), differentiable_rnns(run.keep_eval):
                yield
        else:
            loss_mode = in_mode(cast(nn.Module, run.loss_func), False) if self._loss_has_a_mode() else nullcontext()
            with loss_mode, self._scopes("around_inference"):
                yield

    def _train(self) -> None:
        run, seen = self.run, self.run.seen
        with suppress(CancelTrainException):
            self._fire("before_train")
            if self._feed is None:
                self._batches(self._read())
                run.n_train = run.iter
            else:
                self._batches(self._feed.until_validation())
        with suppress(CancelBatchException):
            self._step.finish_epoch()
        self._step.after_phase(run.seen - seen)
        self._fire("after_train")

    def _validate(self) -> None:
        with suppress(CancelValidException):
            self._fire("before_validate")
            self._batches(self._read())
        self._step.after_phase(self.run.iter)
        self._fire("after_validate")

    def _batches(self, batches: Iterator[Any]) -> None:
        run, split = self.run, splitter(self.run.dl, self._dtype)
        for batch in batches:
            run.xb, run.yb = split(batch)
            try:
                self._batch()
            except Signal:
                run.iter += run.n_steps is not None  # The same pass goes on, after this batch.
                raise
            run.iter += 1
            if ctrl_c.received:
                safe_point()
        if run.iter == 0 and run.world.size == 1:
            role = "training " if run.training else "validation " if run.fitting else ""
            raise ValueError(f"The {role}loader gave no batches. Check its data, and drop_last against the batch size.")

    def _batch(self) -> None:
        run, fire = self.run, self._fire
        run.will_step, run.loss_weight, run.skipped, run.has_loss = run.training, 1.0, False, False
        run.pred, run.hypers, run.logged = None, None, []
        try:
            fire("before_batch")
            self._step.run_batch()
        except CancelBatchException:
            pass
        run.seen += run.training
        if run.seen == 1 and run.training and self.graphs is not None and not run.trial:
            advise(self.graphs)
        fire("after_batch")
        fire("batch_done")

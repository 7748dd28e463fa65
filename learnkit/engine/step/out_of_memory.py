"""Undo a batch that runs out of GPU memory, and try it again: without the caches, and then in micro-batches."""

import gc
import traceback
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.cancel import RetryBatchException
from learnkit._utils.errors import NeedsEagerError, is_out_of_memory
from learnkit._utils.memory import caches, make_room, release_caches
from learnkit._utils.origin import is_users
from learnkit._utils.params import params_of
from learnkit._utils.shards import is_sharded, local
from learnkit._utils.torch_private import all_modules, own_buffers, version
from learnkit._utils.tree import tensors
from learnkit.engine.events import Run, half_settings
from learnkit.engine.step.memory_advice import explain_out_of_memory, memory_in_use
from learnkit.engine.step.micro_batches import MicroBatches
from learnkit.state import rng
from learnkit.state.gradients import GradientsAside, Marks, gradient_marks
from learnkit.state.modules import is_stock
from learnkit.state.snapshot import Snapshot

OPTIMIZER_ROOM = 3  # Times the weights' size: Adam's two moments, and one temporary.


class Recovery:
    """The scope of one try at a batch. It turns an out-of-memory error into `RetryBatchException`, if that can help.

    It does the same for a batch that CUDA graphs could not replay.
    A try can be undone until `commit`. It saves nothing unless there is a cache to release or a batch to split.
    """

    def __init__(self, run: Run, net: object, micro_batches: MicroBatches) -> None:
        self.run, self.micro_batches, self.on_cuda = run, micro_batches, run.device.type == "cuda"
        self.can_undo = False  # The present try.
        # The half policy restores a training batch's buffers, and keeps each pass apart from earlier gradients.
        self._in_fp32 = self.on_cuda and half_settings(run.cbs) is None
        self._sets_aside = self._in_fp32 and run.custom_step is None  # A custom step does so too.
        self._params = list(dict.fromkeys((*params_of(run.opt), *run.model.parameters()) if run.fitting else ()))
        # A model that torch.compile replays overwrites its gradients in the next pass, and copies only those in place.
        self._copy_gradients = getattr(net, "copy_gradients", None) if net is not run.model else None
        self._earlier: Marks = {}  # The gradients from before the try.
        self._versions: list[tuple[Tensor, int]] = []
        self._aside: GradientsAside | None = None
        self._snapshots: dict[bool, Snapshot] = {}  # By `run.training`.

    def __enter__(self) -> None:
        run = self.run
        if not self.on_cuda:
            return
        if self.micro_batches.limits:
            self.micro_batches.plan()
        is_alone = run.world.size == 1 or not (run.training or is_sharded(run.model))  # No collective is under way.
        if is_alone and (run.independent_rows or caches):
            self._save()

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if error is not None and self.on_cuda and is_out_of_memory(error):
            self._recover(error)
        elif isinstance(error, NeedsEagerError) and self.can_undo and self._undo():
            self.commit()
            raise RetryBatchException from None
        elif self.can_undo:
            if error is not None and self.micro_batches.count > 1:  # Cancelled, after some of its rows.
                self._drop_gradients()
            self.commit()

    def commit(self) -> None:
        """The batch is about to have effects that cannot be undone."""
        if self._aside is not None:
            self._aside.keep()
        self.can_undo, self._aside, self._earlier, self._versions = False, None, {}, []

    def before_first_step(self) -> None:
        """An optimizer makes its state during that step, and may by then have updated some of the weights."""
        if self.on_cuda:
            run, state = self.run, self.run.opt.state
            make_room(OPTIMIZER_ROOM * sum(local(p).nbytes for p in run.params if not state.get(p)), run.device)

    def _save(self) -> None:
        run = self.run
        if self._copy_gradients is not None:
            self._copy_gradients()
        self._rng_state, self._earlier = rng.global_state(run.device, run.is_quiet), gradient_marks(self._params)
        # What is edited in place cannot be put back: an input, or a weight that a custom step perturbs.
        watched = [] if run.custom_step is None else self._params.copy()
        for x in run.xb:
            watched += [x] if type(x) is Tensor else tensors(x)
        self._versions = [(t, version(t)) for t in watched if not t.is_inference()]
        if self._in_fp32 or not run.training:
            snapshot = self._snapshots.get(run.training)
            if snapshot is None or not snapshot.retake():
                self._snapshots[run.training] = Snapshot().add_forward_state(_stateful_modules(run))
        if self._earlier and self._sets_aside:
            self._aside = GradientsAside(self._earlier)  # A part of the batch could not be taken out of their sum.
        self.can_undo = True

    def _recover(self, error: BaseException) -> None:
        """Raises `RetryBatchException`, or else adds advice to the error."""
        run, has_two_sets = self.run, self._aside is not None
        in_use, is_undone = memory_in_use(run.device), self.can_undo and self._undo()
        self.commit()
        _drop_failed_backward()
        released = release_caches()
        if not (is_undone and (released or self.micro_batches.shrink())):
            if not (is_undone and has_two_sets):
                return explain_out_of_memory(error, run, in_use, released, self.micro_batches.is_smallest())
            self._sets_aside = False  # The last resort: accumulating in place saves a set of gradients.
        run.pred = None
        vars(run).pop("loss", None)
        traceback.clear_frames(error.__traceback__)
        gc.collect()  # The activations may be part of a cycle.
        torch.cuda.empty_cache()  # For cuDNN, cuBLAS and NCCL, which allocate outside torch.
        raise RetryBatchException from None

    def _undo(self) -> bool:
        """Returns whether all is as it was before the try."""
        if any(version(t) != before for t, before in (*self._versions, *self._earlier.values())):
            return False
        self._drop_gradients()
        if (snapshot := self._snapshots.get(self.run.training)) is not None:
            snapshot.restore()
        rng.set_global_state(self._rng_state, self.run.device)
        return True

    def _drop_gradients(self) -> None:
        if self._aside is not None:
            self._aside.drop()
        for p in self._params:
            p.grad = self._earlier[p][0] if p in self._earlier else None


@torch.inference_mode(False)
def _drop_failed_backward() -> None:
    """It may have left nodes, with their activations, in this thread's queue. The next pass drops them."""
    torch.zeros((), device="cpu", requires_grad=True).backward()  # type: ignore[no-untyped-call]


def _stateful_modules(run: Run) -> list[nn.Module]:
    """Outside training, only the user's own modules are taken to write anything."""
    modules = [m for part in (run.model, run.loss_func) if isinstance(part, nn.Module) for m in all_modules(part)]
    if run.training:
        return [m for m in modules if not is_stock(m) or own_buffers(m)]
    users = set(filter(is_users, set(map(type, modules))))
    return [m for m in modules if type(m) in users]

"""Average the gradients over the ranks.

DistributedDataParallel (DDP) does it during the backward pass, if that pass is the whole of a step. It wraps the
trained parameters rather than the model, and is called with the loss. The forward pass therefore runs no collectives,
and up to the backward pass a rank is free to cancel, to fail or to change its pins.
Any other step all-reduces the summed gradients afterwards, once.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from learnkit._utils.collectives import Group
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import is_reentrant_checkpoint
from learnkit.engine.events import Run
from learnkit.state.gradients import graph_nodes

BUCKET = 2**23  # Elements in one all-reduce or broadcast.


class _Parameters(nn.ParameterList):
    def __call__(self, loss: Tensor) -> Tensor:
        return loss


class _Accumulators(torch.autograd.Function):
    """Its `grad_fn.next_functions` are the nodes that accumulate the parameters' gradients, where DDP has its hooks."""

    @staticmethod
    def forward(ctx: Any, *params: Tensor) -> Tensor:
        return torch.empty(0, device="cpu")


class Averager:
    def __init__(self, run: Run, group: Group) -> None:
        self.run, self.group = run, group
        self.ddp: DistributedDataParallel | None = None
        self.params: list[Tensor] = []
        self.accumulators: Any = None
        plain = all(isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p) for p in params_of(run.opt))
        self.suits_ddp = plain and all(map(_suits_ddp, run.model.modules()))

    def can_overlap(self) -> tuple[bool, bool]:
        """Whether DDP can average the gradients of `run.loss` on this rank, and whether it must be made anew first."""
        params = params_of(self.run.opt)
        if not self.suits_ddp or any(p.grad is not None for p in params):
            return False, False
        # A parameter gets a new node when it is unfrozen, or was cast for a while. DDP would not notice.
        is_stale = self.ddp is None or _accumulators(params) != self.accumulators
        if is_stale or self.run.iter == 0:  # Reentrant checkpointing may hand DDP a gradient twice.
            self.suits_ddp = not any(map(is_reentrant_checkpoint, graph_nodes(self.run.loss)))
        return self.suits_ddp, is_stale

    def wrap(self) -> bool:
        """Make DDP anew, if every rank trains the same parameters in the same dtypes."""
        trained = dict.fromkeys(self.run.params)
        every = dict.fromkeys((*self.run.model.parameters(), *params_of(self.run.opt)))
        layouts = self.group.gather([(i, p.dtype, p.stride()) for i, p in enumerate(every) if p in trained])
        if not trained or any(layout != layouts[0] for layout in layouts):
            return False
        self.ddp = None  # Its buckets are as large as the gradients.
        self.params, self.accumulators = [p for p in every if p in trained], _accumulators(params_of(self.run.opt))
        self.ddp = DistributedDataParallel(_Parameters(self.params), init_sync=False)
        # It sorts its buckets after its first pass, which changes the rounding. A resumed fit must not show that.
        self.ddp(self.params[0])
        _backward_zeros(self.params)
        for p in self.params:
            p.grad = None
        return True

    def average_during(self, backward: Callable[[], None]) -> None:
        assert self.ddp is not None
        ddp, self.ddp = self.ddp, None  # It is not used again after an error.
        ddp(self.run.loss)
        try:
            backward()
        except Exception:
            self._finish_pass()
            raise
        self._finish_pass()
        self.ddp = ddp

    def _finish_pass(self) -> None:
        """The other ranks wait for all of this one's gradients. A parameter that has one on no rank keeps none."""
        missed = [p.grad is None for p in self.params]
        missed_everywhere = self.group.start_all(missed)
        if any(missed):
            _backward_zeros([p for p in self.params if p.grad is None])
            for p, is_unused in zip(self.params, missed_everywhere(), strict=True):
                p.grad = None if is_unused else p.grad

    @torch.no_grad()
    def average(self) -> None:
        """After the backward pass. A parameter that has a gradient on no rank keeps none."""
        params = params_of(self.run.opt)
        has_dense = [p.grad is not None and p.grad.layout == torch.strided for p in params]
        counts = self.group.total([*has_dense, *(p.grad is not None for p in params)], "the gradients")
        dense = []
        for p, n_dense, n_gradients in zip(params, counts, counts[len(params) :], strict=False):
            if n_dense:
                if p.grad is None or p.grad.layout != torch.strided:
                    p.grad = torch.zeros_like(p) if p.grad is None else torch.zeros_like(p).add_(p.grad)
                dense.append(p.grad)
            elif n_gradients:  # NCCL has no sparse all-reduce.
                first, *rest = (grad for grad in self.group.gather(p.grad) if grad is not None)
                p.grad = (sum(rest, first) / self.group.size).coalesce().to(p.device)
        for flat in flattened(dense, self.run.device):
            dist.all_reduce(flat.div_(self.group.size))


def _suits_ddp(module: nn.Module) -> bool:
    """SyncBatchNorm's collectives would interleave with DDP's in another order on a rank that misses a parameter."""
    is_sparse = isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    return not is_sparse and not isinstance(module, nn.SyncBatchNorm)


def _accumulators(params: list[Tensor]) -> Any:
    output = _Accumulators.apply(*params)  # On torch 2.11 its node is only usable while it lives.
    return output.grad_fn and output.grad_fn.next_functions


def _backward_zeros(params: list[Tensor]) -> None:
    """Through views, so that the last parameter is reached first, as in a model."""
    torch.autograd.backward([p.view_as(p) for p in params], [p.new_zeros(()).expand_as(p) for p in params])


def buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The tensors in their order, in groups of at most `BUCKET` elements or of one tensor."""
    found: list[list[Tensor]] = []
    room = -1
    for t in tensors:
        if t.numel() > room:
            found.append([])
            room = BUCKET
        found[-1].append(t)
        room -= t.numel()
    return found


def flattened(tensors: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yields the tensors joined into a few flat ones on `device`, and copies back what is done to those."""
    for dtype in dict.fromkeys(t.dtype for t in tensors):
        for bucket in buckets(t for t in tensors if t.dtype == dtype):
            flat = torch.cat([t.reshape(-1).to(device) for t in bucket])
            yield flat
            for t, part in zip(bucket, flat.split_with_sizes([t.numel() for t in bucket]), strict=True):
                t.copy_(part.view(t.shape))

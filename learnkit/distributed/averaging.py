"""Average the gradients over the ranks.

DistributedDataParallel does it during the backward pass, when that pass is the whole of a step and reaches the same
parameters everywhere. It wraps those parameters rather than the model, and is called with the loss. The forward pass
therefore runs no collectives, and up to the backward pass a rank is free to cancel, to fail or to change its pins.
Any other step all-reduces the summed gradients, once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from learnkit._utils.collectives import Group
from learnkit._utils.params import params_of
from learnkit._utils.torch_private import is_reentrant_checkpoint
from learnkit.engine.events import Run
from learnkit.precision.scaling.gradients import graph_nodes

BUCKET = 2**23  # Elements in one all-reduce or broadcast.

Leaves = dict[Any, Tensor]
"""The nodes of a graph that hand a gradient to a parameter, each with its parameter."""


def leaves_of(loss: Tensor) -> Leaves | None:
    """None if the graph does not show them all."""
    nodes = list(graph_nodes(loss))
    if any(map(is_reentrant_checkpoint, nodes)):
        return None
    return {node: node.variable for node in nodes if isinstance(getattr(node, "variable", None), nn.Parameter)}


class _Parameters(nn.ParameterList):
    def __call__(self, loss: Tensor) -> Tensor:
        return loss


class Averager:
    def __init__(self, run: Run, group: Group) -> None:
        self.run, self.group = run, group
        self.wrapper: DistributedDataParallel | None = None
        self.leaves: Leaves = {}
        self.sparse = any(isinstance(m, (nn.Embedding, nn.EmbeddingBag)) and m.sparse for m in run.model.modules())

    def wraps(self, leaves: Leaves) -> bool:
        return self.wrapper is not None and leaves.keys() == self.leaves.keys()

    def wrap(self, leaves: Leaves) -> bool:
        """Make the wrapper anew, if every process has reached the same parameters in the same dtypes."""
        model, trained = self.run.model, params_of(self.run.opt)
        known = set(trained)
        places = {p: i for i, p in enumerate(dict.fromkeys((*model.parameters(), *trained))) if p in known}
        params = sorted((p for p in leaves.values() if p in places), key=places.__getitem__)
        layouts = self.group.gather([(places[p], p.dtype, p.stride()) for p in params])
        if not params or any(layout != layouts[0] for layout in layouts):
            return False
        self.wrapper = None  # Its buckets are as large as the gradients.
        self.wrapper, self.leaves = DistributedDataParallel(_Parameters(params), init_sync=False), leaves
        # It sorts its buckets after its first pass, which changes the rounding. A resumed fit must not show that.
        self.wrapper(params[0])
        _backward_zeros(params)
        for p in params:
            p.grad = None
        return True

    def expect(self, loss: Tensor) -> None:
        """Average the gradients of the next backward pass as they come."""
        assert self.wrapper is not None
        self.wrapper(loss)

    def finish_failed_pass(self) -> None:
        """The others are waiting for the rest of this process's gradients."""
        assert self.wrapper is not None
        wrapper, self.wrapper = self.wrapper, None
        _backward_zeros([p for p in wrapper.parameters() if p.grad is None])

    @torch.no_grad()
    def average(self) -> None:
        """A parameter that has a gradient in no process keeps none."""
        params = params_of(self.run.opt)
        kinds = self.group.gather([p.grad is not None and (p.grad.layout != torch.strided) + 1 for p in params])
        dense = []
        for p, kind in zip(params, map(set, zip(*kinds, strict=True)), strict=True):
            if kind == {0}:
                continue
            if 1 not in kind:  # NCCL has no sparse all-reduce.
                first, *rest = (grad for grad in self.group.gather(p.grad) if grad is not None)
                p.grad = (sum(rest, first) / self.group.size).coalesce().to(p.device)
                continue
            if p.grad is None or p.grad.layout != torch.strided:
                p.grad = torch.zeros_like(p) if p.grad is None else torch.zeros_like(p).add_(p.grad)
            dense.append(p.grad)
        for flat in flattened(dense, self.run.device):
            dist.all_reduce(flat.div_(self.group.size))


def _backward_zeros(params: list[Tensor]) -> None:
    if params:  # Through views, so that the last parameter is reached first, as in a model.
        torch.autograd.backward([p.view_as(p) for p in params], [p.new_zeros(()).expand_as(p) for p in params])


def flattened(tensors: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Yields the tensors joined into a few flat ones on `device`, and copies back what is done to those."""
    buckets: dict[torch.dtype, list[list[Tensor]]] = defaultdict(lambda: [[]])
    sizes: dict[torch.dtype, int] = defaultdict(int)
    for t in tensors:
        if sizes[t.dtype] and sizes[t.dtype] + t.numel() > BUCKET:
            buckets[t.dtype].append([])
            sizes[t.dtype] = 0
        buckets[t.dtype][-1].append(t)
        sizes[t.dtype] += t.numel()
    for bucket in (bucket for of_dtype in buckets.values() for bucket in of_dtype):
        flat = torch.cat([t.reshape(-1).to(device) for t in bucket])
        yield flat
        for t, part in zip(bucket, flat.split_with_sizes([t.numel() for t in bucket]), strict=True):
            t.copy_(part.view(t.shape))

"""When `MixedPrecision` audits a run's batch, and how several processes agree on what they found."""

import math
from collections import ChainMap
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.collectives import ProcessError
from learnkit._utils.tree import tensors
from learnkit.distributed.batchnorm import on_own_rows
from learnkit.engine.events import RetryBatchException, Run, Signal
from learnkit.engine.loss_call import compute_loss
from learnkit.precision.audit.search import Depth, Findings, announce, audit, largest_whole_number
from learnkit.precision.audit.trace import Job, is_out_of_memory
from learnkit.precision.convert import Record, record
from learnkit.precision.pins import pins_of, set_pins
from learnkit.state.snapshot import Snapshot


class Auditor:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.masks = False  # The model's output holds -inf in fp32 too.
        self.agreed_at = -1  # `Record.installs` when the processes last compared their pins.

    def look(self, run: Run, depth: Depth) -> Findings:
        loss_func = run.loss_func
        loss = None if loss_func is None else lambda pred, yb: compute_loss(loss_func, pred, yb)
        others = (loss_func,) if isinstance(loss_func, nn.Module) else ()
        job = Job(run.model, lambda xb, yb: run.call(run.model, xb, yb), loss, run.training, others)
        with on_own_rows(run.model):
            return audit(job, (run.xb, run.yb), depth)

    def before_inference(self, run: Run) -> None:
        root = record(run.model)
        # A batch that is broken in fp32 too shows nothing, so then the next is audited as well.
        if not (is_due(root.inferred) and self.look(run, "glance").broken):
            root.inferred += 1

    def rescue(self, run: Run, error: Exception, before: Snapshot) -> None:
        """Have the batch run again if pins mend what raised."""
        if not isinstance(error, (Signal, ProcessError)) and not is_out_of_memory(error):
            before.restore()
            if self.look(run, "whole").pinned:
                raise RetryBatchException from None

    def check_predictions(self, run: Run, input_peaks: list[Tensor], before: Snapshot) -> None:
        ends = extremes(run.pred, run.device)
        values = torch.stack([*ends, *input_peaks]).tolist() if ends or input_peaks else []
        odd = [v for v in values[: len(ends)] if not math.isfinite(v) and not (v < 0 and self.masks)]
        if odd or any(largest_whole_number(self.dtype) < abs(v) for v in values[len(ends) :]):
            after = Snapshot(run.model.modules())
            after.take()
            before.restore()
            if self.look(run, "whole").pinned:
                raise RetryBatchException
            after.restore()
            self.masks |= bool(odd) and all(v < 0 for v in odd)

    def agree(self, run: Run, own: Findings) -> Findings:
        """Give every process the pins that any has, and make one finding of theirs."""
        if run.world.size == 1:
            return own
        root, before = record(run.model), pins_of(run.model)
        found, pins, inferred = zip(*run.world.gather((own, before, root.inferred)), strict=True)
        joined = dict(ChainMap(*pins))
        set_pins(run.model, joined)
        announce(run.model, {name: reason for name, reason in joined.items() if name not in before})
        root.inferred, self.agreed_at = max(inferred), Record.installs
        return Findings(
            dict(ChainMap(*(theirs.pinned for theirs in found))),
            min((theirs.scale for theirs in found if theirs.scale is not None), default=None),
            next((theirs.broken for theirs in found if theirs.broken), None),
        )


def is_due(batches: int) -> bool:
    """Activations grow fastest early on."""
    return batches in (100, 1000) or batches % 2000 == 0


def extremes(tree: Any, device: torch.device) -> list[Tensor]:
    """The least and the greatest value of each dense float tensor, NaN if it holds one."""
    floats = [t for t in tensors(tree) if t.is_floating_point() and t.layout == torch.strided and not t.is_nested]
    return [end.to(device) for t in floats if t.numel() for end in torch.aminmax(t.detach())]

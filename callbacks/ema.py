"""Validate and predict with a moving average of the weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import lerp_each
from learnkit.engine.events import Callback, Run
from learnkit.precision.convert import exact_weights
from learnkit.swap import Swap, buffer_places, named_masters


class EMA(Callback):
    """Keep an exponential moving average of the trained weights and of the buffers, in fp32.

    On the Learner, it serves validation, prediction and export, while the model keeps the weights that training goes
    on from. Passed to one fit, it leaves the average in the model. Loading or editing the weights starts it anew.

    warmup: use a lower decay early on, so that the average soon forgets the untrained weights.
    """

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay is the share of the average that a step keeps, from 0 to below 1, not {decay}.")
        self.decay, self.warmup = decay, warmup
        self.average: dict[str, Tensor] = {}  # By the names in the model's state_dict.
        self.updates = 0
        self._follows: dict[str, int] = {}  # Checksums of the weights that the average was left with.
        self._training: Run | None = None
        self._swap: Swap | None = None
        self._fitting = self._swapped = False

    def around_run(self, run: Run) -> Iterator[None]:
        if not run.fitting or run.trial:
            yield
            return
        try:
            self._forget_if_edited(run.model)
            self._fitting = True
            self._track(run)
            yield
        finally:
            self._fitting, self._swap = False, None
        if any(self is cb for cb in run.guests):
            self._leave_in(run.model)

    def around_phase(self, run: Run) -> Iterator[None]:
        if not run.training or run.trial:
            yield
            return
        try:
            self._training = run
            self._track(run)
            yield
        finally:
            self._training, self._swap, self._follows = None, None, self._checksums(run.model)
        if run.world.size > 1:
            own = {name: self.average[name].cpu() for name in self._buffers}
            self.average |= {name: value.to(run.device) for name, value in run.world.gather(own)[0].items()}

    @torch.no_grad()
    def after_step(self, run: Run) -> None:
        if run.trial:
            return
        self.updates, self._swap = self.updates + 1, None
        decay = min(self.decay, self.updates / (self.updates + 9)) if self.warmup else self.decay
        # A master that has had no gradient yet may be waiting in host memory.
        pairs = [(self.average[name], p) for name, p in self._params.items() if p.device == self.average[name].device]
        for name, (table, key) in self._buffers.items():
            if (buffer := table[key]) is not None:
                if buffer.shape != self.average[name].shape:
                    self.average[name] = buffer.detach().clone()
                pairs.append((self.average[name], buffer.to(self.average[name].dtype)))
        lerp_each([average for average, _ in pairs], [now for _, now in pairs], 1 - decay)

    def around_inference(self, run: Run) -> Iterator[None]:
        if self._swapped or not self.average:  # A callback may predict in mid-validation.
            yield
            return
        if self._swap is None or not self._swap.suits(run.model):
            self._forget_if_edited(run.model)
            self._swap = Swap(run.model, self._usable(run.model))
        try:
            self._swapped = True
            with self._swap():
                yield
        finally:
            self._swapped = False

    def state_dict(self) -> dict[str, Any]:
        follows = self._follows if self._training is None else self._checksums(self._training.model)
        return {"average": dict(self.average), "updates": self.updates, "follows": follows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.average = {name: value.clone() for name, value in state["average"].items()}
        self.updates, self._follows, self._swap = state["updates"], dict(state["follows"]), None
        if self._training is not None:
            self._track(self._training)

    def _track(self, run: Run) -> None:
        """Average what is being trained now. What has no average yet starts from its value."""
        masters = named_masters(run.model).items()
        self._params = {name: p for name, p in masters if p.requires_grad and p.layout == torch.strided}
        saved = run.model.state_dict().keys()
        places = buffer_places(run.model).items()
        self._buffers = {name: (table, key) for name, (table, key) in places if name in saved and _smooth(table[key])}
        now = self._params | {name: table[key] for name, (table, key) in self._buffers.items()}
        old = {name: value for name, value in self.average.items() if name in now and value.shape == now[name].shape}
        self.average = {
            name: old[name].to(run.device) if name in old else value.detach().to(run.device, copy=True)
            for name, value in now.items()
        }
        self._follows, self._swap = self._checksums(run.model), None

    def _usable(self, model: nn.Module) -> dict[str, Tensor]:
        """The average. A buffer that holds infinities, such as a mask, has none and stays as it is."""
        values = dict(self.average)
        for name, buffer in model.named_buffers():
            if (average := values.pop(name, None)) is not None and average.shape == buffer.shape:
                values[name] = average.to(buffer).where(average.to(buffer).isfinite(), buffer)
        return values

    def _checksums(self, model: nn.Module) -> dict[str, int]:
        """Sums of the bits, which are the same on every device."""
        found = {name: p for name, p in named_masters(model).items() if name in self.average}
        return {name: int(p.detach().flatten().view(torch.int32).sum()) for name, p in found.items()}

    def _forget_if_edited(self, model: nn.Module) -> None:
        if not self._fitting and self._follows != self._checksums(model):
            self.average, self.updates, self._follows = {}, 0, {}

    def _leave_in(self, model: nn.Module) -> None:
        self._forget_if_edited(model)
        values = self._usable(model)
        with exact_weights(model), torch.no_grad():
            for name, t in (*model.named_parameters(), *model.named_buffers()):
                if name in values:
                    t.copy_(values[name])
        self._follows = self._checksums(model)


def _smooth(buffer: Tensor) -> bool:
    return buffer.is_floating_point() and buffer.layout == torch.strided

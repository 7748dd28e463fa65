"""Validate and predict with a moving average of the weights."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils import shards
from learnkit._utils.torch_private import all_modules, lerp_each, own_buffers
from learnkit._utils.tree import HALVES
from learnkit.engine.events import Callback, Run
from learnkit.precision import masters
from learnkit.precision.device_rules import keep_flat
from learnkit.precision.switch import install
from learnkit.state.checksum import checksum
from learnkit.state.snapshot import Snapshot
from learnkit.state.spectral import fitting_vectors

_STATISTICS = ("running_mean", "running_var")


class EMA(Callback):
    """Keep an exponential moving average of the trained weights and of norm layers' running statistics, in fp32.

    Other buffers, such as masks, queues and codebooks, are used as they are. Spectral norm's vectors are recomputed
    for the averaged weights.

    On the Learner, the average is used for validation, prediction and export, and the model keeps the trained weights.
    Passed to one fit, it leaves the average in the model. Loading or editing the weights resets the average.

    warmup: use a lower decay early on, so that the initial weights fade quickly.
    """

    predictable = in_run_signature = True

    def __init__(self, decay: float = 0.999, warmup: bool = True) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"decay is the share of the average that a step keeps, from 0 to below 1, not {decay}.")
        self.decay, self.warmup = decay, warmup
        self.average: dict[str, Tensor] = {}  # By the names in the model's state_dict.
        self.updates = 0
        self._updates_of: dict[str, int] = {}  # For each optimizer that a step names.
        self._follows: dict[str, int] = {}  # Checksums of the weights at the average's last update.
        self._training: Run | None = None
        self._last_seen: dict[str, int] | None = None  # Checksums of the half copies at the last check for edits.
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
            self._fitting, self._last_seen = False, None

    def around_phase(self, run: Run) -> Iterator[None]:
        if not run.training or run.trial:
            yield
            return
        try:
            self._training = run
            self._track(run)
            yield
        finally:
            self._training, self._follows = None, self._checksums(run.model)
        if run.world.size > 1:
            statistics = {name: self.average[name].cpu() for name in self._buffers}
            self.average |= {name: value.to(run.device) for name, value in run.world.gather(statistics)[0].items()}

    @torch.no_grad()
    def after_step(self, run: Run) -> None:
        if run.trial:
            return
        if any(p.requires_grad for p in self._frozen):
            self._track(run)
        n = self.updates = self.updates + 1
        params, idle = self._params, set[str]()
        if run.opt_name:  # The layers of the other optimizers have not moved.
            n = self._updates_of[run.opt_name] = self._updates_of.get(run.opt_name, 0) + 1
            stepped = set(run.params)
            params = {name: p for name, p in params.items() if p in stepped}
            idle = {name.rpartition(".")[0] for name in self._params.keys() - params}
        decay = min(self.decay, n / (n + 9)) if self.warmup else self.decay
        pairs = [(self.average[name], p) for name, p in params.items()]
        for name, (table, key) in self._buffers.items():
            if (buffer := table[key]) is not None and name.rpartition(".")[0] not in idle:
                if buffer.shape != self.average[name].shape:
                    self.average[name] = buffer.detach().clone()
                pairs.append((self.average[name], buffer.to(self.average[name].dtype)))
        averages, values = ([shards.local(pair[side]) for pair in pairs] for side in (0, 1))
        lerp_each(averages, values, 1 - decay)

    def around_inference(self, run: Run) -> Iterator[None]:
        if self._swapped or not self.average:  # A callback may predict in mid-validation.
            yield
            return
        model = run.model
        self._forget_if_edited(model)
        values, buffers, snapshot = self._usable(model), _buffer_places(model), Snapshot()
        try:
            self._swapped = True
            for name, p in model.named_parameters():
                if name in values:
                    snapshot.add_parameter(p, values=shards.is_shard(p))  # FSDP2 holds on to a shard's memory.
                    (masters.assign if shards.is_shard(p) else masters.swap_in)(p, values[name])
            for name in buffers.keys() & values.keys():
                table, key = buffers[name]
                snapshot.add_object(table, values=False)
                table[key] = values[name]
            for module in all_modules(model):
                keep_flat(module)
            yield
        finally:
            self._swapped = False
            snapshot.restore()
            install(model)  # An audit may have pinned some of these weights meanwhile.

    def leave_learner(self, run: Run) -> None:
        if run.trial:
            return
        self._forget_if_edited(run.model)
        values = self._usable(run.model)
        for name, t in (*run.model.named_parameters(), *run.model.named_buffers()):
            if name in values:
                masters.assign(t, values[name])
        self._follows = self._checksums(run.model)

    def state_dict(self) -> dict[str, Any]:
        follows = self._follows if self._training is None else self._checksums(self._training.model)
        counts = {"updates": self.updates, "updates_of": dict(self._updates_of)}
        return {"average": dict(self.average), **counts, "follows": follows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.average = {name: value.clone() for name, value in state["average"].items()}
        self.updates, self._follows, self._last_seen = state["updates"], dict(state["follows"]), None
        self._updates_of = dict(state.get("updates_of", {}))
        if self._training is not None:
            self._track(self._training)

    def _track(self, run: Run) -> None:
        """Choose the tensors to average. One that has no average yet starts from its current value."""
        install(run.model)  # A weight that arrived in half may have been unfrozen.
        params = {name: p for name, p in run.model.named_parameters() if p.layout == torch.strided}
        kept = self.average if run.custom_step else ()  # A GAN may freeze each network in turn.
        self._params = {name: p for name, p in params.items() if p.requires_grad or name in kept}
        self._frozen = [p for name, p in params.items() if name not in self._params]
        saved = run.model.state_dict().keys()
        places = _buffer_places(run.model).items()
        self._buffers = {name: (table, key) for name, (table, key) in places if name in saved and key in _STATISTICS}
        now = self._params | {name: table[key] for name, (table, key) in self._buffers.items()}
        old = {name: value for name, value in self.average.items() if name in now and value.shape == now[name].shape}
        self.average = {
            name: shards.like(old[name], value).to(run.device)
            if name in old
            else value.detach().to(run.device, copy=True)
            for name, value in now.items()
        }
        self._follows = self._checksums(run.model)

    def _usable(self, model: nn.Module) -> dict[str, Tensor]:
        """The averages that fit the model, and spectral norm's vectors for them."""
        statistics = {name: t for name, t in model.named_buffers() if name.rpartition(".")[2] in _STATISTICS}
        current: dict[str, Tensor] = dict(model.named_parameters()) | statistics
        values = {
            name: shards.like(value, current[name])
            for name, value in self.average.items()
            if name in current and value.shape == current[name].shape
        }
        values |= {name: values[name].to(t, copy=True) for name, t in statistics.items() if name in values}
        vectors = fitting_vectors(model, {current[name]: value for name, value in values.items()})
        return values | {name: vectors[t] for name, t in model.named_buffers() if t in vectors}

    def _checksums(self, model: nn.Module) -> dict[str, int]:
        exact = ((name, masters.exact_values(p)) for name, p in model.named_parameters() if name in self.average)
        return {name: checksum(t.float() if t.dtype in HALVES else t) for name, t in exact}

    def _forget_if_edited(self, model: nn.Module) -> None:
        if self._fitting:
            return
        # The half copies are quicker to read than their masters, and show any edit since the last check.
        seen = {name: checksum(p) for name, p in model.named_parameters() if name in self.average}
        if seen not in (self._follows, self._last_seen) and self._follows != self._checksums(model):
            self.average, self.updates, self._updates_of, self._follows = {}, 0, {}, {}
        self._last_seen = seen


def _buffer_places(model: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """For each buffer, the dict that holds it and its key, since a model may replace the tensor."""
    return {
        f"{prefix}.{key}".removeprefix("."): (own_buffers(module), key)
        for prefix, module in model.named_modules()
        for key, _ in module.named_buffers(recurse=False)
    }

"""The policy of fp16 and bf16 for batches that do not train. A fit's builds on it."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from learnkit._utils.asserts import AssertGuard
from learnkit.precision.audit.inference import InferenceChecks
from learnkit.precision.audit.search import Findings
from learnkit.precision.audit.trace import Batch
from learnkit.precision.autocast import half_forward, half_scope
from learnkit.precision.record import DTYPES, WeightMode, record
from learnkit.precision.switch import precision_of, set_precision, weight_mode
from learnkit.precision.training.policy import CallModel, Jobs, Policy
from learnkit.precision.training.ranks import Collectives, Ranks
from learnkit.precision.training.settings import HalfSettings
from learnkit.state.modules import device_of


@dataclass(eq=False)
class HalfPolicy(Policy):
    """The switch for the length of a call, autocast, and the audit of batches that do not train."""

    settings: HalfSettings
    model: nn.Module
    modules: list[nn.Module]  # All that a pass may change, so the loss's too.
    world: Collectives
    asserts: AssertGuard | None  # Holds what the passes would have tripped a device-side assert with. None off CUDA.
    direct_calls: bool  # The step calls the model or its parts itself, and not through `forward`.

    def __post_init__(self) -> None:
        self.root, self.device, self.ranks = record(self.model), device_of(self.model), Ranks(self.model, self.world)
        self._inference = InferenceChecks(self.modules)
        self._check_output: Callable[[Any], None] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        # A custom step may compute with the weights outside any `forward`.
        masters = weight_mode(self.model, WeightMode.MASTER) if self.direct_calls else nullcontext()
        with self._switched(has_backward=self.direct_calls), masters:
            yield

    @contextmanager
    def _switched(self, has_backward: bool) -> Iterator[None]:
        model, settings = self.model, self.settings
        with ExitStack() as stack:
            if (before := precision_of(model)) != settings.precision:
                stack.enter_context(self.root.lock.writing())
                stack.callback(set_precision, model, before)
                settings.switch(model)
            with half_scope(model, self.device.type, DTYPES[settings.precision], has_backward):
                yield

    @contextmanager
    def inferring(self, jobs: Jobs, batch: Batch) -> Iterator[None]:
        job = next(jobs(routine=True))
        watch = self._inference.watched(job, batch) if self.settings.audit else nullcontext(None)
        try:
            with watch as self._check_output:
                yield
        finally:
            self._check_output = None

    def scale(self, optimizer: str) -> float:
        return self.settings.scalers[optimizer].scale

    def forward(self, call: CallModel, net: Any, xb: tuple[Any, ...], yb: tuple[Any, ...]) -> Any:
        return half_forward(self.model, self.device.type, partial(call, net, yb=yb), xb)

    def check_output(self, output: Any) -> None:
        if self._check_output is not None:
            tripped = None if self.asserts is None else self.asserts.tripped()
            self._check_output(output if tripped is None else (output, torch.where(tripped, math.nan, 0.0)))

    def after_phase(self, training: bool, batches: int) -> None:
        if not training:
            self._inference = InferenceChecks(self.modules)
            self.ranks.agree(Findings())  # Each rank has audited its own batches.

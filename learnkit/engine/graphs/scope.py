"""The CUDA graphs of one call of the Learner."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from learnkit._utils import memory
from learnkit._utils.origin import is_from, is_known
from learnkit._utils.torch_private import all_modules, is_compiled, route_call, step_hooks
from learnkit.engine.events import IN_A_BATCH, Run, half_settings, hook_table
from learnkit.engine.graphs.capture import Pool
from learnkit.engine.graphs.frozen import Hooked, has_hook
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.subtree import Context, Subtree
from learnkit.engine.optim.optimizers import parts_of
from learnkit.precision.pins import Selector, select
from learnkit.state.modules import has_forward

FEWEST_MODULES = 5  # A replay takes about as long as this many eager layers.
FEWEST_BATCHES = 8  # A pass that does not train needs this many to pay for its capture.

CudaGraphs = bool | Selector | Iterable[Selector] | None


def vouched_modules(model: nn.Module, cuda_graphs: CudaGraphs) -> set[nn.Module]:
    """Those whose code the user has declared fit to be replayed."""
    if cuda_graphs is None or isinstance(cuda_graphs, bool):
        return set(all_modules(model) if cuda_graphs else ())
    modules = dict(model.named_modules())
    return {modules[name] for name in select(model, cuda_graphs, "cuda_graphs")}


def _runs_users_code(run: Run) -> bool:
    """Between two batches of a phase. If not, nothing but a weight or a pin can change there."""
    table = hook_table(run.cbs)
    acting: list[Any] = [part for event in IN_A_BATCH for pair in table[event] for part in pair]
    acting += [cb.wrap_batch_reader for cb in run.cbs]
    code: list[Any] = [*set(map(type, all_modules(run.model))), *run.dl.tfms, run.loss_func, run.custom_step]
    if run.fitting:
        code += [part for opt in parts_of(run.opt) for part in (opt, *step_hooks(opt))]
    is_library = all(map(is_known, code)) and all(is_from("learnkit", part) for part in acting)
    return run.dl.source.is_stream or not is_library


class Graphs:
    """Inside a `with` block on it, the outermost modules that are called and can be replayed are.

    Each module that is large enough gets a `Subtree`. One that is refused passes its calls on to those inside it.
    """

    def __init__(self, run: Run, guard: ReplayGuard, cuda_graphs: CudaGraphs) -> None:
        self.run = run
        widened = run.model if half_settings(run.cbs) and run.custom_step is None else None
        self.context = Context(run.model, run.device, guard, vouched_modules(run.model, cuda_graphs), widened)
        self.phases: dict[bool, list[Subtree]] = {}  # By whether they train.
        self.covered: set[nn.Module] = set()  # The modules of the subtrees that are in use.
        self._pools: dict[nn.Module, Pool] = defaultdict(Pool)
        self._routed: list[Subtree] = []
        self._depth = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        memory.caches.add(self)
        try:
            yield
        finally:
            memory.caches.discard(self)
            self.context.drop_graphs()

    def release(self) -> bool:
        """Go on eagerly. A batch under way may hold graphs that were dropped before."""
        memory.caches.discard(self)
        self.context.lacks_memory, self.run.is_quiet = True, False
        self.context.drop_graphs()
        return self.context.has_captured

    def before_phase(self) -> None:
        context, training = self.context, self.run.training
        context.trains, context.is_outdated, self.run.is_quiet = training, True, False
        context.runs_users_code = _runs_users_code(self.run)
        if training not in self.phases:
            self.phases[training] = [Subtree(name, m, context, self._pools[m]) for name, m in _candidates(context)]
        for subtree in self.phases[training]:
            subtree.is_checked = False
            if isinstance(subtree.refusal, Hooked) and not has_hook(subtree.module):
                subtree.refusal = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self.context.thread = threading.get_ident()
            for subtree in self._routed if not self.context.is_outdated else self._update():
                route_call(subtree.module, subtree)

    def __exit__(self, *exc_info: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.context.thread = None
            for subtree in self._routed:
                route_call(subtree.module, subtree.inner)

    def _update(self) -> list[Subtree]:
        """Route calls only to the subtrees that may be replayed."""
        context, subtrees = self.context, self.phases[self.context.trains]
        used = [all_modules(subtree.module) for subtree in subtrees if subtree.in_use]
        inside = {module for modules in used for module in modules[1:]}
        self.covered.clear()
        self.covered.update(module for modules in used for module in modules)
        self._routed = [subtree for subtree in subtrees if not (subtree.refusal or subtree.module in inside)]
        for subtree in subtrees:
            if subtree.module in inside:
                subtree.in_use = False
                subtree.drop_graphs()
        context.runs_users_code |= any(subtree.refusal for subtree in subtrees)  # Eager code may change its children.
        context.is_outdated, self.run.is_quiet = False, bool(used) and not context.runs_users_code
        return self._routed


def _candidates(context: Context) -> list[tuple[str, nn.Module]]:
    """The modules that are large enough or were vouched for, parents first. Compiled code has none inside it."""
    found: dict[nn.Module, str] = {}

    def visit(name: str, module: nn.Module, parent: nn.Module | None) -> None:
        is_named = module in context.vouched and parent not in context.vouched
        if module in found or not (is_named or len(all_modules(module)) >= FEWEST_MODULES):
            return
        if has_forward(module):
            found[module] = name
        for key, child in () if is_compiled(module) else module.named_children():
            visit(f"{name}.{key}".lstrip("."), child, module)

    visit("", context.model, None)
    return [(name, module) for module, name in found.items()]

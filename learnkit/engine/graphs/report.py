"""Tell the user what is replayed, and why the rest is not."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from learnkit._utils.notices import say
from learnkit._utils.torch_private import all_modules
from learnkit._utils.tree import tensors
from learnkit.engine.events import Run
from learnkit.engine.graphs import threads
from learnkit.engine.graphs.frozen import UnknownCode
from learnkit.engine.graphs.guard import ReplayGuard
from learnkit.engine.graphs.scope import FEWEST_MODULES, CudaGraphs, Graphs
from learnkit.engine.graphs.subtree import Subtree
from learnkit.precision.pins import describe
from learnkit.state.gradients import GradientsAside
from learnkit.state.snapshot import Snapshot, dry_run

MOST_REASONS = 4
MOST_TRIES = 20  # A module is captured in its fourth pass, and the ones inside it only once it is refused.
ADVICE = (
    "Learner(cuda_graphs=True) replays your own code too, which is often much faster. Your forward must then depend "
    "only on its arguments and the model, and on no global, counter or clock."
)

_advised: WeakSet[nn.Module] = WeakSet()


def report(graphs: Graphs) -> list[str]:
    """A sentence on what training replays, and one for each reason why something is eager."""
    if graphs.context.lacks_memory:
        return ["CUDA graphs are off, since they would leave too little memory free."]
    subtrees = [subtree for subtree in graphs.phases[True] if subtree.in_use or subtree.refusal]
    if not subtrees:
        return [f"CUDA graphs replay nothing, since no module that is called holds {FEWEST_MODULES - 1} layers."]
    replayed = [subtree for subtree in subtrees if subtree.in_use and subtree.replays and not subtree.obstacle]
    share = _share(graphs, replayed)
    lines = [f"CUDA graphs replay {_names(replayed)}" + (f": {share:.0%} of the layers." if 0 < share < 1 else ".")]
    outermost: dict[str, str] = {}
    for subtree in subtrees:
        if subtree not in replayed:
            outermost.setdefault(
                str(subtree.refusal or subtree.obstacle or "has had no shape often enough"), subtree.name
            )
    for reason, name in list(outermost.items())[:MOST_REASONS]:
        lines.append(f"{describe(graphs.context.model, name)} is eager, since it {reason}.")
    return [*lines, ADVICE] if any(isinstance(subtree.refusal, UnknownCode) for subtree in subtrees) else lines


def preview(run: Run, cuda_graphs: CudaGraphs, forward: Callable[[], Any]) -> list[str]:
    """The report for a fit that has not run: from as many passes as it takes to capture all that can be."""
    if cuda_graphs is False:
        return ["CUDA graphs are off."]
    run.dl, run.training, guard = run.dls.train, True, ReplayGuard()
    graphs = Graphs(run, guard, cuda_graphs)
    with (
        threads.in_a_call(),
        Snapshot(on_host=True).add_model(run.model),
        dry_run(run.model),
        graphs.running(),
        ExitStack() as stack,
    ):
        stack.callback(GradientsAside(run.model.parameters()).drop)
        graphs.before_phase()
        for _ in range(MOST_TRIES):
            with torch.enable_grad(), guard, graphs:
                outputs = [y.sum() for y in tensors(forward()) if y.requires_grad and y.is_floating_point()]
            with suppress(RuntimeError):  # A fit will show the error.
                torch.autograd.backward(outputs)
            is_settled = all(subtree.graphs for subtree in graphs.phases[True] if subtree.in_use)
            if graphs.context.lacks_memory or (is_settled and not graphs.context.is_outdated):
                break
    return report(graphs)


def advise(graphs: Graphs) -> None:
    """Once for each model, if the user's own code keeps most of it eager."""
    model, subtrees = graphs.context.model, graphs.phases[True]
    own = [subtree for subtree in subtrees if isinstance(subtree.refusal, UnknownCode)]
    if own and model not in _advised and not graphs.context.vouched:
        _advised.add(model)
        if _share(graphs, [subtree for subtree in subtrees if subtree.in_use]) < 0.5:
            say(f"{type(own[0].module).__name__} runs eagerly. {ADVICE}")


def _share(graphs: Graphs, subtrees: list[Subtree]) -> float:
    layers = {m for m in all_modules(graphs.context.model) if next(m.children(), None) is None}
    return len(layers.intersection(m for s in subtrees for m in all_modules(s.module))) / len(layers)


def _names(subtrees: list[Subtree]) -> str:
    by_class: dict[str, list[str]] = defaultdict(list)
    for subtree in subtrees:
        by_class[type(subtree.module).__name__].append(subtree.name)
    parts = [
        f"{len(names)} × {kind}" if len(names) > 1 else f"'{names[0]}' ({kind})" if names[0] else f"the whole {kind}"
        for kind, names in by_class.items()
    ]
    return ", ".join(parts) or "nothing"

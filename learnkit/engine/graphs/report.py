"""Tell the user what is replayed, and why the rest is not."""

from collections import defaultdict
from weakref import WeakSet

from torch import nn

from learnkit._utils.notices import say
from learnkit._utils.torch_private import all_modules
from learnkit.engine.graphs.frozen import UnknownCode
from learnkit.engine.graphs.scope import FEWEST_MODULES, Graphs
from learnkit.engine.graphs.subtree import NO_MEMORY, Subtree
from learnkit.precision.pins import describe

MOST_REASONS = 4

_advised: WeakSet[nn.Module] = WeakSet()


def report(graphs: Graphs) -> list[str]:
    """A sentence on what training replays, and one for each reason why something is eager."""
    subtrees = graphs.phases.get(True, [])
    replayed = [s for s in subtrees if s.in_use and s.replays and not s.obstacle]
    share = _share(graphs, replayed)
    lines = [f"CUDA graphs replay {_names(replayed)}" + (f": {share:.0%} of the layers." if share < 1 else ".")]
    if graphs.context.lacks_memory:
        return [f"CUDA graphs are off, since they {NO_MEMORY}."]
    eager: dict[str, list[Subtree]] = defaultdict(list)
    for subtree in subtrees:
        if subtree.refusal or (subtree.in_use and subtree not in replayed):
            eager[str(subtree.refusal or subtree.obstacle or "has had no shape often enough")].append(subtree)
    if not (replayed or eager):
        return [f"CUDA graphs replay nothing: the step calls no module with {FEWEST_MODULES - 1} layers or more."]
    for reason, (first, *_) in list(eager.items())[:MOST_REASONS]:
        lines.append(f"{describe(graphs.context.model, first.name)} is eager, since it {reason}.")
    if any(isinstance(subtree.refusal, UnknownCode) for subtree in subtrees):
        lines.append(ADVICE)
    return lines


ADVICE = (
    "Learner(cuda_graphs=True) replays your own code too, which is often much faster. Your forward must then depend "
    "only on its arguments and the model, and on no global, counter or clock."
)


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

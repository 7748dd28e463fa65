"""Score the heads of a model that has several targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from learnkit._utils.outputs import head_outputs, head_targets
from learnkit.metrics.kept_batches import Columns, Score, as_columns


@dataclass
class Head:
    """What is known of one head. `options` are those that a built-in class metric leaves unset."""

    name: str
    kind: str = "raw"
    vocab: Sequence[Any] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OnHead:
    metric: Any
    head: int | str


def on_head(metric: Any, head: int | str) -> OnHead:
    """Any metric, on the output and the target of one head, which is given by its position or its name.

    metrics=[on_head(accuracy, 0), on_head(mae, "price")]
    """
    if not (isinstance(head, str) or (type(head) is int and head >= 0)):
        raise ValueError(f"A head is given by its name, or by its position from 0, not by {head!r}.")
    return OnHead(metric, head)


class PerHead:
    """The part of a `Scorer` for one metric, made of a part for each head that it scores."""

    def __init__(self, name: str, parts: dict[int, Any], heads: Sequence[Head]) -> None:
        self.name, self.parts, self.heads = name, parts, heads

    def update(self, pred: Any, y: Any) -> None:
        if not self.parts:
            raise ValueError(f"{self.name} needs heads with names: pass target={{name: kind, ...}} to the DataLoaders.")
        pairs = list(zip(head_outputs(pred, [head.name for head in self.heads]), head_targets([y]), strict=False))
        if min(self.parts) >= len(pairs):
            raise ValueError(
                f"{self.name} scores head {self.heads[min(self.parts)].name}, but only {len(pairs)} of the model's "
                "outputs have a target."
            )
        for i, part in self.parts.items():
            if i < len(pairs):  # A further target with no output may be the rows' weights.
                part.update(*pairs[i])

    def state(self) -> Any:
        return {i: state for i, part in self.parts.items() if (state := part.state()) is not None}

    def scores(self, states: list[Any]) -> dict[str, Score]:
        scored = [i for i in self.parts if any(i in state for state in states)] or [min(self.parts)]
        found: dict[str, float] = {}
        for i in scored:
            score = self.parts[i].scores([state[i] for state in states if i in state])[self.name]
            head = self.heads[i]
            found |= as_columns(f"{self.name}_{head.name}" if scored[1:] else self.name, score, head.vocab)
        return {self.name: Columns(found)}

"""Find the heads and the losses in a model's output, whatever container holds them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor


@dataclasses.dataclass
class WithLoss:
    """In validation, the output of a model that gives its loss only in train mode, as a detector does."""

    loss: Any
    pred: Any


def without_loss(pred: Any) -> Any:
    return pred.pred if isinstance(pred, WithLoss) else pred


def is_hugging_face_style(pred: Any) -> bool:
    """Those outputs hold caches and hidden states beside the scores."""
    return isinstance(pred, Mapping) and dataclasses.is_dataclass(pred)


def entries(output: Any) -> dict[Any, Any]:
    """A container's entries, by name or else by position. Anything else is its own only entry."""
    if isinstance(output, Mapping):
        return dict(output)
    if dataclasses.is_dataclass(output):
        return {field.name: getattr(output, field.name, None) for field in dataclasses.fields(output)}
    if isinstance(output, (tuple, list)):
        return dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    return {0: output}


def head_outputs(pred: Any, names: Sequence[str] = ()) -> list[Tensor]:
    """The output of each head: by these names if `pred` has them all, and else its float tensors in order."""
    found = entries(without_loss(pred))
    if names and all(name in found for name in names):
        outputs = [found[name] for name in names]
    elif isinstance(found.get("logits"), (tuple, list, Mapping)):
        return head_outputs(found["logits"], names)
    else:
        outputs = [t for key, t in found.items() if isinstance(t, Tensor) and t.is_floating_point() and key != "loss"]
        with_rows = [t for t in outputs if t.ndim]
        # A scalar is a loss, unless `squeeze()` made it of a batch of one.
        squeezed = len(outputs) == len(names) and all(len(t) == 1 for t in with_rows)
        outputs = outputs if squeezed else with_rows or outputs
    return [t if t.ndim else t[None] for t in outputs]


def head_targets(yb: Sequence[Any]) -> Sequence[Any]:
    """The target of each head, whether the batch was `(x, y1, y2)` or `(x, (y1, y2))`."""
    return yb[0] if len(yb) == 1 and isinstance(yb[0], (tuple, list)) else yb


def head_index(head: int | str, names: Sequence[str]) -> int:
    """The position of a head that the user gave by position or by name."""
    if head not in (*names, *range(len(names))):
        raise ValueError(f"There is no head {head!r}. The heads are {', '.join(names)}; give a name or a position.")
    return head if isinstance(head, int) else names.index(head)

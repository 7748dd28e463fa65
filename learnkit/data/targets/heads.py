"""Several targets, each of its own kind, for a model with a head for each."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from learnkit._utils.outputs import head_index, head_outputs
from learnkit.data.targets.kinds import Target, as_vocab, kind_from_json
from learnkit.data.targets.losses import HeadsLoss
from learnkit.display.text import counted

Kinds = Target | Sequence[Target | None] | Mapping[str, Target | None]
"""What `target=` takes: one kind, or a list or dict with one for each target. None is inferred."""


class Heads(Target):
    """What `target=[Category(), Number()]` becomes. `heads[1]` and `heads["price"]` are the kinds.

    implied: the batch is `(x, (y1, y2))` under the user's own loss, and nobody said that those are heads.
    """

    kind = "heads"

    def __init__(self, kinds: Sequence[Target | None] | Mapping[str, Target | None], implied: bool = False) -> None:
        named = kinds if isinstance(kinds, Mapping) else dict(enumerate(kinds))
        self.names = [str(name) for name in named]
        self.kinds = [Target() if kind is None else kind for kind in named.values()]
        self.ignore_index, self.implied = -100, implied
        if not self.kinds or not all(isinstance(kind, Target) and not isinstance(kind, Heads) for kind in self.kinds):
            raise TypeError(f"target needs a kind for each target, such as [Category(), Number()], not {kinds!r}.")

    @classmethod
    def unknown(cls, n: int, vocab: list[Any] | None, implied: bool = False) -> "Heads":
        """`n` targets whose kinds are still to be inferred. `vocab` is the first one's."""
        return cls([Target(vocab if i == 0 else None) for i in range(n)], implied)

    @property
    def vocab(self) -> list[Any] | None:
        """That of the first target, which is also the one that `vocab=` names."""
        return self.kinds[0].vocab

    @vocab.setter
    def vocab(self, vocab: list[Any] | None) -> None:
        self.kinds = [copy.copy(self.kinds[0]), *self.kinds[1:]]
        self.kinds[0].vocab = vocab

    @property
    def is_known(self) -> bool:  # type: ignore[override]
        return all(type(kind) is not Target for kind in self.kinds)

    def with_kinds(self, kinds: Sequence[Target | None]) -> "Heads":
        return Heads(dict(zip(self.names, kinds, strict=True)), self.implied)

    def for_outputs(self, n: int) -> "Heads":
        """The kinds of a model's `n` outputs. Those that have no target are of no known kind."""
        named = list(zip(self.names, self.kinds, strict=True))[:n]
        return Heads(dict(named) | {str(i): Target() for i in range(len(named), n)})

    def check_count(self, ys: Any) -> None:
        """Raise unless `ys` holds a target for each kind."""
        n = len(ys) if isinstance(ys, (tuple, list)) else int(ys is not None)
        if n != len(self.kinds):
            raise ValueError(
                f"target= has {len(self.kinds)} kinds, but the data has {counted(n, 'target')}. Give one kind for "
                "each, and say with n_inp= how many of a batch's parts are inputs."
            )

    def loss(self, reduction: str = "mean") -> nn.Module:
        return HeadsLoss({name: kind.loss(reduction) for name, kind in zip(self.names, self.kinds, strict=True)})

    def losses_in(self, loss_func: Any) -> list[Any]:
        """Each head's own loss, or None where `loss_func` does not tell."""
        known = loss_func.losses if isinstance(loss_func, HeadsLoss) else []
        return [known[i] if i < len(known) else None for i in range(len(self.kinds))]

    def names_with(self, loss_func: Any) -> list[str]:
        """A `HeadsLoss` may name the heads that the data only numbers."""
        named = isinstance(loss_func, HeadsLoss) and len(loss_func.names) == len(self.names)
        return loss_func.names if named and self.names[0] == "0" else self.names

    def activate(self, pred: Any, loss_func: Any = None) -> Any:
        """A tuple in the targets' order. A lone output belongs to the first target, and is given as a tensor."""
        if callable(own := getattr(loss_func, "activation", None)):
            return own(pred)
        outputs = head_outputs(pred, self.names_with(loss_func))
        paired = zip(self.kinds, outputs, self.losses_in(loss_func), strict=False)
        found = [kind.activate(output, loss) for kind, output, loss in paired] + outputs[len(self.kinds) :]
        return found[0] if len(found) == 1 else tuple(found)

    def decode(self, probs: Any) -> tuple[Any, Any]:
        decoded, indices = zip(*(kind.decode(p) for kind, p in zip(self.kinds, probs, strict=True)), strict=True)
        return decoded, indices

    def encode(self, label: Any) -> tuple[Any, ...]:
        self.check_count(label)
        return tuple(kind.encode(part) for kind, part in zip(self.kinds, label, strict=True))

    def to_json(self) -> dict[str, Any]:
        kinds = [kind.to_json() for kind in self.kinds]
        return {"kind": self.kind, "names": self.names, "kinds": kinds, "implied": self.implied}

    def __getitem__(self, head: int | str) -> Target:
        return self.kinds[head_index(head, self.names)]

    def __iter__(self) -> Iterator[Target]:
        return iter(self.kinds)

    def __repr__(self) -> str:
        return f"Heads({dict(zip(self.names, self.kinds, strict=True))})"


def as_target(target: Kinds | None) -> Target | None:
    if isinstance(target, (list, tuple, Mapping)):
        heads = Heads(target)
        return heads if len(heads.kinds) > 1 else heads.kinds[0] if heads.is_known else None
    if target is not None and not isinstance(target, Target):
        raise TypeError(f"target must be an object such as Category(), Mask() or Number(), not {target!r}.")
    return target


def vocab_and_target(vocab: Iterable[Any] | None, kinds: Kinds | None) -> tuple[list[Any] | None, Target | None]:
    """The options `vocab=` and `target=`, either of which may name the classes."""
    names, target = None if vocab is None else as_vocab(vocab), as_target(kinds)
    if target is None:
        return names, None
    target = target if names is None else target.named(names)
    if names is not None and names != target.vocab:
        raise ValueError("vocab differs from the target's vocabulary. Give it only once.")
    return target.vocab, target


def kinds_in(target: Target | None) -> list[Target]:
    return target.kinds if isinstance(target, Heads) else [] if target is None else [target]


def target_from_json(data: Mapping[str, Any]) -> Target:
    if data.get("kind") != Heads.kind:
        return kind_from_json(data)
    return Heads(dict(zip(data["names"], map(kind_from_json, data["kinds"]), strict=True)), bool(data["implied"]))

"""Compare two signatures, and say in words how they differ."""

from collections.abc import Collection
from typing import Any

from torch import nn

from learnkit.checkpoint import probes
from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.run_signature import close
from learnkit.checkpoint.schema import conflicts, same_normalization
from learnkit.data.digest import same_digest

Entry = tuple[str, str]
"""A part of a signature, and a label in it."""

BEHAVIOUR = ("samples", "data", "probes", "loss_tensors")
_SEED_IT = "(if it is split or made at random, seed that)"


def differences(then: State, now: State, ignored: Collection[Entry] = ()) -> list[str]:
    """How the signature `now` departs from the signature `then`. What only follows from an earlier line is left out."""
    if then["facts"][probes.AUGMENTATION] is None:  # Unknown, after a migration.
        ignored = {*ignored, ("facts", probes.AUGMENTATION), ("probes", probes.AUGMENTATION)}
    entries = [entry for entry in changed(then, now, BEHAVIOUR) if entry not in ignored]
    found = [text.partition(". ")[0] for text in conflicts(then["meaning"], now["meaning"])]
    found += [
        text
        for label in then["facts"] | now["facts"]
        if ("facts", label) not in ignored
        for text in _fact(label, then, now)
    ]
    found = found or _data(then, entries)
    if not found and not same_normalization(then["meaning"], now["meaning"]):
        found.append("the normalization differs")
    found += [f"the loss function's {label} differs" for part, label in entries if part == "loss_tensors"]
    return found or _code(then, now, [label for part, label in entries if part == "probes"])


def changed(then: State, now: State, parts: Collection[str]) -> list[Entry]:
    """The entries of these parts that both have, and that differ."""
    return [
        (part, label)
        for part in parts
        for label, old in then[part].items()
        if label in now[part] and not _same(part, old, now[part][label])
    ]


def _same(part: str, a: Any, b: Any) -> bool:
    if part == "probes":
        return probes.first_difference(a, b) is None
    if part == "samples":  # Another machine may decode and resize an image a little differently.
        return not (a and b) or close(a, b, 1e-3)
    return same_digest(a, b) if part in BEHAVIOUR else close(a, b, 1e-9)


def _fact(label: str, then: State, now: State) -> list[str]:
    old, new = then["facts"].get(label), now["facts"].get(label)
    if label not in then["facts"] or label not in now["facts"]:
        return [f"{label} is {'new' if label in now['facts'] else 'gone'}"]
    if close(old, new, 1e-9) or _only_renamed(label, then, now):
        return []
    if isinstance(old, dict) and isinstance(new, dict):
        return _options(label if label.endswith("'s") else f"{label}:", old, new)
    hint = " (if lr_find chose it, seed that or write the number)" if label == "the learning rate" else ""
    return [f"{label} differs" if len(f"{old}{new}") > 120 else f"{label} was {old} and is now {new}{hint}"]


def _options(owner: str, old: State, new: State) -> list[str]:
    """Only options that both have, since another version of torch has others."""
    keys = [key for key in old if key in new and not close(old[key], new[key], 1e-9)]
    return [f"{owner} {key} was {old[key]} and is now {new[key]}".lstrip() for key in keys]


def _only_renamed(label: str, then: State, now: State) -> bool:
    """Whether the user's own class or function has another name, and is seen to compute the same."""
    old, new = then["facts"][label], now["facts"][label]
    if label == "the augmentation":
        pairs = list(zip(old, new, strict=False))
        names = len(old) == len(new) and all(a == b or "(" not in a + b for a, b in pairs)
        evidence = [key for key in (probes.AUGMENTATION, probes.TRANSFORMS.format("training")) if key in then["probes"]]
    else:
        classes = [fact.get("class") if isinstance(fact, dict) and len(fact) == 1 else fact for fact in (old, new)]
        names = all(name is None or (isinstance(name, str) and not hasattr(nn, name)) for name in classes)
        evidence = [probes.LOSS] if label == probes.LOSS else []
        evidence += [probes.MODEL, probes.TRAINING] if label.startswith("the model's") else []
    both = [(then["probes"].get(key), now["probes"].get(key)) for key in evidence]
    same = all(
        a and b and probes.comparable(a, b) and a["values"].keys() == b["values"].keys() and _same("probes", a, b)
        for a, b in both
    )
    return names and bool(both) and same


def _data(then: State, entries: list[Entry]) -> list[str]:
    found = []
    for label in then["samples"]:
        parts = [key.partition(": ")[2] for part, key in entries if part == "data" and key.startswith(label)]
        if parts:
            found.append(f"{label} holds other items: its {' and '.join(parts)} differ {_SEED_IT}")
        elif ("samples", label) in entries:
            found.append(f"{label} holds other items {_SEED_IT}")
    return found


def _code(then: State, now: State, labels: list[str]) -> list[str]:
    found: dict[str, str] = {}
    for label in labels:
        owner = "model." if label in (probes.MODEL, probes.TRAINING) else "loss." if "loss" in label else label
        place = probes.first_difference(then["probes"][label], now["probes"][label])
        settings = [
            text
            for name, old in then["settings"].items()
            if name.startswith(owner)
            for text in _options(name.removeprefix(owner), old, now["settings"].get(name, {}))
        ]
        text = f"{probes.LOSS if owner == 'loss.' else label} computes other values"
        text += f", from {place} on" if owner == "model." else ""
        found.setdefault(owner, f"{text} ({', '.join(settings[:3])})" if settings else text)
    return list(found.values())

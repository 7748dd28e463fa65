"""Compare two signatures, and describe how they differ."""

import math
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from learnkit.checkpoint.file_format import State
from learnkit.checkpoint.resume.results import agree
from learnkit.checkpoint.resume.signature import AUGMENTATION, LOSS
from learnkit.checkpoint.schema import conflicts, same_normalization
from learnkit.data.digest import SAMPLED, same_digest

Entry = tuple[str, str]
"""A part of a signature, and a label in it."""

BATCH_TOLERANCE = 1e-3  # Another version of a library may decode and resize an image slightly differently.


def differences(then: State, now: State, ignored: Collection[Entry] = ()) -> list[str]:
    """How the signature `now` differs from `then`. A difference that only follows from another is left out."""
    entries = [entry for entry in changed(then, now) if entry not in ignored]
    found = [text.partition(". ")[0] for text in conflicts(then["meaning"], now["meaning"])]
    for label in then["facts"] | now["facts"]:
        if ("facts", label) not in ignored:
            found += _fact(label, then, now)
    found = found or _digests([label for part, label in entries if part == "digests"])
    if not found and not same_normalization(then["meaning"], now["meaning"]):
        found.append("the normalization differs")
    if not found and ("settings", "loss.") in entries:
        old, new = (_numbers(signature["settings"]["loss."]) for signature in (then, now))
        found = changed_options(f"{LOSS}'s", old, new)
    if not found and then["environment"] == now["environment"]:  # Elsewhere, the same seed gives other numbers.
        roles = [label.split()[0] for part, label in entries if part == "batches"]
        found = [f"the {role} data's transforms or augmentation give other batches" for role in roles]
    return found


def changed(then: State, now: State) -> list[Entry]:
    """The entries that both have, and that differ."""
    comparisons: dict[str, Callable[[Any, Any], bool]] = {
        "facts": _equal,
        "settings": _equal,
        "digests": same_digest,
        "batches": lambda a, b: agree(a, b, BATCH_TOLERANCE),
    }
    return [
        (part, label)
        for part, same in comparisons.items()
        for label, new in now.get(part, {}).items()
        if label in then[part] and not same(then[part][label], new)
    ]


def changed_options(owner: str, old: State, new: State) -> list[str]:
    """Only options that both have, since another version of torch has others."""
    keys = [key for key in old if key in new and not _equal(old[key], new[key])]
    return [f"{owner} {key} was {old[key]} and is now {new[key]}".lstrip() for key in keys]


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b) or (math.isnan(a) and math.isnan(b))
    return bool(a == b)


def _numbers(settings: State) -> State:
    """Others, such as the name of a device, need not change what is computed."""
    return {key: value for key, value in settings.items() if type(value) in (int, float) and key[0] != "_"}


def _fact(label: str, then: State, now: State) -> list[str]:
    old, new = then["facts"].get(label), now["facts"].get(label)
    if label not in then["facts"] or label not in now["facts"]:
        return [f"{label} is {'new' if label in now['facts'] else 'gone'}"]
    if _equal(old, new) or (label == AUGMENTATION and old is None):  # Some migrated files do not know it.
        return []
    if then["batches"] and _differ_only_in_names(label, old, new):  # The batches and the results will tell.
        return []
    if isinstance(old, dict) and isinstance(new, dict):
        return changed_options(label if label.endswith("'s") else f"{label}:", old, new)
    hint = " (if lr_find chose it, seed that or write the number)" if label == "the learning rate" else ""
    return [f"{label} differs" if len(f"{old}{new}") > 120 else f"{label} was {old} and is now {new}{hint}"]


def _differ_only_in_names(label: str, old: Any, new: Any) -> bool:
    """Those of the user's own classes and functions."""
    if label == AUGMENTATION:
        return len(old) == len(new) and all(a == b or "(" not in a + b for a, b in zip(old, new, strict=True))
    names = [fact["class"] if isinstance(fact, dict) and "class" in fact else fact for fact in (old, new)]
    return label.startswith((LOSS, "the model's")) and not any(hasattr(nn, str(name)) for name in names)


def _digests(labels: list[str]) -> list[str]:
    parts: dict[str, list[str]] = {}
    for owner, _, part in (label.partition(": ") for label in labels):
        parts.setdefault(owner, []).append(part)
    found = [f"{LOSS}'s {name} differs" for name in parts.pop(LOSS, ())]
    for owner, names in parts.items():
        named = " and ".join(name for name in names if name != SAMPLED)
        detail = f": its {named} differ" if named else ""
        found.append(f"{owner} holds other items{detail} (if it is split or made at random, seed that)")
    return found

"""The data's schema: the classes that a model's outputs stand for, and the columns and statistics of its inputs.

Every kind of file holds it under the key "meaning", and every way of loading one checks it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from learnkit.checkpoint.file_format import CheckpointError, State
from learnkit.data import DataLoaders, Heads, Normalize
from learnkit.data.normalize import same_statistics
from learnkit.data.targets.kinds import brief

ROUNDED_VALUES = 64  # A checkpoint of version 1 has this many means and stds at most, to five digits.


def data_schema(dls: DataLoaders) -> State:
    """As JSON. A file of an earlier version lacks some of the keys."""
    normalize, target = dls.normalize, dls.target
    schema = {
        "vocab": _as_text(dls.vocab),
        "columns": dls.input_columns(),
        "normalize": normalize and Normalize.to_json(normalize) | {"class": type(normalize).__name__},
    }
    if hasattr(dls.preprocess, "checksum"):
        schema["encoding"] = dls.preprocess.checksum
    if not isinstance(target, Heads):
        return schema
    heads = zip(target.names, target.kinds, strict=True)
    return schema | {"heads": [{"name": name, "vocab": _as_text(kind.vocab)} for name, kind in heads]}


def _as_text(vocab: Sequence[Any] | None) -> list[str] | None:
    return None if vocab is None else [str(name) for name in vocab]


def vocabularies(schema: Mapping[str, Any]) -> list[list[str]]:
    """That of each head, empty where there is none."""
    return [head["vocab"] or [] for head in schema.get("heads") or [{"vocab": schema.get("vocab")}]]


def conflicts(then: Mapping[str, Any], now: Mapping[str, Any], renaming: bool = False) -> list[str]:
    """How the classes and columns of `now` contradict those of `then`, each with the fix.

    renaming: a class may have a new name, if that was no other class's.
    """
    found = []
    if None not in (encodings := {then.get("encoding"), now.get("encoding")}) and len(encodings) > 1:
        found.append(
            "its table was encoded from other training rows or columns. Build the loaders from the same ones, or use "
            "learn.export and load_learner, whose file holds the encoding"
        )
    old, new = ([head["name"] for head in schema.get("heads") or ()] for schema in (then, now))
    if (i := _first_moved(old, new)) is not None:
        found.append(
            f"it was trained on other targets: number {i} was {old[i]!r} and is {new[i]!r} here. Put them in the "
            f"order {brief(old)}"
        )
    for head, (old, new) in enumerate(zip(vocabularies(then), vocabularies(now), strict=False)):
        if (i := _first_moved(old, new) if renaming else _first_other(old, new)) is not None:
            where = f" for target {now['heads'][head]['name']}" if "heads" in now else ""
            found.append(
                f"it was trained on other classes{where}: number {i} was {old[i]!r} and is {new[i]!r} here. Number "
                f"them as the file does, with vocab={brief(old)}{' in its kind' if where else ''}"
            )
    for old, new in zip(then.get("columns") or (), now["columns"], strict=False):
        if (i := _first_moved(old or [], new or [])) is not None:
            found.append(
                f"it was trained on other columns: number {i} was {old[i]!r} and is {new[i]!r} here. Put them in the "
                f"order {brief(old)}"
            )
    return found


def _first_other(old: Sequence[str], new: Sequence[str]) -> int | None:
    return next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)


def _first_moved(old: Sequence[str], new: Sequence[str]) -> int | None:
    shared = set(old) & set(new)
    return next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b and shared & {a, b}), None)


def normalization_for(schema: Mapping[str, Any], dls: DataLoaders) -> Normalize | None:
    """The normalization that a file's weights need. Raises if `dls` cannot take it."""
    own: Normalize | None = dls.normalize
    if "rounded_statistics" in schema:
        return _from_rounded(schema["rounded_statistics"], own)
    if (saved := schema["normalize"]) is None:
        return None
    if saved["class"] != type(own).__name__ and not (saved["class"] == "Normalize" and own is None):
        raise CheckpointError(f"its inputs were normalized by a {saved['class']}. Pass one as normalize=")
    found = Normalize.from_json(saved)
    try:
        if not same_statistics(found, own):
            dls.check_normalization(found)
    except (ValueError, RuntimeError):
        raise CheckpointError("its normalization is for inputs of another shape") from None
    return found if own is None else own.with_statistics(found)


def same_normalization(then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if "rounded_statistics" in then:
        return _rounds_to(now["normalize"], then["rounded_statistics"])
    old, new = (saved and Normalize.from_json(saved) for saved in (then["normalize"], now["normalize"]))
    return same_statistics(old, new)


def _rounds_to(statistics: State | None, saved: list[float]) -> bool:
    values = (
        [value for key in ("mean", "std") for value in np.ravel(statistics[key])[:ROUNDED_VALUES]] if statistics else []
    )
    return len(values) == len(saved) and np.allclose(saved, values, rtol=1e-4, atol=1e-7)


def _from_rounded(saved: list[float], own: Normalize | None) -> Normalize | None:
    """Version 1 normalized only the first image of a pair."""
    if own is not None and _rounds_to(Normalize.to_json(own), saved):
        return own.with_statistics(Normalize.from_json(Normalize.to_json(own) | {"pairs": False}))
    if own is not None and not own.others and 2 * own.mean.numel() == len(saved):
        mean, std = np.reshape(saved, (2, *own.mean.shape))
        return own.with_statistics(Normalize(mean, std, own.axis, own.input, pairs=False))
    raise CheckpointError("it was trained with another normalization, of which it holds only a part. Use that one")

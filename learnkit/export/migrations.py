"""Bring the description in an earlier version's export to the present version."""

from typing import Any


def migrated(description: dict[str, Any], version: int) -> dict[str, Any]:
    if version == 1:
        description = description | {"meaning": _meaning_in_version_1(description), "callbacks": []}
    return {"n_inp": None} | description


def _meaning_in_version_1(description: dict[str, Any]) -> dict[str, Any]:
    """It is known only from the parts that could be stored."""
    vocab, inputs = (description["target"] or {}).get("vocab"), (description["preprocess"] or {}).get("inputs")
    meaning = {
        "vocab": vocab and [str(name) for name in vocab],
        "columns": [spec.get("columns") for spec in inputs] if isinstance(inputs, list) else [],
    }
    if "normalize" not in description["not_stored"]:
        meaning["normalize"] = description["normalize"] and description["normalize"] | {"class": "Normalize"}
    return meaning

"""Bring the content of an earlier version's file to the present version."""

from typing import Any


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    if state["version"] == 1:
        state = _to_version_2(state)
    return state


def _to_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """What version 1 did not record is left out, and is then not compared."""
    meaning = {"vocab": state.pop("vocab", None)}
    for signature in state.get("fits", ()):
        signature |= {"data": {}, "probes": {}, "loss_tensors": {}, "varies": []}
        statistics = signature["facts"].pop("the normalization")
        signature["meaning"] = {"rounded_statistics": statistics} if statistics else {"normalize": None}
    if "fits" in state:
        meaning |= state["fits"][-1]["meaning"]
    return state | {"version": 2, "meaning": meaning}

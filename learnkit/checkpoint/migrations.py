"""Bring the content of an earlier version's file to the present version."""

from typing import Any

_AUGMENTATION = "the augmentation"


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    if state["version"] == 1:
        state = _to_version_2(state)
    for signature in state.get("fits", ()):
        _forget_batch_augmentation(signature)
    return state


def _forget_batch_augmentation(signature: dict[str, Any]) -> None:
    """These two names stand for transforms of resized batches. Those of whole photos cannot be compared with them."""
    steps = signature.get("facts", {}).get(_AUGMENTATION) or ()  # A later fit stores only the parts that changed.
    if any(step.startswith(("flip_with_masks", "EachItem(")) for step in steps):
        signature["facts"][_AUGMENTATION] = None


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

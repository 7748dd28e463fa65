"""Convert the content of an earlier version's file to the current version. What it lacks is not compared on resume."""

import operator
import re
from itertools import accumulate
from typing import Any

from torch import Tensor

from learnkit.data.digest import SAMPLED, sample_digest

State = dict[str, Any]


def migrated(state: State) -> State:
    if "fits" in state:  # Each signature is stored without the parts that equal those of the one before.
        state["fits"] = list(accumulate(state["fits"], operator.or_))
    if state["version"] == 1:
        _to_version_2(state)
    if state["version"] == 2 and "moment" in state:
        _to_version_3(state)
    return state


def _to_version_2(state: State) -> None:
    schema = {"vocab": state.pop("vocab", None)}
    for signature in state.get("fits", ()):
        facts = dict(signature["facts"])
        statistics = facts.pop("the normalization")
        signature |= {"facts": facts, "data": {}, "loss_tensors": {}, "varies": []}
        signature["meaning"] = {"rounded_statistics": statistics} if statistics else {"normalize": None}
    if "fits" in state:
        schema |= state["fits"][-1]["meaning"]
    state |= {"version": 2, "meaning": schema}


def _to_version_3(state: State) -> None:
    moment = state["moment"]
    of_ranks = [process["parts"]["state"] for process in moment["processes"]]
    if (settings := state["fits"][-1]["settings"].get("the step")) is not None:
        for parts in (moment["parts"], *of_ranks):
            _rename_variables(parts, settings)
    for signature in state["fits"]:
        if any(label.endswith(": texts") for label in signature["data"]):
            signature["samples"] = {}  # Those rows lacked what a chat template writes after the last end token.
        _merge_digests(signature)
        # These two names were for transforms of resized batches, which cannot be compared with those of whole images.
        steps = signature["facts"]["the augmentation"] or ()
        if any(step.startswith(("flip_with_masks", "EachItem(")) for step in steps):
            signature["facts"] = signature["facts"] | {"the augmentation": None}
    for states in (state["callbacks"], *of_ranks, *(signature.get("outcome", {}) for signature in state["fits"])):
        if (held := states.pop("KeepScheduledRates", None)) is not None:
            states["SteppedSchedulers"] = states.get("SteppedSchedulers", {"schedulers": []}) | {
                "held": held["schedulers"]
            }


def _rename_variables(parts: State, settings: State) -> None:
    """From `count`, `self.count`, `argument 0` and `state['count']` to dotted paths, and without the constants."""
    for key in list(parts):  # The order of the tensors says which were on the device.
        part = parts.pop(key)
        if key == "the step":
            changed = (name for name in part if type(part[name]) is Tensor or part[name] != settings.get(name))
            key, part = "variables", {_dotted(name): part[name] for name in changed}
        parts[key] = part


def _dotted(name: str) -> str:
    return "step." + re.sub(r"\['?(.*?)'?]$", r".\1", name.removeprefix("self.").removeprefix("argument "))


def _merge_digests(signature: State) -> None:
    labels = {"data": "{}", "samples": "{}: " + SAMPLED, "loss_tensors": "the loss function: {}"}
    signature["samples"] = {label: sample_digest(sums) for label, sums in signature["samples"].items() if sums}
    signature["digests"] = {
        label.format(name): digest for part, label in labels.items() for name, digest in signature.pop(part).items()
    }
    signature["varies"] = [
        ("digests", labels[part].format(name)) if part in labels else (part, name) for part, name in signature["varies"]
    ]
    signature.pop("probes", None)
    signature |= {"batches": {}, "environment": "unknown"}

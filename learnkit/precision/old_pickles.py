"""Open half models that learnkit 0.1 pickled. There each half weight was a second `Parameter`, beside its master.

Such a file names the classes below, in three modules that are gone.
"""

import sys
from functools import partial
from typing import Any

from torch import nn

from learnkit._utils.torch_private import load_hooks
from learnkit.precision import masters
from learnkit.precision.record import NAMES, RECORD, record
from learnkit.precision.switch import set_precision


def register() -> None:
    for name in ("convert", "forward", "pair"):
        sys.modules[f"learnkit.precision.{name}"] = sys.modules[__name__]


class Pair:
    def __setstate__(self, state: dict[str, Any]) -> None:
        masters.set_master(state["half"], state["master"].data)


class HalfForward:
    replaced: Any


class Record:
    def __setstate__(self, state: dict[str, Any]) -> None:
        # The module is still empty. Pickle fills it next, through whatever `__setstate__` it finds on the instance.
        vars(state["module"])["__setstate__"] = partial(_migrate, state)

    def cast(self) -> None: ...


def _load_into_masters() -> None: ...


def _migrate(old: dict[str, Any], attributes: dict[str, Any]) -> None:
    module: nn.Module = old["module"]
    del vars(module)["__setstate__"], attributes[RECORD]
    if isinstance(attributes.get("forward"), HalfForward) and (replaced := attributes.pop("forward").replaced):
        attributes["forward"] = replaced
    hooks = load_hooks(attributes)
    for key in [key for key, entry in hooks.items() if entry.hook is _load_into_masters]:
        del hooks[key]
    module.__setstate__(attributes)  # type: ignore[no-untyped-call]
    record(module).pins = old["pins"]
    set_precision(module, NAMES[old["dtype"]])

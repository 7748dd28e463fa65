"""Pins keep a module's own code and parameters in fp32, while its children still run in half."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

from learnkit._utils.torch_private import all_modules
from learnkit.precision.record import INPUT, LAYOUT, lock_of, record
from learnkit.precision.switch import install, sync

Selector = str | type[nn.Module] | nn.Module


def pins_of(model: nn.Module) -> dict[str, str]:
    """The name of each pinned module, with the reason. The model itself is "" and its input is "<input>"."""
    if not any(record(module).pins for module in all_modules(model)):  # Naming the modules takes far longer.
        return {}
    pins = {name: record(m).pins[""] for name, m in model.named_modules() if "" in record(m).pins}
    return {key: reason for key, reason in record(model).pins.items() if key} | pins


def set_pins(model: nn.Module, pins: Mapping[str, str], *, widen: bool = True) -> None:
    """Make these the model's only pins. Without `widen`, pinned weights that arrived in half stay half."""
    modules = dict(model.named_modules())
    if unknown := pins.keys() - {INPUT, LAYOUT, *modules}:
        raise ValueError(f"The model has no module {min(unknown)!r} to keep in fp32.")
    with lock_of(model).writing():
        if not record(model).owner:
            sync(model)
        record(model).pin_changes += pins != pins_of(model)
        for name, module in modules.items():
            record(module).pins = {"": pins[name]} if name in pins else {}
        record(model).pins |= {key: pins[key] for key in (INPUT, LAYOUT) if key in pins}
        install(model, widen_pinned=widen)


def module_at(model: nn.Module, name: str) -> nn.Module:
    """As `get_submodule`, which TorchScript modules lack."""
    return next(module for found, module in model.named_modules() if found == name)  # type: ignore[no-any-return]


def subtree(model: nn.Module, name: str) -> list[str]:
    """The names of a module and of all that it contains."""
    inside = set(module_at(model, name).modules())
    return [found for found, module in model.named_modules() if module in inside]


def select(model: nn.Module, selectors: Selector | Iterable[Selector], option: str = "keep_fp32") -> list[str]:
    """The names of the subtrees that are given by name, by a pattern such as "*.head", by class or by class name."""
    chosen: list[str] = []
    modules = dict(model.named_modules(remove_duplicate=False))
    for selector in [selectors] if isinstance(selectors, (str, type, nn.Module)) else selectors:
        matches = [name for name, module in modules.items() if _matches(selector, name, module)]
        if not matches:
            wanted = selector if isinstance(selector, str) else getattr(selector, "__name__", type(selector).__name__)
            names = [*filter(None, modules), *sorted({type(module).__name__ for module in modules.values()})]
            near = get_close_matches(wanted, names, n=5, cutoff=0)
            raise ValueError(f"{option} names {wanted!r}, which is not in the model. The nearest names are {near}.")
        chosen += (inner for name in matches for inner in subtree(model, name))
    return chosen


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, str):
        return fnmatchcase(name, selector) or selector == type(module).__name__
    return isinstance(module, selector) if isinstance(selector, type) else module is selector


def describe(model: nn.Module, name: str) -> str:
    """A pin's name for a message."""
    if name == INPUT:
        return "the input"
    kind = type(module_at(model, name)).__name__
    return f"'{name}' ({kind})" if name else f"{kind}.forward"


def keep_in_fp32(model: nn.Module, selectors: Selector | Iterable[Selector] | None) -> None:
    """Make these subtrees the only pins, until an audit finds more. None leaves the pins as they are."""
    if selectors is not None:
        set_pins(model, dict.fromkeys(select(model, selectors), "keep_fp32 names it"))
        record(model).inference_batches = 0

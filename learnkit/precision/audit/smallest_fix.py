"""Find the smallest set of pins that fixes one fault."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from learnkit.precision.audit.faults import Fault
from learnkit.precision.pins import module_at, pins_of, set_pins, subtree
from learnkit.precision.record import INPUT, LAYOUT, record
from learnkit.precision.switch import precision_of


def pin_smallest_fix(model: nn.Module, fault: Fault, fault_now: Callable[[int], Fault | None]) -> bool:
    """Keep the first candidate that gets the pass beyond `fault`, cut down to the pins that it needs."""
    before = pins_of(model)

    def with_pins(names: list[str]) -> None:
        set_pins(model, before | dict.fromkeys(names, f"in {precision_of(model)} {fault.reason}"), widen=False)

    def helps(names: list[str]) -> bool:
        with_pins(names)
        left = fault_now(fault.index)
        return left is None or left.index > fault.index

    tried: list[set[str]] = [set()]
    for candidate in _candidates(model, fault):
        names = [name for name in candidate if name not in before]
        if set(names) not in tried:
            tried.append(set(names))
            if helps(names):
                with_pins(_needed(sorted(names, key=partial(_cost, model)), [], helps))
                return True
    with_pins([])
    return False


def _candidates(model: nn.Module, fault: Fault) -> Iterator[list[str]]:
    if record(model).channels_last and fault.certain:
        yield [LAYOUT]
    yield from ([name] for name in fault.suspects)
    name = "" if fault.suspects[-1] == INPUT else fault.suspects[-1]
    while name:
        yield subtree(model, name)
        name = name.rpartition(".")[0]
        yield [name]
    yield [INPUT, *subtree(model, "")]


def _cost(model: nn.Module, name: str) -> int:
    own = () if name in (INPUT, LAYOUT) else module_at(model, name).parameters(recurse=False)
    return sum(p.numel() for p in own)


def _needed(optional: list[str], kept: list[str], helps: Callable[[list[str]], bool]) -> list[str]:
    """By bisection, a minimal subset of `optional` that still helps along with `kept`. Earlier names are preferred."""
    if len(optional) < 2:
        return optional
    front, back = optional[: len(optional) // 2], optional[len(optional) // 2 :]
    if helps(kept + front):
        return _needed(front, kept, helps)
    back = _needed(back, kept + front, helps)
    return back if helps(kept + back) else _needed(front, kept + back, helps) + back

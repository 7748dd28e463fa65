"""Plain text for reprs and messages."""

from collections.abc import Mapping
from typing import Any


def name_of(thing: Any) -> str:
    """A function's or a class's name; that of what a partial calls; or else that of the object's class."""
    if isinstance(thing, Mapping):
        parts = (f"{key}: {name_of(part)}" if isinstance(key, str) else name_of(part) for key, part in thing.items())
        return ", ".join(parts)
    thing = getattr(thing, "func", thing)
    return str(getattr(thing, "__name__", type(thing).__name__))


def listing(title: str, rows: Mapping[str, Any]) -> str:
    """A line for each row that has a value."""
    shown = {label: value for label, value in rows.items() if value}
    width = max(map(len, shown), default=0)
    return "\n".join([title, *(f"  {label:{width}}  {value}" for label, value in shown.items())])


def counted(n: int, noun: str) -> str:
    return f"1 {noun}" if n == 1 else f"{n} {noun}s"

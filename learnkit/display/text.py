"""Plain text for reprs."""

from collections.abc import Mapping
from typing import Any


def name_of(thing: Any) -> str:
    """A function's or a class's name; that of what a partial calls; or else that of the object's class."""
    if isinstance(thing, Mapping):
        return ", ".join(f"{key}: " * isinstance(key, str) + name_of(part) for key, part in thing.items())
    thing = getattr(thing, "func", thing)
    return str(getattr(thing, "__name__", type(thing).__name__))


def listing(title: str, rows: Mapping[str, Any]) -> str:
    """A line for each row that has a value."""
    shown = {label: value for label, value in rows.items() if value}
    width = max(map(len, shown), default=0)
    return "\n".join([title, *(f"  {label:{width}}  {value}" for label, value in shown.items())])

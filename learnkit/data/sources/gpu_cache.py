"""Where `giving_way` was."""

from learnkit._utils.memory import giving_way

__all__ = ["giving_way"]

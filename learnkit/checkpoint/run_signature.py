"""Use `digests_of`, which includes the sampled items, instead."""

from math import isclose as close


def sample_of(dl: object) -> None:
    return None


__all__ = ["close", "sample_of"]

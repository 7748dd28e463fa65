"""Random numbers for data that leave the rest of the program's alone."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One number from torch's global generator, drawn as torch's own loaders draw their seeds."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def mix(*numbers: int) -> int:
    """A 32-bit seed made from several numbers. The hash of integers is the same in every process."""
    return hash(numbers) >> 16 & 0xFFFFFFFF


@contextmanager
def seeded(seed: int, others: Iterable[torch.Generator] = ()) -> Iterator[None]:
    """Seed torch, random and numpy for a block, then put them, and the `others`, back as they were."""
    states = [(generator, generator.get_state()) for generator in (torch.default_generator, *others)]
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    if "key" in numpy_state["state"]:  # numpy restores its 624 words one by one, which is quicker from a list.
        numpy_state["state"]["key"] = numpy_state["state"]["key"].tolist()
    try:
        # All three are Mersenne Twisters, which would give one stream from one seed.
        torch.default_generator.manual_seed(mix(seed, 0))
        random.seed(mix(seed, 1))
        np.random.seed(mix(seed, 2))
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
        random.setstate(python_state)
        np.random.set_state(numpy_state)

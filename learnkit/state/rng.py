"""The state of random number generators: read it, set it, fork it and seed it.

States are in a form that `torch.load(weights_only=True)` accepts.
"""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
CPU = torch.device("cpu")


def global_state(device: torch.device) -> dict[str, Any]:
    """The global RNGs of torch, `random` and numpy, and that of `device`."""
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": _numpy_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_global_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    if isinstance(numpy := state["numpy"], tuple):  # numpy sets its 624 words one by one, quickest from a list.
        numpy = numpy[0], numpy[1].tolist(), *numpy[2:]
    np.random.set_state(numpy)
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return _listed(state)
    words = torch.from_numpy(state["state"]["key"].astype(np.int64))
    return "MT19937", words, state["state"]["pos"], state["has_gauss"], state["gauss"]


def generator_state(generator: Any) -> Any:
    """The state of one of `GENERATORS`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    return _listed(generator.get_state(legacy=False))


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif not isinstance(generator, random.Random):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, (np.ndarray, np.generic)) else state


@contextmanager
def forked(device: torch.device = CPU, generators: Iterable[Any] = ()) -> Iterator[None]:
    """Numbers that the block draws from the global RNGs, or from `generators`, are drawn again afterwards."""
    state, states = global_state(device), [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, own in states:
            set_generator_state(generator, own)
        set_global_state(state, device)


def seed_globals(seed: int, device: torch.device = CPU) -> None:
    # The first three are all Mersenne Twisters, which would give the same stream from the same seed.
    torch.default_generator.manual_seed(mix(seed, 0))
    random.seed(mix(seed, 1))
    np.random.seed(mix(seed, 2))
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(mix(seed, 3))


@contextmanager
def seeded(seed: int, generators: Iterable[Any] = (), device: torch.device = CPU) -> Iterator[None]:
    """`forked`, with the host's global RNGs seeded for the block."""
    with forked(device, generators):
        seed_globals(seed)
        yield


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One number from torch's global generator, drawn as torch's own loaders draw their seeds."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def mix(*numbers: int) -> int:
    """A 32-bit seed made from several numbers. The hash of integers is the same in every process."""
    return hash(numbers) >> 16 & 0xFFFFFFFF

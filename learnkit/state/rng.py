"""The state of random number generators: read it, set it, fork it and seed it.

States are in a form that `torch.load(weights_only=True)` accepts.
"""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch

from learnkit._utils.tree import tensors

T = TypeVar("T")

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
CPU = torch.device("cpu")

_shared: ContextVar[bool | None] = ContextVar("shared", default=None)


def global_state(device: torch.device, only_torch: bool = False) -> dict[str, Any]:
    """The global RNGs of torch, `random` and numpy, and that of `device`. torch's take a tenth of the time."""
    state: dict[str, Any] = {"torch": torch.get_rng_state()}
    if not only_torch:
        state |= {"python": random.getstate(), "numpy": _numpy_state()}
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_global_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if "python" in state:
        random.setstate(state["python"])
        if isinstance(numpy := state["numpy"], tuple):  # numpy sets its 624 words one by one, quickest from a list.
            numpy = numpy[0], numpy[1].tolist(), *numpy[2:]
        np.random.set_state(numpy)
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


def moved(since: dict[str, Any], device: torch.device) -> set[str]:
    """The names of the global RNGs that were drawn from since `global_state`."""
    return {name for name, state in global_state(device).items() if not _same_state(since[name], state)}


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
    state = global_state(device)
    try:
        with _restored(generators):
            yield
    finally:
        set_global_state(state, device)


@contextmanager
def _restored(generators: Iterable[Any]) -> Iterator[None]:
    states = [(generator, generator_state(generator)) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            set_generator_state(generator, state)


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


@contextmanager
def sharing(shared: bool = True) -> Iterator[None]:
    """Say whether other threads may be drawing from the global RNGs during this block. The outermost block decides."""
    token = _shared.set(shared if _shared.get() is None else _shared.get())
    try:
        yield
    finally:
        _shared.reset(token)


def is_shared() -> bool:
    return bool(_shared.get())


def repeatably(
    compute: Callable[[], T], seed: int | None = 0, generators: Iterable[Any] = (), device: torch.device = CPU
) -> T:
    """`compute()` in a `seeded` block, or with no seed in a `forked` one.

    To set the global RNGs would make another thread's numbers repeat. So where they are shared, they are left alone
    unless the result depends on them: they have moved, and a second call gives other tensors.
    """
    generators = list(generators)
    if is_shared() and threading.active_count() > 1:
        before = global_state(device)
        with _restored(generators):
            result = compute()
        if not moved(before, device):
            return result
        with _restored(generators):
            if _same_tensors(result, compute()):
                return result
        set_global_state(before, device)
    with forked(device, generators) if seed is None else seeded(seed, generators, device):
        return compute()


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_same_state(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and isinstance(a[1], torch.Tensor):
        return all(map(_same_state, a, b))
    return a.equal(b) if isinstance(a, torch.Tensor) else bool(a == b)


def _same_tensors(a: Any, b: Any) -> bool:
    ones, others = ([t for t in tensors(tree) if t.layout == torch.strided and not t.is_meta] for tree in (a, b))
    return len(ones) == len(others) and all(
        x.is_nested or (x.shape == y.shape and x.allclose(y, equal_nan=True)) for x, y in zip(ones, others, strict=True)
    )


def draw_seed(generator: torch.Generator | None = None) -> int:
    """One number from torch's global generator, drawn as torch's own loaders draw their seeds."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def mix(*numbers: int) -> int:
    """A 32-bit seed made from several numbers. The hash of integers is the same in every process."""
    return hash(numbers) >> 16 & 0xFFFFFFFF

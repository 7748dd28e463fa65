"""Have a model compute with other weights for a while, at a cost that does not grow with their size."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from learnkit._utils.torch_private import edits, own_buffers
from learnkit.precision.convert import Record, device_of, exact_weights, pairs_of


def named_masters(model: nn.Module) -> dict[str, Tensor]:
    """The exact parameters by name, with any edits of the half weights taken in."""
    pairs = pairs_of(model)
    for pair in pairs:
        pair.unpark()
        pair.adopt()
        pair.park()
    master_of: dict[Tensor, Tensor] = {pair.half: pair.master for pair in pairs}
    return {name: master_of.get(p, p) for name, p in model.named_parameters()}


def buffer_places(model: nn.Module) -> dict[str, tuple[dict[str, Any], str]]:
    """For each buffer, the table that holds it and its key there. A model may put another tensor in its place."""
    return {
        f"{prefix}.{key}".removeprefix("."): (own_buffers(module), key)
        for prefix, module in model.named_modules()
        for key, _ in module.named_buffers(recurse=False)
    }


class Swap:
    """`with swap():` exchanges storage rather than copy it. `values` has exact parameters and buffers by name."""

    @torch.inference_mode(False)
    def __init__(self, model: nn.Module, values: Mapping[str, Tensor]) -> None:
        self.model, device = model, device_of(model)
        masters = named_masters(model)
        self.exact = {p: values[name].to(device) for name, p in masters.items() if name in values}
        self.data = list(self.exact.items())
        for pair in pairs_of(model):
            if pair.master in self.exact:
                self.data.append((pair.half, torch.empty_like(pair.half.data).copy_(self.exact[pair.master])))
        places = buffer_places(model)
        self.buffers = [
            (*places[name], value.to(device, copy=True)) for name, value in values.items() if name in places
        ]
        # An edit through `.data` leaves no mark, so a few values of each weight are watched too.
        self.probes = [_probe(p.data) for p in model.parameters() if p.layout == torch.strided and p.numel()]
        self.made, self.probed = self._mark(), self._read()

    def _mark(self) -> tuple[int, int]:
        return Record.installs, sum([edits(p) + p.data_ptr() for p, _ in self.data])

    def _read(self) -> Tensor:
        return torch.cat(self.probes)

    def suits(self, model: nn.Module) -> bool:
        """False once the model has been edited, moved or switched."""
        return model is self.model and self.made == self._mark() and torch.equal(self.probed, self._read())

    @contextmanager
    def __call__(self) -> Iterator[None]:
        installs = Record.installs
        data = [(p, p.data) for p, _ in self.data]
        buffers = [(table, key, table[key]) for table, key, _ in self.buffers]
        try:
            _put(self.data, self.buffers)
            yield
        finally:
            if installs == Record.installs:
                _put(data, buffers)
            else:  # There may be new half weights, made from the values that were swapped in.
                with exact_weights(self.model):
                    _put([(p, old.to(p.device)) for p, old in data[: len(self.exact)]], buffers)


def _probe(t: Tensor) -> Tensor:
    n = min(t.numel(), 16)
    return t.as_strided((n,), (t.numel() // n,))


def _put(data: list[tuple[Tensor, Tensor]], buffers: list[tuple[dict[str, Any], str, Tensor]]) -> None:
    for p, value in data:
        p.data = value
    for table, key, value in buffers:
        table[key] = value

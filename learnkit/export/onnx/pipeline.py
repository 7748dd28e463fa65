"""The fp32 model between its normalization and its activation, as torch's ONNX exporter wants it."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from learnkit._utils.torch_private import recurrent_layers_of_any_length
from learnkit._utils.tree import cast_floats, tensors
from learnkit.data import Normalize
from learnkit.export.audited import Audited
from learnkit.state.modules import device_of
from learnkit.state.snapshot import dry_run

OPSET = 18


class Pipeline(nn.Module):
    """From flat, unnormalized fp32 inputs to the predictions of `get_preds`. `xb` is a batch as the model gets it."""

    def __init__(
        self, subject: Audited, normalize: Normalize | None, act: Callable[[Any], Any], xb: tuple[Any, ...]
    ) -> None:
        super().__init__()
        self.model, self.training = subject.model, False
        keyed = isinstance(xb[0], Mapping)
        dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors(xb)) else torch.float32
        raw = xb[0] if keyed else xb
        raw = cast_floats(normalize.decode_inputs(raw) if normalize else raw, torch.float32)
        named = raw if keyed else dict(zip(_numbered("input", len(raw)), raw, strict=True))
        example = {name: t.cpu() for name, t in named.items() if isinstance(t, Tensor)}
        lengths = {name: len(t) for name, t in example.items() if t.ndim}
        # The inputs that have one row for each item, unlike a graph's edges or a shared mask.
        self.by_row = [name for name, length in lengths.items() if length == next(iter(lengths.values()))]

        def run(flat: tuple[Tensor, ...]) -> Any:
            inputs: Any = dict(zip(example, flat, strict=True)) if keyed else flat
            inputs = cast_floats(normalize.encode_inputs(inputs) if normalize else inputs, dtype)
            return act(subject.call(self.model, (inputs,) if keyed else inputs, ()))

        # Functions, so that the tracer does not take what they refer to for a part of the model.
        self.run, self.example = run, example.copy

    def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
        return tuple(cast_floats(tensors(self.run(flat)), torch.float32))

    def batch(self, rows: int | None, halved_axes: Sequence[int] = ()) -> dict[str, Tensor]:
        """On the CPU: the whole example, or one with this many rows and half its length along `halved_axes`."""
        batch = self.example()
        for name in self.by_row if rows else ():
            batch[name] = batch[name][[row % len(batch[name]) for row in range(rows or 0)]]
            for axis in halved_axes:
                if 0 < axis < batch[name].ndim:
                    batch[name] = batch[name].chunk(2, axis)[0]
        return {name: t.clone(memory_format=torch.contiguous_format) for name, t in batch.items()}

    def trace(self, rows: int | None, dynamic_axes: Sequence[int], n_outputs: int) -> Any:
        """Tracing runs no kernel. On the whole example, each size is left free unless the model fixes it."""
        batch, shapes = self.batch(rows), []
        for name, t in batch.items():
            free = (0, *dynamic_axes) if name in self.by_row else () if rows else range(t.ndim)
            shapes.append({axis: Dim.DYNAMIC if rows else Dim.AUTO for axis in free if axis < t.ndim})
        try:
            with _quiet(), dry_run(self.model), recurrent_layers_of_any_length():
                program = torch.onnx.export(
                    self,
                    tuple(t.to(device_of(self.model)) for t in batch.values()),
                    input_names=list(batch),
                    output_names=_numbered("output", n_outputs),
                    dynamic_shapes=(tuple(shapes),),
                    opset_version=OPSET,
                    dynamo=True,
                    optimize=False,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = " ".join(str(error.__cause__ or error).strip().splitlines()[:2])[:400]
            raise RuntimeError(
                f"torch could not make {type(self.model).__name__} into an ONNX graph: {cause}\n"
                "The usual causes are code that branches on a tensor's values or takes only one size, and an op that "
                "ONNX lacks. learn.export has no such limits."
            ) from error
        assert program is not None
        return program.model


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{i}" for i in range(count)]


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals. Whether the graph is right is checked afterwards."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    try:
        logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)

"""`learn.export_onnx`: trace the fp32 model between its normalization and its activation, and check the result."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from learnkit.atomic import atomic_write
from learnkit.data import Normalize
from learnkit.export import fingerprint
from learnkit.export.audited import Audited, audited
from learnkit.export.items import PARTS, data_to_json
from learnkit.export.saving import destination, input_shapes, own_callbacks
from learnkit.inference import activation
from learnkit.parts import Parts
from learnkit.precision import Precision
from learnkit.precision.convert import device_of
from learnkit.precision.faults import relative_error
from learnkit.precision.trace import untraceable
from learnkit.tree import cast_floats, tensors

_OPSET = 18
_LARGEST_FILE = 2**31  # Of protobuf.
_ROWS = 5


def export_onnx(
    learn: Parts,
    file: str | os.PathLike[str],
    precision: Precision | None,
    dl: Iterable[Any] | None,
    act: Callable[[Any], Any] | None,
    dynamic_axes: Sequence[int],
) -> Path:
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f'export_onnx needs {", ".join(missing)}. In your clone of learnkit, run: pip install ".[onnx]"',
            name=missing[0],
        )
    from learnkit.export import onnx_graph

    if precision == "bf16":
        raise ValueError('ONNX runtimes have few bf16 kernels. Pass precision="fp16" or "fp32".')
    precision = precision or ("fp32" if learn.precision == "fp32" else "fp16")
    path, target = destination(learn, file), learn.known_target()
    with audited(learn, precision, dl) as subject:
        _check_size(subject)
        graph = _Graph(
            subject, learn.dls.normalize, act or activation(target, learn.known_loss()), _example(learn, subject)
        )
        expected = graph.expected()
        model = graph.trace(dynamic_axes)
        halved = {name for name, p in graph.named_parameters(remove_duplicate=False) if p in subject.halved}
        pinned = {subject.model.get_submodule(name) for name in subject.pins if not name.startswith("<")}
        scopes = {name for name, module in graph.named_modules(remove_duplicate=False) if module in pinned}
        about = data_to_json(learn.dls, target)
        notes = {"target": about["target"], "preprocess": about["preprocess"], "pins": list(subject.pins)}
        content = onnx_graph.finish(model, halved, scopes, {"learnkit": json.dumps(notes)})
    _check(content, graph.names, expected, precision)
    if learn.world.rank == 0:
        with atomic_write(path) as temporary:
            temporary.write_bytes(content)
        lost = [
            f"the {PARTS[key]} {name}" for key, name in about["not_stored"].items() if key in ("preprocess", "tfms")
        ]
        if lost := lost + [f"the callback {name}" for name in own_callbacks(learn)]:
            warnings.warn(
                f"{path.name} lacks {' and '.join(lost)}. The program that runs it must do that work.", stacklevel=3
            )
    return path


def _check_size(subject: Audited) -> None:
    size = sum(p.nbytes // (2 if p in subject.halved else 1) for p in subject.model.parameters())
    if size >= _LARGEST_FILE:
        raise ValueError(f"The weights take {size / 2**30:.1f} GiB, but one ONNX file holds under 2. Use learn.export.")


def _example(learn: Parts, subject: Audited) -> tuple[Any, ...]:
    inputs = input_shapes(learn, subject)
    if inputs is None:
        raise ValueError(
            "An ONNX graph is traced on a batch whose inputs are tensors, or one dict of them, and this learner has "
            "none. Pass such batches as dl=, or use learn.export."
        )
    return subject.inputs or fingerprint.made_up(inputs, device_of(subject.model))


class _Graph(nn.Module):
    """From flat, unnormalized fp32 inputs to the predictions of `get_preds`."""

    def __init__(
        self, subject: Audited, normalize: Normalize | None, act: Callable[[Any], Any], xb: tuple[Any, ...]
    ) -> None:
        super().__init__()
        self.model, self.training = subject.model, False
        self.dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors(xb)) else torch.float32
        # In a function, so that the tracer does not take what these refer to for a part of the model.
        self.run = lambda inputs: act(subject.call(subject.model, self._prepared(normalize, inputs), ()))
        self.keyed = isinstance(xb[0], Mapping)
        raw = xb[0] if self.keyed else xb
        raw = cast_floats(normalize.decode_inputs(raw) if normalize else raw, torch.float32)
        named = (
            raw.items() if self.keyed else [(f"input_{i}" if len(raw) > 1 else "input", t) for i, t in enumerate(raw)]
        )
        self.names = [str(name) for name, t in named if isinstance(t, Tensor)]
        batch = [t for _, t in named if isinstance(t, Tensor)]
        self.in_rows = [t.shape[:1] == batch[0].shape[:1] for t in batch]
        self.rows = lambda n: tuple(
            t[torch.arange(n) % len(t)] if in_rows else t.clone()
            for t, in_rows in zip(batch, self.in_rows, strict=True)
        )

    def _prepared(self, normalize: Normalize | None, flat: tuple[Tensor, ...]) -> tuple[Any, ...]:
        inputs = dict(zip(self.names, flat, strict=True)) if self.keyed else flat
        inputs = cast_floats(normalize.encode_inputs(inputs) if normalize else inputs, self.dtype)
        return (inputs,) if self.keyed else inputs  # type: ignore[no-any-return]

    def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
        return tuple(cast_floats(tensors(self.run(flat)), torch.float32))

    def expected(self) -> list[tuple[tuple[Tensor, ...], tuple[Tensor, ...] | None]]:
        """Batches of other sizes than the traced one, each with the model's answer unless that is random."""
        found = []
        for n in (_ROWS, 1):
            with untraceable(self.model):
                first, second = (tuple(t.cpu().clone() for t in self(*self.rows(n))) for _ in range(2))
            steady = all(
                relative_error(a.flatten().float(), b.flatten().float()) < 1e-4
                for a, b in zip(first, second, strict=True)
                if a.numel()
            )
            found.append((self.rows(n), first if steady else None))
        self.n_outputs = len(first)
        return found

    def trace(self, dynamic_axes: Sequence[int]) -> Any:
        example, free = self.rows(2), torch.export.Dim.DYNAMIC
        if not all(type(axis) is int and 0 <= axis < max(t.ndim for t in example) for axis in dynamic_axes):
            raise ValueError(f"dynamic_axes={dynamic_axes} must name axes of the input, {tuple(example[0].shape)}.")
        axes = [{0, *dynamic_axes} if in_rows else set() for in_rows in self.in_rows]
        shapes = tuple({axis: free for axis in own if axis < t.ndim} for t, own in zip(example, axes, strict=True))
        outputs = [f"output_{i}" for i in range(self.n_outputs)] if self.n_outputs > 1 else ["output"]
        try:
            with _quiet(), untraceable(self.model):
                program = torch.onnx.export(
                    *(self, example),
                    input_names=self.names,
                    output_names=outputs,
                    dynamic_shapes=(shapes,),
                    opset_version=_OPSET,
                    dynamo=True,
                    optimize=False,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
            raise RuntimeError(
                f"torch could not make {type(self.model).__name__} into an ONNX graph for any batch size: {cause}\n"
                "The usual cause is Python code that branches on a tensor's values. learn.export has no such limit."
            ) from error
        assert program is not None
        return program.model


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


def _check(content: bytes, names: list[str], expected: list[tuple[Any, Any]], precision: Precision) -> None:
    """Run the graph, since an export can succeed and still be invalid, wrong, or tied to one batch size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    advice = (
        'Nothing was written. Try precision="fp32", or use learn.export.'
        if precision != "fp32"
        else "Nothing was written. Use learn.export."
    )
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        feeds = [{name: t.cpu().numpy() for name, t in zip(names, inputs, strict=True)} for inputs, _ in expected]
        results = [session.run(None, feed) for feed in feeds]
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise RuntimeError(f"onnxruntime cannot run the exported graph: {error}\n{advice}") from error
    for (inputs, truths), result in zip(expected, results, strict=True):
        for truth, found in zip(truths or (), result, strict=False):
            same_size = truth.numel() == found.size
            flat = truth.flatten().float(), torch.as_tensor(found).flatten().float()
            error = relative_error(*flat, floor=1e-3) if same_size and found.size else float(not same_size)
            # One near tie in half precision can change an index.
            if error > (0.01 if precision == "fp32" else 0.05) and (truth.is_floating_point() or precision == "fp32"):
                raise RuntimeError(
                    f"On a batch of {len(inputs[0])}, the ONNX graph's output is off from the model's by {error:.0%}. {advice}"
                )

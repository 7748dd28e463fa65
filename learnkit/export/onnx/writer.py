"""`learn.export_onnx`: audit, trace, halve, and run the result before it is written."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from learnkit._utils.notices import add_context
from learnkit.checkpoint.atomic import atomic_write
from learnkit.engine.loop import Loop
from learnkit.export.audited import Audited, audited
from learnkit.export.fingerprint import made_up
from learnkit.export.on_cpu import cpu_dry_run
from learnkit.export.onnx.pipeline import Pipeline
from learnkit.export.save import destination, predicting_callbacks
from learnkit.export.stored_data import PARTS, data_to_json
from learnkit.precision import Precision, exact_weights, precision_of
from learnkit.precision.audit.faults import relative_error

_BEFORE_THE_GRAPH = ("preprocess", "tfms")
_LARGEST_FILE = 2**31  # Of protobuf.


def export_onnx(
    loop: Loop,
    file: str | os.PathLike[str] | None,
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
    from learnkit.export.onnx import graph

    if precision == "bf16":
        raise ValueError('ONNX runtimes have few bf16 kernels. Pass precision="fp16" or "fp32".')
    run = loop.run
    precision = precision or ("fp32" if precision_of(run.model) == "fp32" else "fp16")
    path, target = destination(run, "export.onnx" if file is None else file), loop.objective.output_kind
    about = data_to_json(run.dls, target)
    with audited(loop, precision, dl) as subject, exact_weights(subject.model):
        _check_size(subject)
        act = act or loop.objective.activation()
        pipeline = Pipeline(subject, run.dls.normalize, act, _example(subject))
        trials = _trials(pipeline, dynamic_axes)
        model = pipeline.trace(trials[0].rows, dynamic_axes, len(trials[0].outputs))
        notes = {key: about[key] for key in ("target", "preprocess", "meaning")} | {"pins": list(subject.pins)}
        content = graph.finish(model, *_halved_and_pinned(pipeline, subject), pipeline.by_row, json.dumps(notes))
    _check(content, trials, precision)

    def write() -> None:
        with atomic_write(path, lambda old: file is not None and _is_ours(old)) as temporary:
            temporary.write_bytes(content)

    run.world.once(f"export {file}", write)
    lost = [f"the {PARTS[key]} {name}" for key, name in about["not_stored"].items() if key in _BEFORE_THE_GRAPH]
    lost += ["the table's encoding"] if (about["preprocess"] or {}).get("kind") == "table" else []
    if lost := lost + [f"the callback {name}" for name in predicting_callbacks(run)]:
        warnings.warn(f"{path.name} lacks {' and '.join(lost)}. The program that runs it must do that.", stacklevel=3)
    if not trials[0].repeats:
        warnings.warn(
            f"The model gives different outputs for one input, so the values of {path.name} are unchecked. "
            "An ONNX graph keeps no state between calls: make any state an input and an output.",
            stacklevel=3,
        )
    return path


def _is_ours(path: Path) -> bool:
    import onnx

    with suppress(Exception):  # It may be no ONNX file at all.
        model = onnx.load(path, format="protobuf", load_external_data=False)
        return any(entry.key == "learnkit" for entry in model.metadata_props)
    return False


def _halved_and_pinned(pipeline: Pipeline, subject: Audited) -> tuple[set[str], set[str]]:
    """The weights and the modules, by every name that the tracer may know them by."""
    pinned = {module for name, module in subject.model.named_modules() if name in subject.pins}
    return (
        {name for name, p in pipeline.named_parameters(remove_duplicate=False) if p in subject.halved},
        {name for name, module in pipeline.named_modules(remove_duplicate=False) if module in pinned},
    )


def _check_size(subject: Audited) -> None:
    size = sum(p.nbytes // (2 if p in subject.halved else 1) for p in subject.model.parameters())
    if size >= _LARGEST_FILE:
        raise ValueError(f"The weights take {size / 2**30:.1f} GiB, but one ONNX file holds under 2. Use learn.export.")


def _example(subject: Audited) -> tuple[Any, ...]:
    if subject.inputs is None:
        raise ValueError(
            "An ONNX graph is traced on a batch whose inputs are tensors, or one dict of them, and this learner has "
            "none. Pass such batches as dl=, or use learn.export."
        )
    return subject.xb or made_up(subject.inputs)


class _Trial(NamedTuple):
    rows: int | None  # None for the whole example.
    inputs: dict[str, Tensor]
    outputs: list[Tensor]
    repeats: bool  # False for a model that draws random numbers or keeps state.


def _trials(pipeline: Pipeline, dynamic_axes: Sequence[int]) -> list[_Trial]:
    """The batch to trace on, then batches of other shapes, each with the model's output on the CPU."""
    shape = max((t.shape for t in pipeline.example().values()), key=len)
    if not all(type(axis) is int and 0 <= axis < len(shape) for axis in dynamic_axes):
        raise ValueError(f"dynamic_axes={dynamic_axes} must count from 0 along the input's {len(shape)} axes.")

    def trial(rows: int | None, halved_axes: Sequence[int] = ()) -> _Trial:
        with cpu_dry_run(pipeline.model):
            passes = (pipeline(*pipeline.batch(rows, halved_axes).values()) for _ in range(2))
            first, second = ([t.clone() for t in outputs] for outputs in passes)
        repeats = all(_error(a, b) < 1e-4 for a, b in zip(first, second, strict=True))
        return _Trial(rows, pipeline.batch(rows, halved_axes), first, repeats)

    trials = []
    for rows, axes in ((2, ()), (1, ()), (5, ()), (3, dynamic_axes)):
        with suppress(Exception):  # The graph need not take what the model refuses, such as a part of a graph's nodes.
            trials.append(trial(rows, axes))
    if trials and trials[0].rows == 2:
        return trials
    try:
        return [trial(None), *trials]
    except Exception as error:
        add_context(error, "export_onnx runs the model on the CPU, on a real batch if there is one. dl= gives it one.")
        raise


def _error(truth: Tensor, found: Tensor) -> float:
    if truth.numel() != found.numel() or not truth.numel():
        return float(truth.numel() != found.numel())
    return relative_error(truth.flatten().float(), found.flatten().float(), floor=1e-3)


def _check(content: bytes, trials: list[_Trial], precision: Precision) -> None:
    """Run the graph, since an export can succeed and still be invalid, wrong, or tied to one batch size."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    half = precision != "fp32"
    advice = "Nothing was written. Use " + ('precision="fp32" or learn.export.' if half else "learn.export.")
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        results = [session.run(None, {name: t.numpy() for name, t in trial.inputs.items()}) for trial in trials]
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise RuntimeError(f"onnxruntime cannot run the exported graph: {error}\n{advice}") from error
    for trial, result in zip(trials, results, strict=True):
        for truth, found in zip(trial.outputs, result, strict=True):
            # One near tie in half precision can change an index.
            counts = trial.repeats and (truth.is_floating_point() or not half)
            if counts and (off := _error(truth, torch.as_tensor(found))) > (0.05 if half else 0.01):
                shape = tuple(next(iter(trial.inputs.values())).shape)
                raise RuntimeError(f"On an input of shape {shape}, the ONNX graph is off by {off:.0%}. {advice}")

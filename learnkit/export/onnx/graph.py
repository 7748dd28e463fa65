"""Finish a traced fp32 graph: fold it, halve what the audit allows, and strip local paths.

Halving after tracing lets BatchNorm fold in fp32 first. Tracing the half model gives graphs that no runtime accepts.
"""

import ast
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common as passes

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_SCOPES = "pkg.torch.onnx.name_scopes"

# As under autocast, these run in half if their weights are half.
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN"}
# These stay in half if all their inputs are. The rest, norms and softmax among them, run in fp32.
_FOLLOWING = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Slice", "Split", "Concat"),
    *("Gather", "MaxPool", "Relu", "LeakyRelu", "PRelu", "Tanh", "HardSwish", "Add"),
}


def finish(model: ir.Model, halved: set[str], pinned: set[str], by_row: list[str], notes: str) -> bytes:
    """Takes the names of the weights to store in fp16, the modules that stay fp32, and the inputs with a batch axis."""

    def should_fold(node: ir.Node) -> bool | None:
        return False if any(value is not None and value.name in halved for value in node.inputs) else None

    # A folded weight would lose the name by which it is known.
    onnxscript.optimizer.optimize_ir(model, should_fold=should_fold)
    if halved:
        _Halving(model.graph, halved, pinned).run()
    for step in (passes.RemoveUnusedNodesPass, passes.NameFixPass, passes.TopologicalSortPass):
        step()(model)
    _name_axes(model.graph, by_row)
    _strip(model)
    model.metadata_props["learnkit"] = notes
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


class _Halving:
    """Each fp32 value may get a half twin, joined to it by a Cast. The Casts that nothing needs are dropped later."""

    def __init__(self, graph: ir.Graph, halved: set[str], pinned: set[str]) -> None:
        self.graph, self.halved, self.pinned = graph, halved, pinned
        self.half_twins: dict[ir.Value, ir.Value] = {}
        self.narrowed: dict[ir.Value, ir.Value] = {}
        self.weights: set[ir.Value] = set()  # Half weights, and what is made of them alone, such as a transpose.

    def run(self) -> None:
        nodes = list(self.graph)
        for name, weight in list(self.graph.initializers.items()):
            if name in self.halved and weight.dtype == _FLOAT and _fits(weight):
                half = self._constant(weight)
                self.weights.add(wide := self._widen(half, weight, self.graph.insert_before, nodes[0]))
                self.half_twins[wide] = half
        for node in nodes:
            if self._runs_in_half(node):
                self._convert(node)

    def _runs_in_half(self, node: ir.Node) -> bool:
        floats = _floats(node)
        typed = all(value is None or value.dtype is not None for value in node.inputs)
        if node.domain or not floats or not typed or self._is_pinned(node):
            return False
        if any(value.is_graph_output() for value in node.outputs) and node.op_type not in _WEIGHTED:
            return False
        if node.op_type in _WEIGHTED:
            return any(value in self.weights for value in floats.values()) and all(map(_fits, floats.values()))
        return node.op_type in _FOLLOWING and all(value in self.half_twins for value in floats.values())

    def _is_pinned(self, node: ir.Node) -> bool:
        if _SCOPES not in node.metadata_props:
            return bool(self.pinned)
        *modules, _ = ast.literal_eval(node.metadata_props[_SCOPES])  # The last entry is the op itself.
        return bool(modules) and modules[-1] in self.pinned

    def _convert(self, node: ir.Node) -> None:
        floats = _floats(node)
        is_weight = all(value in self.weights for value in floats.values()) and node.op_type != "Gather"
        for index, value in floats.items():
            node.replace_input_with(index, self.half_twins.get(value) or self._narrow(value, node))
        for half in node.outputs:
            if half.name and half.dtype in (_FLOAT, None):
                wide = self._widen(half, half, self.graph.insert_after, node)
                half.dtype, self.half_twins[wide] = _HALF, half
                self.weights |= {wide} if is_weight else set()

    def _widen(
        self, half: ir.Value, old: ir.Value, insert: Callable[[ir.Node, ir.Node], None], at: ir.Node
    ) -> ir.Value:
        """An fp32 Cast of `half`, which takes the place of `old`."""
        users, cast = list(old.uses()), _cast(half, _FLOAT)
        insert(at, cast)
        wide = cast.outputs[0]
        for user, index in users:
            user.replace_input_with(index, wide)
        for index, output in enumerate(self.graph.outputs):
            if output is old and old is half:
                self.graph.outputs[index] = wide
                wide.name, half.name = half.name, wide.name
        return wide

    def _narrow(self, value: ir.Value, user: ir.Node) -> ir.Value:
        if value not in self.narrowed:
            if value.is_initializer():
                self.narrowed[value] = self._constant(value)
            else:
                self.graph.insert_before(user, cast := _cast(value, _HALF))
                self.narrowed[value] = cast.outputs[0]
        return self.narrowed[value]

    def _constant(self, value: ir.Value) -> ir.Value:
        assert value.const_value is not None
        name = f"{value.name}_fp16"
        tensor = ir.tensor(value.const_value.numpy().astype(np.float16), name=name)
        half = ir.Value(name=name, shape=value.shape, type=ir.TensorType(_HALF), const_value=tensor)
        self.graph.register_initializer(half)
        return half


def _floats(node: ir.Node) -> dict[int, ir.Value]:
    return {index: value for index, value in enumerate(node.inputs) if value is not None and value.dtype == _FLOAT}


def _cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
    output = ir.Value(name=f"{value.name}_{dtype.name.lower()}", shape=value.shape, type=ir.TensorType(dtype))
    return ir.node("Cast", [value], {"to": int(dtype)}, outputs=[output])


def _fits(value: ir.Value) -> bool:
    """Folding BatchNorm can take a weight out of half's range."""
    if value.const_value is None or not value.const_value.size:
        return True
    peak = np.abs(value.const_value.numpy()).max()
    return bool(peak == 0 or 1e-5 < peak <= np.finfo(np.float16).max)


def _name_axes(graph: ir.Graph, by_row: list[str]) -> None:
    """The tracer's names, such as `s77`, mean nothing to whoever reads the file."""
    names: dict[str | None, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim):
                is_batch = axis == 0 and value.name in by_row
                names.setdefault(size.value, "batch" if is_batch else f"{value.name}_axis_{axis}")
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else names.get(n.value) for n in value.shape])


def _strip(model: ir.Model) -> None:
    """The tracer notes a stack trace, with its paths, at every node."""
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values(), *(out for node in graph for out in node.outputs)):
            value.metadata_props.clear()

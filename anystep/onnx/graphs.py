"""ONNX graphs, written as calls: `op.Add(x, 1)`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from jax.typing import DTypeLike
from onnx_ir.passes import common as passes

OPSET, IR_VERSION = 21, 10  # ONNX Runtime has read these since 1.18

FLOAT, INT64, BOOL = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.BOOL


def placeholder(dtype: DTypeLike, shape: Iterable[object], name: str | None = None) -> ir.Value:
    return typed(ir.Value(name=name), dtype, shape)


def typed(value: ir.Value, dtype: DTypeLike, shape: Iterable[object]) -> ir.Value:
    value.dtype = ir.DataType.from_numpy(np.dtype(dtype))
    value.shape = ir.Shape([side if isinstance(side, int | None) else str(side) for side in shape])
    return value


class Builder:
    """Each ONNX operator is a method. Python's floats become float32, and its integers int64."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        def call(*inputs: object, outputs: int | None = None, **attributes: Any) -> Any:
            values = [None if x is None else constant(x) for x in inputs]
            self.nodes.append(node := ir.node(operator, values, attributes, num_outputs=outputs or 1))
            return node.outputs if outputs else node.outputs[0]

        return call

    def vector(self, *parts: ir.Value | int) -> ir.Value:
        """A shape, from whole numbers and what `Shape` gives."""
        pieces = (x if isinstance(x, ir.Value) and _is_shape(x) else self.Unsqueeze(x, [0]) for x in parts)
        return self.Concat(*pieces, axis=0)

    def side(self, x: ir.Value, axis: int) -> ir.Value:
        return self.Gather(self.Shape(x), axis)

    def graph(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """A branch or a loop's body. It may not hand on an input or an outer value as it is."""
        copies = [self.Identity(x) for x in outputs]
        return ir.Graph(inputs, copies, nodes=self.nodes, name="body")

    def model(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], **fields: Any) -> ir.Model:
        graph = ir.Graph(inputs, outputs, nodes=self.nodes, opset_imports={"": OPSET}, name="sampler")
        model, reserved = ir.Model(graph, ir_version=IR_VERSION, **fields), {*inputs, *outputs}
        passes.RemoveUnusedNodesPass()(model)
        values = {x: None for node in graph.all_nodes() for x in (*node.inputs, *node.outputs) if x is not None}
        values |= dict.fromkeys(x for inner in graph.subgraphs() for x in inner.inputs)
        for number, node in enumerate(graph.all_nodes()):
            node.name = f"n{number}"
        for number, value in enumerate(x for x in values if x not in reserved):
            value.name = f"v{number}"
            if value.const_value is not None and value.producer() is None:
                # ONNX Runtime arranges a weight for speed only in the graph that holds it.
                readers = {use.node.graph for use in value.uses()} - {None}
                (readers.pop() if len(readers) == 1 else graph).register_initializer(value)  # type: ignore[union-attr]
        return model


def _is_shape(x: ir.Value) -> bool:
    return (node := x.producer()) is not None and node.op_type == "Shape"


def constant(x: object) -> ir.Value:
    if isinstance(x, ir.Value):
        return x
    array = np.asarray(x)
    array = array.astype(np.float32) if array.dtype == np.float64 else array
    value = placeholder(array.dtype, array.shape)
    value.const_value = ir.Tensor(array)
    return value

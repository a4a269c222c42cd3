"""From a traced program to ONNX nodes. jax2onnx converts each stretch between loops and branches.

Its own loops carry every weight as state, which ONNX Runtime cannot arrange for speed, and some fail on this JAX.
"""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import jax
import jax2onnx
import numpy as np
import onnx_ir as ir

from anystep.onnx.graphs import BOOL, OPSET, Builder, constant, placeholder, typed
from anystep.onnx.programs import Block, Operand, Operation, Table, Variable

LARGEST_LITERAL = 16  # jax2onnx sees no larger array, so it can copy no weight
LONGEST_STRETCH = 500  # operations; its time goes as their square


def lowered(op: Builder, program: Block, inputs: Sequence[ir.Value | None], sizes: Mapping[Any, ir.Value]) -> list:
    """Adds `program` to `op`, and gives its results. `sizes` has the value of each symbol in its shapes."""
    lowering = _Lowering(op, sizes)
    lowering.values.update((x, value) for x, value in zip(program.parameters, inputs, strict=True) if value is not None)
    return lowering.results(op, program)


class _Lowering:
    def __init__(self, op: Builder, sizes: Mapping[Any, ir.Value]):
        self.values: dict[Variable, ir.Value] = {}
        self._constants: dict[int, ir.Value] = {}
        # jax2onnx reads a symbol from an input's shape. This one takes no memory.
        self._ruler = Variable(jax.ShapeDtypeStruct((*sizes, 0), np.float32))
        self.values[self._ruler] = op.ConstantOfShape(op.vector(*sizes.values(), 0))

    def results(self, op: Builder, block: Block) -> list[ir.Value]:
        runs = itertools.groupby(block.operations, lambda x: isinstance(x.kind, str))
        groups = [(own, part) for own, run in runs for part in itertools.batched(run, LONGEST_STRETCH)]
        for number, (own, operations) in enumerate(groups, 1):
            if own:
                for operation in operations:
                    self._control(op, operation)
            else:
                later = [Operation("", block.results, []), *(x for _, rest in groups[number:] for x in rest)]
                self._stretch(op, operations, {x for operation in later for x in operation.reads()})
        return [self._value(op, x) for x in block.results]

    def _value(self, op: Builder, x: Operand) -> ir.Value:
        if isinstance(x, Table):
            return op.Gather(self._value(op, x.rows), self.values[x.step])
        if isinstance(x, np.ndarray):
            return self._constants.setdefault(id(x), constant(x))
        if x not in self.values:
            raise NotImplementedError("a random draw that is not an input")
        return self.values[x]

    def _graph(self, block: Block) -> ir.Graph:
        op, inputs = Builder(), [placeholder(x.aval.dtype, x.aval.shape) for x in block.parameters]
        self.values.update(zip(block.parameters, inputs, strict=True))
        graph = op.graph(inputs, self.results(op, block))
        for value, shape in zip(graph.outputs, map(_shape, block.results), strict=True):
            typed(value, shape.dtype, shape.shape)
        return graph

    def _control(self, op: Builder, operation: Operation) -> None:
        inputs, graphs = [self._value(op, x) for x in operation.inputs], list(map(self._graph, operation.blocks))
        if operation.kind == "If":
            inputs, attributes = [op.Cast(*inputs, to=BOOL)], {"else_branch": graphs[0], "then_branch": graphs[1]}
        else:
            attributes = {"body": graphs[0]} if graphs else {}
        outputs = getattr(op, str(operation.kind))(*inputs, outputs=len(operation.outputs), **attributes)
        for x, value in zip(operation.outputs, outputs, strict=True):
            self.values[x] = typed(value, x.aval.dtype, x.aval.shape)

    def _stretch(self, op: Builder, operations: Sequence[Operation], needed: set[Variable]) -> None:
        made = {id(x): x for operation in operations for x in operation.outputs}
        read = {id(x): x for operation in operations for x in operation.inputs if id(x) not in made}
        given = [self._ruler, *(x for x in read.values() if not isinstance(x, np.ndarray) or x.size > LARGEST_LITERAL)]
        wanted = [x for x in made.values() if x in needed]

        def compute(*arrays: jax.Array) -> list[Any]:
            values: dict[int, Any] = read | dict(zip(map(id, given), arrays, strict=True))
            for equation, inputs, outputs, _ in operations:
                assert not isinstance(equation, str)
                results = equation.primitive.bind(*(values[id(x)] for x in inputs), **equation.params)
                values.update(zip(map(id, outputs), jax.tree.leaves(results), strict=True))
            return [values[id(x)] for x in wanted]

        # It warns of each of its converters that does not suit this JAX, needed or not, and replaces cumsum for good.
        quiet = mock.patch.object(logging.getLogger("jax2onnx.plugins.plugin_system"), "disabled", True)
        with quiet, mock.patch.object(jax.numpy, "cumsum", jax.numpy.cumsum):
            graph = jax2onnx.to_onnx(compute, list(map(_shape, given)), opset=OPSET, return_mode="ir").graph
        copies = {x: self._value(op, given[int(x.name.removeprefix("in_"))]) for x in graph.inputs}
        copies |= {x: constant(x.const_value.numpy()) for x in graph.initializers.values()}
        for node in graph:
            inputs, operator = [x and copies[x] for x in node.inputs], getattr(op, node.op_type)
            outputs = operator(*inputs, outputs=len(node.outputs), **node.attributes)
            copies.update(zip(node.outputs, outputs, strict=True))
        self.values.update((x, copies[value]) for x, value in zip(wanted, graph.outputs, strict=True))


def _shape(x: Operand) -> jax.ShapeDtypeStruct:
    like = x.aval if isinstance(x, Variable) else x.rows[0] if isinstance(x, Table) else x
    return jax.ShapeDtypeStruct(like.shape, like.dtype)

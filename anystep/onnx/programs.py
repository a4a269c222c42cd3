"""A traced function as plain operations: calls are opened, and what no input can change is computed now, by JAX.

That includes a loop's times and coefficients, which become tables. So a schedule needs no ONNX operators, and a last
digit that rounds otherwise cannot send a step down another branch.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Var

MOST_FOLDED, MOST_TABULATED = 4096, 4  # numbers, in all and for each step; a network's work stays in the model
CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
IDENTITIES = {"optimization_barrier", "stop_gradient", "copy", "name"}


@dataclasses.dataclass(eq=False)
class Variable:
    """An array that the model computes."""

    aval: Any


class Table(NamedTuple):
    """An array that depends on a loop's step alone."""

    rows: np.ndarray
    step: Variable


Operand = Variable | Table | np.ndarray


class Block(NamedTuple):
    parameters: list[Variable]
    operations: list["Operation"]
    results: list[Operand]


class Operation(NamedTuple):
    """A primitive of JAX's; or ONNX's `Loop` or `If` with its blocks, which also read what is outside them."""

    kind: JaxprEqn | str
    inputs: list[Operand]
    outputs: list[Variable]
    blocks: tuple[Block, ...] = ()

    def reads(self) -> Iterator[Variable]:
        for x in (*self.inputs, *(x for block in self.blocks for x in block.results)):
            yield from () if isinstance(x, np.ndarray) else (x.step if isinstance(x, Table) else x,)
        yield from (x for block in self.blocks for operation in block.operations for x in operation.reads())


def traced(function: Callable[..., Any], *shapes: jax.ShapeDtypeStruct) -> Block:
    parameters, operations = [Variable(shape) for shape in shapes], list[Operation]()
    return _block(parameters, operations, _Opener().run(jax.make_jaxpr(function)(*shapes), parameters, operations))


def _block(parameters: list[Variable], operations: list[Operation], results: list[Operand]) -> Block:
    """Without the operations that the results do not need."""
    needed, kept = set(Operation("", results, []).reads()), []
    for operation in reversed(operations):
        if needed.intersection(operation.outputs):
            needed.update(operation.reads())
            kept.append(operation)
    return Block(parameters, kept[::-1], results)


def _counters() -> list[Variable]:
    """What the body of a `Loop` takes first."""
    return [Variable(jax.ShapeDtypeStruct((), np.int64)), Variable(jax.ShapeDtypeStruct((), bool))]


class _Opener:
    def __init__(self) -> None:
        self._arrays: dict[int, tuple[object, np.ndarray]] = {}  # so that a weight is one array wherever it is read

    def run(self, jaxpr: Any, arguments: Sequence[Operand], operations: list[Operation]) -> list[Operand]:
        constants = [self._arrays.setdefault(id(x), (x, np.asarray(x)))[1] for x in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

        def read(x: Any) -> Operand:
            return values[x] if isinstance(x, Var) else np.asarray(x.val, x.aval.dtype)

        for equation in jaxpr.eqns:
            results = self._equation(equation, list(map(read, equation.invars)), operations)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, inputs: list[Operand], operations: list[Operation]) -> Sequence[Operand]:
        name, parameters = equation.primitive.name, equation.params
        if name in IDENTITIES:
            return inputs
        if name in CALLS:
            return self.run(parameters.get("jaxpr") or parameters["call_jaxpr"], inputs, operations)
        if (known := _folded(equation, inputs)) is not None:
            return known
        if name in REWRITES:
            shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
            rewritten = jax.make_jaxpr(functools.partial(REWRITES[name], **parameters))(*shapes)
            return self.run(rewritten, inputs, operations)
        if name == "concatenate":  # to ONNX's Reshape, a side of 0 means something else
            inputs = [x for x, own in zip(inputs, equation.invars, strict=True) if 0 not in own.aval.shape] or inputs
        outputs = [Variable(x.aval) for x in equation.outvars]
        if control := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
            return control(inputs, outputs, operations, **parameters)  # type: ignore[operator]
        operations.append(Operation(equation, inputs, outputs))
        return outputs

    def _scan(self, inputs: list, outputs: list, operations: list, *, jaxpr: Any, length: int, **rest: Any) -> list:
        fixed, carried, _ = map(len, rest["ft_in"].unpack())
        if rest["reverse"]:
            raise NotImplementedError("a scan in reverse")
        constants, first, sequences = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]
        (step, going), state = _counters(), [Variable(x.aval) for x in outputs[:carried]]
        once = length == 1 and carried == len(outputs)
        inner, rows = operations if once else [], list[Operand]()
        for x, own in zip(sequences, jaxpr.in_avals[fixed + carried :], strict=True):
            if isinstance(x, np.ndarray):
                rows.append(np.asarray(x[0]) if once else Table(x, step))
            else:
                rows.append(row := Variable(own))
                inner.append(Operation("Gather", [x, np.array(0) if once else step], [row]))
        results = self.run(jaxpr, [*constants, *(first if once else state), *rows], inner)
        if once:
            return results
        body = _block([step, going, *state], inner, [going, *results])
        operations.append(Operation("Loop", [np.array(length), np.array(True), *first], outputs, (body,)))
        return outputs

    def _while(self, inputs: list, outputs: list, operations: list, **parameters: Any) -> list:
        first, split = inputs[len(inputs) - len(outputs) :], parameters["cond_nconsts"]

        def goes_on(state: list, operations: list) -> Operand:
            return self.run(parameters["cond_jaxpr"], [*inputs[:split], *state], operations)[0]

        def advanced(state: list, operations: list) -> tuple[Operand, list]:
            state = self.run(parameters["body_jaxpr"], [*inputs[split : -len(outputs)], *state], operations)
            return goes_on(state, operations), state

        # Unguided, the loop over conditions runs once. A model with no loop suits more runtimes.
        if isinstance(starts := goes_on(first, operations), np.ndarray) and starts:
            again, state = advanced(first, trial := list[Operation]())
            if isinstance(again, np.ndarray) and not again:
                operations += trial
                return state
        own, inner = [Variable(x.aval) for x in outputs], list[Operation]()
        again, state = advanced(own, inner)
        body = _block([*_counters(), *own], inner, [again, *state])
        operations.append(Operation("Loop", [np.array(np.iinfo(np.int64).max), starts, *first], outputs, (body,)))
        return outputs

    def _cond(self, inputs: list, outputs: list, operations: list, *, branches: tuple, **unused: Any) -> list:
        if isinstance(inputs[0], np.ndarray):
            return self.run(branches[inputs[0]], inputs[1:], operations)
        if len(branches) != 2:
            raise NotImplementedError("a switch between more than two branches")
        blocks = [_block([], inner := list[Operation](), self.run(branch, inputs[1:], inner)) for branch in branches]
        operations.append(Operation("If", inputs[:1], outputs, tuple(blocks)))
        return outputs


def _folded(equation: Any, inputs: list[Operand]) -> list[Operand] | None:
    steps = {x.step for x in inputs if isinstance(x, Table)}
    name, shapes = equation.primitive.name, [x.aval.shape for x in equation.outvars]
    symbolic = name == "dim_as_value" or any(jax.export.is_symbolic_dim(side) for shape in shapes for side in shape)
    if symbolic or len(steps) > 1 or any(isinstance(x, Variable) for x in inputs):
        return None
    if max(map(math.prod, shapes), default=0) > (MOST_TABULATED if steps or name == "dot_general" else MOST_FOLDED):
        return None

    def compute(*arrays: Any) -> list[jax.Array]:
        return jax.tree.leaves(equation.primitive.bind(*arrays, **equation.params))

    if not steps:
        return [np.asarray(x) for x in compute(*inputs)]
    axes = tuple(0 if isinstance(x, Table) else None for x in inputs)
    tables = map(np.asarray, jax.vmap(compute, axes)(*(x.rows if isinstance(x, Table) else x for x in inputs)))
    return [np.asarray(rows[0]) if (rows == rows[0]).all() else Table(rows, *steps) for rows in tables]


# Primitives that are newer than jax2onnx, in older ones.
REWRITES: dict[str, Callable[..., Any]] = {
    "stack": lambda *arrays, axis: lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])],
}

"""`bridge.shared` for an ONNX model: what the source knows of its target is kept."""

import jax
import numpy as np
import onnx_ir as ir

from anystep.onnx import programs
from anystep.onnx.graphs import BOOL, FLOAT, INT64, Builder, placeholder, typed
from anystep.onnx.lowering import lowered
from bridge import shared
from bridge.windows import BLOCK
from common.data import DataSpec
from common.values import Values


def kept(op: Builder, data: DataSpec, made: ir.Value, source: ir.Value) -> ir.Value:
    if data.shared == "luminance":
        size = jax.export.symbolic_shape("images, rows, columns")
        shapes = (jax.ShapeDtypeStruct((*size, channels), np.float32) for channels in (3, data.source_channels))
        sizes = {symbol: op.side(made, axis) for axis, symbol in enumerate(size)}
        return lowered(op, programs.traced(shared.with_luminance, *shapes), [made, source], sizes)[0]
    if data.shared == "unmasked":
        holes = _holes(op, op.Transpose(source, perm=[0, 3, 1, 2]), data.source_values)
        return op.Where(op.Transpose(holes, perm=[0, 2, 3, 1]), made, source)
    return made


def _holes(op: Builder, image: ir.Value, values: Values) -> ir.Value:
    """[B, C, H, W] → bool [B, 1, H, W]. It looks at all of an image at once, and not at a block and its margin."""

    def everywhere(condition: ir.Value) -> ir.Value:
        return op.ReduceMin(op.Cast(condition, to=FLOAT), [1])

    middle, tolerance = shared.mid_grey(values)
    grey = everywhere(op.LessOrEqual(op.Abs(op.Sub(image, middle)), np.reshape(tolerance, (-1, 1, 1))))
    others, shape = op.Sub(1.0, grey), op.Shape(grey)
    pixels = op.ReduceProd(op.Shape(grey, start=2), keepdims=0)
    numbers = op.Reshape(op.Cast(op.Range(1, op.Add(pixels, 1), 1), to=FLOAT), op.Shape(grey, start=2))
    labels = _flooded(op, op.Mul(grey, numbers), grey)
    places = op.Cast(op.Flatten(labels), to=INT64)

    def summed(x: ir.Value) -> ir.Value:
        """Over the grey patch that each pixel is in."""
        zeros = op.ConstantOfShape(op.vector(op.side(grey, 0), op.Add(pixels, 1)))
        sums = op.ScatterElements(zeros, places, op.Flatten(op.Mul(x, grey)), axis=1, reduction="add")
        return op.Reshape(op.GatherElements(sums, places, axis=1), shape)

    def count(*factors: ir.Value) -> ir.Value:
        return op.ReduceSum(op.Mul(*factors), [1, 2, 3])

    farthest = op.ReduceMax(op.Abs(image), [1])
    jumps = op.Div(_nearby_largest(op, op.Mul(farthest, others)), shared.GREY_LEVEL)
    area, rim, jump = map(summed, (grey, op.Sign(jumps), jumps))
    small = op.Less(area, float(shared.SMALLEST_HOLE))
    specks = count(op.Cast(op.And(small, op.Equal(labels, numbers)), to=FLOAT), grey)
    nearby = count(everywhere(op.Less(farthest, shared.NEARLY_GREY)), others)
    blocks = op.Ceil(op.Div(op.Cast(pixels, to=FLOAT), float(BLOCK**2)))
    dead = op.Greater(specks, op.Add(op.Div(nearby, 2.0), op.Mul(blocks, float(shared.CHANCE_SPECKS))))
    least = op.Add(op.Div(float(shared.SMALL_JUMP), op.Max(area, 1.0)), float(shared.LEAST_JUMP))
    stands_out = op.And(op.Not(small), op.GreaterOrEqual(jump, op.Mul(rim, least)))
    sure = op.Or(op.Or(dead, stands_out), op.GreaterOrEqual(area, float(shared.SURE_HOLE)))
    return op.And(op.Cast(grey, to=BOOL), sure)


def _flooded(op: Builder, labels: ir.Value, inside: ir.Value) -> ir.Value:
    """Each pixel that is `inside` gets the largest label that it is connected to."""
    body, old = Builder(), placeholder(np.float32, [None] * 4)
    new = body.Mul(_nearby_largest(body, old), inside)
    changed = body.Greater(body.ReduceMax(body.Sub(new, old), keepdims=0), 0.0)
    graph = body.graph([placeholder(np.int64, ()), placeholder(bool, ()), old], [changed, new])
    typed(graph.outputs[0], bool, ())
    typed(graph.outputs[1], np.float32, [None] * 4)
    return op.Loop(None, True, labels, body=graph)


def _nearby_largest(op: Builder, x: ir.Value) -> ir.Value:
    return op.MaxPool(x, kernel_shape=[3, 3], pads=[1] * 4)

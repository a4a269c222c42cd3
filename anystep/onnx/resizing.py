"""`Picture.resized` in ONNX's operators. Its own `Resize` would round some pixels to another grey level than Pillow."""

import functools
import math

import numpy as np
import onnx_ir as ir

from anystep.onnx.graphs import FLOAT, INT64, Builder
from common.values import Values

UNIT = 2**22  # of Pillow's weights for 8 bits
DOUBLE, INT32 = ir.DataType.DOUBLE, ir.DataType.INT32


def resized(op: Builder, x: ir.Value, scale: float, values: Values, as_tiles: bool) -> ir.Value:
    """[B, H, W, C] × `scale`. `as_tiles`, an image of whole grey levels stays so, and measurements may overshoot."""
    sides = {axis: op.side(x, axis) for axis in (2, 1)}  # in Pillow's order
    scaled = (op.Round(op.Mul(op.Cast(own, to=DOUBLE), _double(op, scale))) for own in sides.values())
    new = {axis: op.Max(op.Cast(side, to=INT64), 1) for axis, side in zip(sides, scaled, strict=True)}
    if values.kind == "ids":
        for axis, own in sides.items():
            twice = op.Mul(new[axis], 2)
            x = op.Gather(x, op.Div(op.Mul(op.Range(1, twice, 2), own), twice), axis=axis)
        return x

    def mixed(x: ir.Value, axis: int, places: ir.Value, weights: ir.Value) -> ir.Value:
        weights = op.Unsqueeze(weights, [2, 3] if axis == 1 else [2])
        terms = (op.Mul(op.Gather(x, op.Gather(places, i), axis=axis), op.Gather(weights, i)) for i in range(taps))
        return functools.reduce(op.Add, terms)

    taps = 4 if scale >= 1 else math.ceil(6 / scale)  # a side that is rounded down shrinks by up to a half more
    filters = {axis: _bicubic(op, own, new[axis], taps) for axis, own in sides.items()}
    result = x
    for axis, (places, weights) in filters.items():
        result = mixed(result, axis, places, op.Cast(weights, to=FLOAT))
    if values.is_bytes or not as_tiles:
        low, high = op.Min(op.ReduceMin(x, [1, 2, 3]), -1.0), op.Max(op.ReduceMax(x, [1, 2, 3]), 1.0)
        result = op.Min(op.Max(result, low), high)
    if not (values.is_bytes and as_tiles):
        return result

    def from_levels(levels: ir.Value) -> ir.Value:
        return op.Sub(op.Div(op.Cast(levels, to=FLOAT), 127.5), 1.0)

    levels = op.Cast(op.Clip(op.Round(op.Mul(op.Add(x, 1.0), 127.5)), 0.0, 255.0), to=INT32)
    is_whole = op.Less(op.ReduceMax(op.Abs(op.Sub(from_levels(levels), x)), [1, 2, 3]), 1e-5)
    for axis, (places, weights) in filters.items():
        total = mixed(levels, axis, places, op.Cast(op.Round(op.Mul(weights, _double(op, UNIT))), to=INT32))
        levels = op.Clip(op.Div(op.Add(total, np.int32(UNIT // 2)), np.int32(UNIT)), np.int32(0), np.int32(255))
    return op.Where(is_whole, from_levels(levels), result)


def _bicubic(op: Builder, own: ir.Value, new: ir.Value, taps: int) -> tuple[ir.Value, ir.Value]:
    """The pixels that each new one reads and their weights, [taps, new], from Keys's kernel with a = −1/2."""
    number = functools.partial(_double, op)
    ratio = op.Div(op.Cast(own, to=DOUBLE), op.Cast(new, to=DOUBLE))
    width = op.Max(ratio, number(1))
    centres = op.Sub(op.Mul(op.Add(op.Cast(op.Range(0, new, 1), to=DOUBLE), number(0.5)), ratio), number(0.5))
    first = op.Floor(op.Sub(centres, op.Mul(width, number(2))))
    places = op.Add(op.Cast(first, to=INT64), np.arange(1, taps + 1)[:, None])
    inside = op.Min(op.Max(places, 0), op.Sub(own, 1))
    distance = op.Min(op.Div(op.Abs(op.Sub(op.Cast(places, to=DOUBLE), centres)), width), number(2))
    near, far = (
        functools.reduce(lambda total, next: op.Add(op.Mul(total, distance), next), map(number, polynomial))
        for polynomial in ((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2))
    )
    weights = op.Mul(op.Where(op.Less(distance, number(1)), near, far), op.Cast(op.Equal(places, inside), to=DOUBLE))
    return inside, op.Div(weights, op.ReduceSum(weights, [0]))


def _double(op: Builder, number: float) -> ir.Value:
    return op.Constant(value=ir.Tensor(np.array(number, np.float64)))

"""`bridge.tiling` in ONNX's operators: a source of any size is mirrored onto a canvas, and perhaps cut into tiles.

On the host this is NumPy's work, so nothing can trace it. Every export is checked against the original.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from anystep.onnx.graphs import FLOAT, INT64, Builder
from bridge.tiling import canvas_sides
from common.pretrained.tiling import LONGEST_HOP

Arrays = dict[str, ir.Value]  # each [..., H, W, C]
AXES = (-3, -2)


def in_one_pass(
    op: Builder, run: Callable[[Arrays], ir.Value], arrays: Arrays, patch: tuple[int, int], stride: int, reach: int
) -> ir.Value:
    """For `tiling.exact`. Of its canvas, only what is within `reach` of the image counts."""
    size = [op.side(arrays["source"], axis) for axis in AXES]
    for axis, length, trained in zip(AXES, size, patch, strict=True):
        sides = op.vector(*canvas_sides(trained, stride))
        longest = op.Max(op.ReduceMax(sides, keepdims=0), _rounded(op, length, stride))
        canvas = op.ReduceMin(op.Where(op.GreaterOrEqual(sides, length), sides, longest), keepdims=0)
        places = _mirrored(op, op.Range(0, op.Min(canvas, _rounded(op, op.Add(length, reach), stride)), 1), length)
        arrays = {name: op.Gather(x, places, axis=axis) for name, x in arrays.items()}
    return op.Slice(run(arrays), [0, 0], op.vector(*size), AXES)


def in_tiles(
    op: Builder, run: Callable[[Arrays], ir.Value], arrays: Arrays, patch: tuple[int, int], stride: int
) -> ir.Value:
    """For `tiling.blended`. The tiles of all the images are one batch."""
    size = [op.side(arrays["source"], axis) for axis in AXES]
    canvas = [op.Max(_rounded(op, length, stride), side) for length, side in zip(size, patch, strict=True)]
    rows, columns = (_covered(op, length, side, stride) for length, side in zip(canvas, patch, strict=True))
    down, across = rows(-1, 1, patch[0], 1), columns(1, -1, 1, patch[1])

    def pixels(down: ir.Value, across: ir.Value, width: ir.Value) -> ir.Value:
        return op.Reshape(op.Add(op.Mul(down, width), across), [-1])

    def tiles(x: ir.Value) -> ir.Value:
        steps, channels = op.Shape(x, end=-4), op.side(x, -1)
        flat = op.Reshape(x, op.vector(op.Shape(x, end=-3), -1, channels))
        return op.Reshape(op.Gather(flat, read, axis=-2), op.vector(steps, -1, *patch, channels))

    read = pixels(_mirrored(op, down, size[0]), _mirrored(op, across, size[1]), size[1])
    made, count = run({name: tiles(x) for name, x in arrays.items()}), op.side(arrays["source"], 0)
    ramp = np.outer(*(np.minimum(x, x[::-1]) + 0.5 for x in map(np.arange, patch)))[..., None]
    weights = op.Expand(ramp, op.vector(op.Shape(made, end=3), 1))
    weighted = op.Concat(op.Mul(made, weights), weights, axis=-1)
    weighted = op.Reshape(weighted, op.vector(count, -1, depth := op.side(weighted, -1)))
    places = op.Expand(op.Unsqueeze(pixels(down, across, canvas[1]), [1]), op.Shape(weighted))
    zeros = op.ConstantOfShape(op.vector(count, op.Mul(*canvas), depth))
    sums = op.Reshape(
        op.ScatterElements(zeros, places, weighted, axis=1, reduction="add"), op.vector(count, *canvas, -1)
    )
    sums = op.Slice(sums, [0, 0], op.vector(*size), AXES)
    return op.Div(op.Slice(sums, [0], [-1], [3]), op.Gather(sums, [-1], axis=3))


def _covered(op: Builder, length: ir.Value, side: int, stride: int) -> Callable[..., ir.Value]:
    """The pixels of each tile along one axis, in the shape that is asked for. See `cover`."""
    room = op.Cast(op.Div(op.Sub(length, side), stride), to=FLOAT)
    hops = op.Ceil(op.Div(room, LONGEST_HOP * (side // stride)))
    starts = op.Round(op.Div(op.Mul(op.Range(0.0, op.Add(hops, 1.0), 1.0), room), op.Max(hops, 1.0)))
    places = op.Add(op.Unsqueeze(op.Mul(op.Cast(starts, to=INT64), stride), [1]), np.arange(side))
    return lambda *shape: op.Reshape(places, shape)


def _rounded(op: Builder, length: ir.Value, stride: int) -> ir.Value:
    return op.Mul(op.Div(op.Add(length, stride - 1), stride), stride)


def _mirrored(op: Builder, places: ir.Value, length: ir.Value) -> ir.Value:
    turn = op.Mod(places, period := op.Mul(length, 2))
    return op.Min(turn, op.Sub(op.Sub(period, 1), turn))

"""The ONNX model of a run, and one case of what it must compute, from the run's own sampling."""

import functools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from anystep.onnx import shared, tiling
from anystep.onnx.graphs import Builder, placeholder, typed
from anystep.onnx.resizing import resized
from anystep.onnx.sampler import Sampler
from bridge.model import Model as BridgeModel
from bridge.tiling import canvas_sides
from common.arrays import normal_at, normal_rows
from common.data import Batch
from common.errors import require
from common.storage.ownership import SIGNATURE
from input_pipeline import resizing
from tim.model import Model as TimModel

BATCH = 2  # of the check. The model is traced on one row, with symbols for its sizes
Size = tuple[int, int]


class Case(NamedTuple):
    inputs: dict[str, np.ndarray]
    images: np.ndarray


class Options(NamedTuple):
    steps: int | None = None
    sampler: str | None = None
    guidance: float | None = None
    size: Size | None = None
    mean: bool = False


def built(model: TimModel | BridgeModel, options: Options) -> tuple[ir.Model, Case]:
    return _translator(model, options) if isinstance(model, BridgeModel) else _generator(model, options)


def _generator(model: TimModel, options: Options) -> tuple[ir.Model, Case]:
    steps, name, guidance, size, _ = options
    sampling, classes = model.pipeline.chosen_sampling(name, size), model.pipeline.classes
    knobs = model.knobs(sampling.default_steps if steps is None else steps, 0, size, name, guidance)
    sampler, labels = Sampler(model, sampling, knobs), np.array([classes - 1, 0]) if classes else None
    noise = _normal(BATCH, *jax.tree.leaves(sampling.state)[0].shape)

    def sample(seed: int) -> np.ndarray:
        wanted = None if labels is None else labels.tolist()
        return model.sample(wanted, noise=noise, steps=knobs.steps, seed=seed, guidance=guidance, sampler=name)

    requests: Batch = {"noise": noise} | ({} if labels is None else {"label": labels})
    case = _with_step_noise(requests, sample, lambda: sampler.step_noise(requests, 0, normal_rows))
    op, inputs = Builder(), _placeholders(case, {})
    arrays = {name: op.Cast(x, to=ir.DataType.INT32) if name == "label" else x for name, x in inputs.items()}
    images = op.Clip(_sampled(op, sampler, arrays, case, noise.shape[1:3]), -1.0, 1.0)
    return _finished(op, inputs, images, case.images.shape[1:], sampler, name), case


def _translator(model: BridgeModel, options: Options) -> tuple[ir.Model, Case]:
    steps, name, guidance, size, mean = options
    knobs, _, name, _, tiled = model.settings(steps, 0, size, name, guidance, mean=mean)
    data, stride, working = model.run.data, model.pipeline.stride, size or model.size
    sampler = Sampler(model, model.pipeline.chosen_sampling(name, working), knobs)
    reach = model.pipeline.reach(knobs.steps) if tiled else None

    def case_at(wanted: Size, may_draw: bool) -> Case:
        source = _source(model, resizing.scaled(wanted, 1 / data.scale))
        height, width = resizing.scaled(source.shape[1:], data.scale)
        fix = f"Give a --size that {data.scale:g} divides."
        require(tiled or (height, width) == working, f"No source gives a result of {wanted[0]}x{wanted[1]}. {fix}")
        noise = None if mean else _normal(BATCH, height, width, data.channels)

        def translate(seed: int) -> np.ndarray:
            chosen: dict = {"steps": knobs.steps, "sampler": name, "size": None if tiled else working}
            with mock.patch.object(model, "warn_if_unlike"):  # it is no source of the user's
                return np.asarray(model.translate(source, noise=noise, seed=seed, mean=mean, **chosen))

        def draws() -> np.ndarray | None:
            sampling = model.pipeline.chosen_sampling(name, (height, width))
            blank = {"source": np.zeros((BATCH, height, width, data.source_channels), np.float32), "noise": noise}
            normal = functools.partial(normal_at, jnp.zeros((BATCH, 2), np.int32)) if tiled else normal_rows
            return sampler._replace(sampling=sampling).step_noise(blank, 0, normal)

        requests: Batch = {"source": source} if mean else {"noise": noise, "source": source}
        return _with_step_noise(requests, translate, draws) if may_draw else Case(requests, translate(0))

    case = case_at(working, not mean)
    if tiled and "step_noise" in case.inputs:  # past an image's edge, JAX draws afresh and ONNX mirrors: so no margin
        grain = math.lcm(stride, resizing.period(data.scale))
        widths = canvas_sides(working[1], stride) if reach is not None else range(0, 4 * working[1] + 1, grain)
        width = min((x for x in widths if working[1] < x <= 4 * working[1] and x % grain == 0), default=working[1])
        case = case_at((working[0], width), True)
    elif tiled:
        case = case_at((working[0] + stride + 3, 2 * working[1] + 5), False)

    free = ("height", "width") if tiled else working
    own = ("source_height", "source_width") if tiled and data.scale != 1 else free if tiled else None
    op, inputs = Builder(), _placeholders(case, {"noise": free, "step_noise": free} | ({"source": own} if own else {}))
    source = inputs["source"]
    source = source if data.scale == 1 else resized(op, source, data.scale, data.source_values, tiled)
    arrays = inputs | {"source": source}
    run = functools.partial(_sampled, op, sampler, case=case, size=working if reach is None else None)
    if reach is not None:
        images = tiling.in_one_pass(op, run, arrays, working, stride, reach)
    else:
        images = tiling.in_tiles(op, run, arrays, working, stride) if tiled else run(arrays)
    images = shared.kept(op, data, op.Clip(images, -1.0, 1.0), source)
    return _finished(op, inputs, op.Clip(images, -1.0, 1.0), (*free, data.channels), sampler, name), case


def _sampled(op: Builder, sampler: Sampler, arrays: tiling.Arrays, case: Case, size: Any) -> ir.Value:
    """With no `size`, at any that the stride divides."""
    like, stride = arrays.get("source") or arrays["noise"], sampler.model.pipeline.stride
    batch, rows, columns = jax.export.symbolic_shape("count, rows, columns")
    sizes = {batch: op.side(like, 0)}
    if size is None:
        size = stride * rows, stride * columns
        sizes |= {rows: op.Div(op.side(like, 1), stride), columns: op.Div(op.side(like, 2), stride)}
    shapes = {name: () if x.ndim == 1 else (*x.shape[:-4], *size, x.shape[-1]) for name, x in case.inputs.items()}
    return sampler.add_to(op, arrays, shapes, sizes)


def _with_step_noise(requests: Batch, images: Callable[[int], np.ndarray], draws: Callable[[], Any]) -> Case:
    """A sampler needs it if the seed still matters once `noise` is given."""
    first = images(0)
    return Case(requests if np.array_equal(first, images(1)) else requests | {"step_noise": draws()}, first)


def _placeholders(case: Case, sides: dict[str, tuple]) -> tiling.Arrays:
    def shape(name: str, x: np.ndarray) -> tuple:
        return ("batch",) if x.ndim == 1 else (*x.shape[:-4], "batch", *sides.get(name, x.shape[-3:-1]), x.shape[-1])

    return {name: placeholder(x.dtype, shape(name, x), public(name)) for name, x in case.inputs.items()}


def public(name: str) -> str:
    return "labels" if name == "label" else name


def _finished(
    op: Builder, inputs: tiling.Arrays, images: ir.Value, shape: tuple, sampler: Sampler, name: str | None
) -> ir.Model:
    typed(images, np.float32, ("batch", *shape)).name = "images"
    metadata = {key: json.dumps(x, ensure_ascii=False) for key, x in _metadata(sampler, name).items()}
    return op.model(list(inputs.values()), [images], producer_name=SIGNATURE, metadata_props=metadata)


def _metadata(sampler: Sampler, name: str | None) -> dict[str, object]:
    model, knobs = sampler.model, sampler.knobs
    data, name = model.run.data, name or model.run.config.sampler
    fields: dict = {"steps": knobs.steps, "sampler": model.pipeline.default_sampler if name == "auto" else name}
    fields |= {"guidance": knobs.guidance, "class_names": data.class_names, "checkpoint_step": int(model.step)}
    for side, (channels, values) in data.sides.items():
        prefix = "source_" if side == "source" else ""
        fields |= {f"{prefix}value_range": values.bounds(channels), f"{prefix}dtype": values.dtype}
        fields |= {f"{prefix}ids": values.ids} if values.ids else {}
    return fields | ({"scale": data.scale} if data.source_channels else {})


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _source(model: BridgeModel, size: Size) -> np.ndarray:
    """Waves with some grain, and a hole if the model fills those."""
    data, shape = model.run.data, (BATCH, *size, model.run.data.source_channels)
    down, across = np.indices(size)[..., None] / 5
    images = 0.6 * np.sin(down + _normal(BATCH, 1, 1, shape[-1])) * np.cos(across) + 0.05 * _normal(*shape)
    if data.shared == "unmasked":
        images[:, : size[0] // 2, size[1] // 4 : size[1] // 2] = 0
    return data.source_values.scale(data.source_values.restore(images))

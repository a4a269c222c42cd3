"""`export`: a run's averaged weights as safetensors, with their config; or its whole sampler as an ONNX model."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

import jax
from etils import epath

from anystep import binding, runs
from common.config import sides
from common.errors import require
from common.log import log
from common.storage import exports
from common.storage.ownership import Output
from common.storage.workdir import locate, read_run


def run(
    workdir: str,
    overrides: Mapping[str, object],
    out: str,
    steps: Sequence[str] | None = None,
    sampler: str | None = None,
    guidance: float | None = None,
    size: str | None = None,
    mean: bool = False,
) -> None:
    path = epath.Path(out).expanduser()
    if path.suffix.lower() == ".onnx":
        _as_onnx(workdir, overrides, Output(path, "export"), steps, sampler, guidance, size, mean)
        return
    flags = {"steps": steps, "sampler": sampler, "guidance": guidance, "size": size, "mean": mean or None}
    for flag, given in flags.items():
        require(given is None, f"--{flag} is for an ONNX model. Give an --out that ends in .onnx, or leave it out.")
    exports.check_empty(path)
    model = runs.open_model(workdir, overrides)
    exports.write_export(path, binding.settled(model.pipeline), model.params, model.step)
    log.info("Wrote the weights of step %d to %s.", model.step, path)


def _as_onnx(
    workdir: str,
    overrides: Mapping[str, object],
    output: Output,
    steps: Sequence[str] | None,
    sampler: str | None,
    guidance: float | None,
    size: str | None,
    mean: bool,
) -> None:
    installed = all(map(find_spec, ("jax2onnx", "onnx_ir", "onnxruntime")))
    require(installed, "Writing ONNX needs the onnx extra. In a checkout, run pip install -e '.[onnx]'.")
    from anystep.onnx import models, writing

    require(steps is None or len(steps) == 1, "export takes one number as --steps.")
    calls = runs.whole_numbers(steps, "steps")[0] if steps else None
    options = models.Options(calls, sampler, guidance, sides(size, "--size") if size else None, mean)
    require(jax.process_count() == 1, "An ONNX model is written by one process. Leave out --coordinator.")
    for target in output, writing.weights_beside(output):
        target.require_replaceable_file()
    stored = read_run(locate(workdir))
    require(not stored.data.captioned, "A text model cannot be written as ONNX, for its encoder. Export to a folder.")
    is_bridge = stored.config.pipeline == "bridge"
    require(is_bridge or not mean, "Only a bridge takes --mean. This model generates from noise, so leave it out.")
    exact = {field: "float32" for field in ("precision", "autoencoder_precision") if field in stored.config}
    require(all(overrides.get(x, "float32") == "float32" for x in exact), "ONNX models are float32. Set no precision.")
    model = runs.open_model(workdir, {**overrides, **exact})
    converted, case = models.built(model, options)
    difference, files = writing.write(output, converted, case)
    inputs = ", ".join(f"{x.name} {x.shape}" for x in converted.graph.inputs)
    log.info("Wrote %s, which takes %s. It is within %.1e of JAX.", " and ".join(files), inputs, difference)

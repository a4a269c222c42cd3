"""`import`: a diffusers model or a PyTorch checkpoint → a folder that samples and fine-tunes like an export."""

from collections.abc import Mapping

from etils import epath
from ml_collections import ConfigDict

import bridge.convert
import tim.convert
from anystep import binding, runs
from common.arrays import Params
from common.errors import require
from common.log import log
from common.pretrained import hub
from common.storage import exports
from common.storage.weights import read_tensors
from common.storage.workdir import HUB_PREFIX, Run
from tim import diffusers_pipeline, dit_family

CONVERTERS = {"tim": tim.convert.from_official, "bridge": bridge.convert.from_official}
SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def run(config: ConfigDict | None, weights: str, workdir: str, overrides: Mapping[str, str]) -> None:
    folder = epath.Path(workdir).expanduser()
    exports.check_empty(folder)
    name, path = weights.removeprefix(HUB_PREFIX), epath.Path(weights).expanduser()
    if path.is_dir() or (hub.is_name(name) and path.suffix not in SUFFIXES):
        run, params = diffusers_pipeline.convert(config, name, overrides.get("data.image_size"))
        run = _with_flags(run, params, overrides)
    else:
        run, params = _from_file(config, path, overrides)
    pipeline = runs.build(run)
    runs.check_sizes(pipeline, ())
    exports.write_export(folder, binding.settled(pipeline), params, step=0)
    count = sum(value.size for value in params.values())
    log.info("Imported %s, with %.1fM parameters, to %s.", run.config.network, count / 1e6, folder)


def _from_file(config: ConfigDict | None, path: epath.Path, overrides: Mapping[str, str]) -> tuple[Run, Params]:
    tensors = read_tensors(path)
    if dit_family.recognises(tensors):
        return dit_family.convert(config, tensors, path.name, overrides)
    message = f"{path} holds a diffusers model's weights alone. Give its folder, with the config and the scheduler."
    require("time_embedding.linear_1.weight" not in tensors, message)
    require(config, f"import needs --config for {path}, such as tim_released_256 or ddbm_diode.")
    assert config
    require(config.data.image_size, "import needs the model's image size. Set --config.data.image_size.")
    return CONVERTERS[config.pipeline](config, tensors)


def _with_flags(run: Run, params: Params, overrides: Mapping[str, str]) -> Run:
    """For a model that chooses its own fields: --config.a.b=value has the last word."""
    run = run.with_fields(**overrides)
    fits = {name: x.shape for name, x in runs.build(run).blueprint.shapes.items()} == {
        name: x.shape for name, x in params.items()
    }
    require(fits, "The weights do not fit the network that the --config. flags choose. Leave those out.")
    return run

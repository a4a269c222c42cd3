"""`import`: an official PyTorch checkpoint → a folder that samples, evaluates and fine-tunes like an export."""

from etils import epath
from ml_collections import ConfigDict

import bridge.convert
import tim.convert
from anystep import binding, runs
from common.errors import require
from common.log import log
from common.storage import exports
from common.storage.weights import read_tensors

CONVERTERS = {"tim": tim.convert.from_official, "bridge": bridge.convert.from_official}


def run(config: ConfigDict, weights: str, workdir: str) -> None:
    folder = epath.Path(workdir).expanduser()
    exports.check_empty(folder)
    require(config.data.image_size, "import needs the model's image size. Set --config.data.image_size.")
    run, params = CONVERTERS[config.pipeline](config, read_tensors(epath.Path(weights).expanduser()))
    exports.write_export(folder, binding.settled(runs.build(run)), params, step=0)
    count = sum(value.size for value in params.values())
    log.info("Imported %s, with %.1fM parameters, to %s.", run.config.network, count / 1e6, folder)

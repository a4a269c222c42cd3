"""`export`: a run's averaged weights as safetensors, with their config."""

from collections.abc import Mapping

from etils import epath

from anystep import binding, runs
from common.log import log
from common.storage import exports


def run(workdir: str, overrides: Mapping[str, object], out: str) -> None:
    folder = epath.Path(out).expanduser()
    exports.check_empty(folder)
    model = runs.open_model(workdir, overrides)
    exports.write_export(folder, binding.settled(model.pipeline), model.params, model.step)
    log.info("Wrote the weights of step %d to %s.", model.step, folder)

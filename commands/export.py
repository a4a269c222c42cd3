"""`export`: a run's averaged weights as safetensors, with their config."""

from collections.abc import Mapping

from absl import logging
from etils import epath

from commands import setup
from common import exports


def run(workdir: str, overrides: Mapping[str, str], out: str) -> None:
    folder = epath.Path(out).expanduser()
    exports.check_empty(folder)
    model = setup.open_model(workdir, overrides)
    exports.write_export(folder, model.run, model.params, model.step)
    logging.info("Wrote the weights of step %d to %s.", model.step, folder)

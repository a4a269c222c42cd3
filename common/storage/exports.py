"""A model without its training state: config.json and the averaged weights as safetensors."""

import json

import jax
import numpy as np
from etils import epath

from common.arrays import Params
from common.devices.hosts import barrier
from common.devices.parallel import mesh, put
from common.errors import require
from common.storage.files import read_object, write_atomically
from common.storage.ownership import Output
from common.storage.weights import read_tensors, write_tensors
from common.storage.workdir import WEIGHTS, Run

UNFINISHED = ".config.json"


def check_empty(out: epath.Path) -> None:
    """An export that was cut short before its config.json counts as empty."""
    unfinished = (WEIGHTS,) if (out / UNFINISHED).exists() else ()
    Output(out, "export", fix="Give a new folder.").require_new(unfinished)


def write_export(out: epath.Path, run: Run, params: Params, step: int) -> None:
    check_empty(out)
    for name, value in params.items():
        message = f"The weights in {name} are not finite, so there is nothing to keep. Use an earlier checkpoint."
        require(np.isfinite(np.asarray(value)).all(), message)
    barrier("checked")
    if jax.process_index() == 0:
        write_atomically(out / UNFINISHED, json.dumps(run.to_json() | {"step": step}, indent=2).encode())
        write_tensors(out / WEIGHTS, params)
        (out / UNFINISHED).replace(out / "config.json")
    barrier("exported")


def read_weights(folder: epath.Path, shapes: dict[str, jax.ShapeDtypeStruct]) -> tuple[Params, int]:
    """The averaged weights of a workdir or an export, on every device, and their step."""
    replicated = mesh().replicated
    if (folder / WEIGHTS).exists():
        tensors = read_tensors(folder / WEIGHTS)
        for name in sorted(shapes.keys() | tensors.keys()):
            fits = name in shapes and name in tensors and tensors[name].shape == shapes[name].shape
            require(fits, f"Tensor {name} in {folder / WEIGHTS} does not fit the network of its config.")
        # Each is let go once it is on the devices.
        params = {name: jax.block_until_ready(put(tensors.pop(name), replicated)) for name in shapes}
        return params, read_object(folder / "config.json", "Copy it again.").get("step", 0)
    from common.training.checkpoints import read_ema  # Orbax takes a while to import

    return read_ema(folder, {name: shape.update(sharding=replicated) for name, shape in shapes.items()})

"""A model without its training state: config.json and the averaged weights as safetensors."""

import json

import jax
from etils import epath

from common.errors import require
from common.files import write_atomically
from common.modules import Params
from common.parallel import barrier, mesh, put
from common.weights import read_tensors, write_tensors
from common.workdir import WEIGHTS, Run, has_checkpoint

UNFINISHED = ".config.json"


def check_empty(out: epath.Path) -> None:
    """An export that was cut short before its config.json counts as empty."""
    names = {entry.name for entry in out.iterdir()} if out.is_dir() else set()
    unfinished = {UNFINISHED, WEIGHTS} if UNFINISHED in names else set()
    free = (out.is_dir() or not out.exists()) and all(name.endswith(".partial") for name in names - unfinished)
    require(free, f"{out} is not empty. Give a new folder.")


def write_export(out: epath.Path, run: Run, params: Params, step: int) -> None:
    check_empty(out)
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
        return params, json.loads((folder / "config.json").read_text())["step"]
    require(has_checkpoint(folder), f"{folder} has no checkpoint yet. Train until its first one is saved.")
    from common.checkpoints import read_ema  # Orbax takes a while to import

    return read_ema(folder, {name: shape.update(sharding=replicated) for name, shape in shapes.items()})

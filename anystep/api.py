"""The commands as Python calls. Any config field is a keyword: `steps=1000`, or `**{"data.flip": False}`.

Each call leaves the process's settings as it found them. A mistake raises `UserError`, which is a `ValueError`.
"""

import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

import common.plugins
from anystep import runs
from common.config import flatten
from common.plugins import Plugins
from common.runtime import own_cpu, own_settings
from common.storage.workdir import locate, read_run

if TYPE_CHECKING:
    from bridge.model import Model as BridgeModel
    from input_pipeline.sources.arrays import Data
    from tim.model import Model as TimModel

File = str | os.PathLike[str]


def train(
    config: File | ConfigDict | None,
    workdir: File,
    data: "Data | File | None" = None,
    *,
    class_names: Sequence[str] = (),
    plugins: Plugins = (),
    accept_changed_data: bool = False,
    **fields: object,
) -> "TimModel | BridgeModel":
    """Trains or resumes, and returns the model. `config` is a name, a file or a config; None takes the workdir's.

    `data` is a path, a dict of arrays, or any source with `len` and `[i]` whose examples are dicts, such as Grain's:

        image      [N, H, W, C]: uint8, floats in [−1, 1], or measurements of any type in their own units
        label      [N], numbers from 0 or names
        caption    N strings
        source     [N, H, W, C'], for a bridge

    With a shipped config the images keep their own size, unless `data.image_size` is given.

        model = anystep.train("tim_folder", "runs/mine", data={"image": images, "label": labels}, steps=1000)
    """
    with own_settings():
        from anystep.commands import train
        from input_pipeline.sources import arrays

        common.plugins.load(plugins)
        listing = None
        if isinstance(data, str | os.PathLike):
            fields["data.source"] = data
        elif data is not None:
            listing = arrays.listed(data, class_names, flatten(fields).get("data.channels", 0))
            # The user's own config, or a stored one, was meant for this data. A shipped one was not.
            file = Path(config).resolve() if isinstance(config, str | os.PathLike) else None
            shipped = file and (not file.is_file() or file.parent == runs.SHIPPED_CONFIGS.resolve())
            fit = runs.read_config(config, fields).data.fit if config and shipped else ""
            fields = (arrays.fields_for(listing, fit) if shipped else {"data.source": arrays.SOURCE}) | fields
            fields.setdefault("data.workers", 0)  # processes would each need a copy of the data
        chosen = None if config is None else runs.read_config(config, fields)
        parallel = fields.get("parallel") or (chosen or read_run(locate(workdir)).config).parallel
        with contextlib.nullcontext() if "pmap" in str(parallel) else own_cpu():  # pmap takes JAX's own devices
            status = train.run(chosen, fields, os.fspath(workdir), accept_changed_data, listing)
    if status:  # the work is saved, and the signal is now the caller's
        signal.raise_signal(status - 128)
        raise KeyboardInterrupt
    return load(workdir)


def load(workdir: File, plugins: Plugins = (), **fields: object) -> "TimModel | BridgeModel":
    """The averaged weights of a workdir, an export or `hf://owner/name`, as a `tim.model.Model` or a bridge's.

    images = anystep.load("runs/tim_digits", precision="float32").sample(labels=[1, 7], steps=1)
    """
    with own_settings():
        return runs.open_model(os.fspath(workdir), fields, plugins)


def evaluate(
    workdir: File,
    steps: Sequence[int] | int | None = None,
    count: int | None = None,
    *,
    sources: File | None = None,
    reference: File | None = None,
    mean: bool = False,
    seed: int = 0,
    plugins: Plugins = (),
    accept_changed_data: bool = False,
    **fields: object,
) -> list[Mapping[str, object]]:
    """The `evaluate` command's lines: for each number of steps, `frechet`, `kid` and the other scores.

    With `sources` and their targets as `reference`, or for a model of patches, the scores are at full size. Then the
    untouched source and the mean come first, and `output` tells them from draws. With `mean`, there are only those two.

        anystep.evaluate("runs/tim_digits", steps=[1, 4], count=1000)[0]["frechet"]
        source, mean = anystep.evaluate("runs/x4", sources="small", reference="large", mean=True)
    """
    asked = {"evaluate_steps": (steps,) if isinstance(steps, int) else steps, "evaluate_count": count}
    with own_settings():
        from anystep.commands import evaluate

        common.plugins.load(plugins)
        fields |= {field: value for field, value in asked.items() if value is not None}
        targets, given = (os.fspath(path) if path else None for path in (reference, sources))
        return list(
            evaluate.of_workdir(os.fspath(workdir), fields, targets, accept_changed_data, seed, None, given, mean)
        )


def export(
    workdir: File,
    out: File,
    plugins: Plugins = (),
    *,
    steps: int | None = None,
    size: tuple[int, int] | None = None,
    mean: bool = False,
    **fields: object,
) -> None:
    """Writes the averaged weights as safetensors, with their config, to a new folder.

    An `out` that ends in .onnx gets the whole sampler instead, of so many `steps`. See docs/onnx.md.

        anystep.export("runs/tim_digits", "digits.onnx", steps=2, sampler="deterministic", guidance=1.5)
    """
    with own_settings():
        from anystep.commands import export

        common.plugins.load(plugins)
        calls, sides = None if steps is None else [str(steps)], "x".join(map(str, size)) if size else None
        export.run(os.fspath(workdir), fields, os.fspath(out), calls, size=sides, mean=mean)

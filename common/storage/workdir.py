"""config.json, which holds everything needed to rebuild a run, and the rules for continuing one."""

import dataclasses
import json
import shlex
from collections.abc import Collection, Iterable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from common.config import flatten, override
from common.data import DataSpec
from common.errors import UserError, at_most, require
from common.log import log
from common.pretrained.hub import fetch
from common.storage.files import is_remote, read_object, write_atomically
from common.storage.ownership import Output
from common.stored import fault_in
from configs import limits

FORMAT_VERSION = 1
HUB_PREFIX = "hf://"
WEIGHTS = "weights.safetensors"  # an export or an import has this in place of checkpoints/
DATA_RECORD = "data.json.gz"
_SIZES = ("height", "width", "channels", "source_channels")

# What may change when a run resumes. Any other change would make it another run.
RESUMABLE = frozenset(
    "steps learning_rate schedule precision parallel accumulate remat data.workers log_every checkpoint_every "
    "keep_checkpoints profile_step sample_every sample_steps sampler guidance guidance_interval evaluate_every "
    "evaluate_steps evaluate_count evaluate_split features autoencoder_precision".split()
)
# What a trained model may also be given, since it names files that can move.
RELOCATABLE = frozenset("autoencoder text_encoder repa".split())
# What gives the weights their meaning, so that fine-tuning must keep it.
INHERITED = frozenset(
    "pipeline network transport output autoencoder text_encoder method path preconditioning prediction".split()
)


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict
    data: DataSpec

    @property
    def guidable(self) -> bool:
        return bool(self.config.get("condition_dropout") and (self.data.class_names or self.data.captioned))

    @property
    def guidance(self) -> float:
        """The scale to sample with, unless one is asked for."""
        return self.config.guidance if self.guidable else 1.0

    def to_json(self) -> dict[str, Any]:
        data = dataclasses.asdict(self.data)
        return {"format_version": FORMAT_VERSION, "config": self.config.to_dict(), "data": data}


def locate(workdir: epath.PathLike) -> epath.Path:
    """A folder as it is, or `hf://owner/name` downloaded from the Hugging Face Hub."""
    if not str(workdir).startswith(HUB_PREFIX):
        return epath.Path(workdir).expanduser()
    name = str(workdir).removeprefix(HUB_PREFIX)
    fetch(name, "config.json")
    return fetch(name, WEIGHTS).parent


def read_run(workdir: epath.PathLike) -> Run:
    path = epath.Path(workdir) / "config.json"
    require(path.exists(), f"{workdir} is not a workdir or an export: it has no config.json. Check the path.")
    fix = "Check the path, undo any edit, or take the copy in checkpoints/STEP/config/metadata."
    stored = read_object(path, fix)
    version = stored.get("format_version")
    require(isinstance(version, int), f"{path} is damaged or was not written by anystep. {fix}")
    message = f"{workdir} has format version {version}, and this anystep reads up to {FORMAT_VERSION}. Upgrade anystep."
    require(stored["format_version"] <= FORMAT_VERSION, message)
    if isinstance(stored.get("config"), dict) and stored["config"].get("pipeline") == "tim":
        stored["config"].setdefault("autoencoder_precision", "float32")  # the first releases did not store it
    require(not (fault := fault_in(stored)), f"In {path}, {fault}. {fix}")
    config, data = (_frozen(stored[part]) for part in ("config", "data"))
    at_most(limits.SIDE, f"The size in {path}", *(data[name] for name in _SIZES))
    return Run(ConfigDict(config, type_safe=False), DataSpec(**data))


def write_run(workdir: epath.Path, run: Run) -> None:
    write_atomically(workdir / "config.json", json.dumps(run.to_json(), indent=2).encode() + b"\n")


def step_folders(workdir: epath.Path) -> list[int]:
    """Of the saves that finished. On a disk they get their name at the end, and in a bucket a mark."""
    folder = workdir / "checkpoints"
    steps = [entry for entry in folder.iterdir() if entry.name.isdecimal()] if folder.exists() else []
    return sorted(int(step.name) for step in steps if not is_remote(step) or (step / "commit_success.txt").exists())


def has_checkpoint(workdir: epath.Path) -> bool:
    folders = (workdir / "checkpoints" / str(step) for step in step_folders(workdir))
    return any(folder.is_dir() and any(folder.iterdir()) for folder in folders)


def check_folder(workdir: epath.Path) -> None:
    """Refuses one that holds something else than a run."""
    require(
        not (workdir / WEIGHTS).exists(),
        f"{workdir} holds weights alone. To train from them, use a new workdir and --config.init_from={workdir}.",
    )
    if not (workdir / "config.json").exists():
        fix = "That is another program's, or has lost its config.json. Use a new workdir."
        Output(workdir, "train", ("checkpoints", "metrics.jsonl", "samples", DATA_RECORD), fix).require_new()
    else:
        read_run(workdir)


def check_trainable(workdir: epath.Path, run: Run) -> None:
    """Refuses a folder that holds something else than this run."""
    check_folder(workdir)
    if not has_checkpoint(workdir):
        return
    stored = read_run(workdir)
    movable = {"data.source"} if (workdir / DATA_RECORD).exists() else set()  # the record knows it by its contents
    if flags := _flags_to_match(stored, run, flatten(run.config).keys() - RESUMABLE - movable):
        fix = "To resume it as it was, leave out --config=FILE and those flags. Or use a new workdir."
        raise UserError(f"{workdir} was trained with {flags}. {fix}")
    for field, value in dataclasses.asdict(stored.data).items():
        message = f"The data's {field} has changed since {workdir} began. Restore the data, or use a new workdir."
        require(getattr(run.data, field) == value, message)


def inheriting(config: ConfigDict, given: Collection[str], workdir: epath.Path | None = None) -> ConfigDict:
    """`config` with the fixed fields of the weights that it starts from, but for those `given` by flags."""
    if not config.init_from:
        return config
    # Once the run has begun, its parent may be gone.
    parent = read_run(workdir if workdir and has_checkpoint(workdir) else locate(config.init_from)).config
    message = f"{config.init_from} is a {parent.pipeline} model. Use a config such as {parent.pipeline}_folder."
    require(parent.pipeline == config.pipeline, message)
    fields = {name: parent[name] for name in sorted(INHERITED - set(given)) if parent.get(name) != config.get(name)}
    if fields:
        log.info("Taking from %s: %s.", config.init_from, ", ".join(f"{k}={v}" for k, v in fields.items()))
    return override(config, fields)


def check_inheritable(parent: Run, run: Run) -> None:
    if flags := _flags_to_match(parent, run, INHERITED):
        raise UserError(f"The weights in {run.config.init_from} need {flags}. Leave out your own values for those.")


def _flags_to_match(wanted: Run, given: Run, fields: Iterable[str]) -> str:
    old, new = flatten(wanted.config), flatten(given.config)
    changed = [name for name in sorted(fields) if name in old and _plain(old[name]) != _plain(new.get(name))]
    changed = ["pipeline"] if "pipeline" in changed else changed
    return " ".join(f"--config.{name}={shlex.quote(str(old[name]))}" for name in changed)


def _plain(value: Any) -> Any:
    return value.replace(" ", "").rstrip("/") if isinstance(value, str) else _frozen(value)


def _frozen(value: Any) -> Any:
    """JSON has no tuples."""
    if isinstance(value, dict):
        return {name: _frozen(part) for name, part in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value

"""config.json, which holds everything needed to rebuild a run, and the rules for continuing one."""

import dataclasses
import json
import shlex
from collections.abc import Iterable
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from common.config import flatten
from common.data import DataSpec
from common.errors import UserError, require
from common.files import write_atomically
from common.pretrained.hub import fetch

FORMAT_VERSION = 1
HUB_PREFIX = "hf://"
WEIGHTS = "weights.safetensors"  # an export or an import has this in place of checkpoints/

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
    try:
        stored = json.loads(path.read_text(), object_hook=lambda fields: {k: _frozen(v) for k, v in fields.items()})
        version = int(stored["format_version"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged or was not written by anystep. Check the path.") from None
    message = f"{workdir} has format version {version}, and this anystep reads up to {FORMAT_VERSION}. Upgrade anystep."
    require(version <= FORMAT_VERSION, message)
    if "autoencoder" in stored["config"]:
        stored["config"].setdefault("autoencoder_precision", "float32")  # the first releases did not store it
    return Run(ConfigDict(stored["config"], type_safe=False), DataSpec(**stored["data"]))


def write_run(workdir: epath.Path, run: Run) -> None:
    write_atomically(workdir / "config.json", json.dumps(run.to_json(), indent=2).encode() + b"\n")


def has_checkpoint(workdir: epath.Path) -> bool:
    folder = workdir / "checkpoints"
    return folder.exists() and any(entry.name.isdecimal() for entry in folder.iterdir())


def check_trainable(workdir: epath.Path, run: Run) -> None:
    """Refuses a folder that holds something else than this run."""
    require(not workdir.exists() or workdir.is_dir(), f"The workdir {workdir} is a file. Give a folder.")
    require(
        not (workdir / WEIGHTS).exists(),
        f"{workdir} holds weights alone. To train from them, use a new workdir and --config.init_from={workdir}.",
    )
    if not (workdir / "config.json").exists():
        for name in "checkpoints", "metrics.jsonl", "samples":
            require(not (workdir / name).exists(), f"{workdir} holds another program's {name}. Use a new workdir.")
        return
    stored = read_run(workdir)
    if not has_checkpoint(workdir):
        return
    if flags := _flags_to_match(stored, run, flatten(run.config).keys() - RESUMABLE):
        raise UserError(f"{workdir} was trained with {flags}. Resume with that, or use a new workdir.")
    for field, value in dataclasses.asdict(stored.data).items():
        message = f"The data's {field} has changed since {workdir} began. Restore the data, or use a new workdir."
        require(getattr(run.data, field) == value, message)


def check_inheritable(parent: Run, run: Run) -> None:
    if flags := _flags_to_match(parent, run, INHERITED):
        raise UserError(f"The weights in {run.config.init_from} need {flags}. Add that to the command.")


def _flags_to_match(wanted: Run, given: Run, fields: Iterable[str]) -> str:
    old, new = flatten(wanted.config), flatten(given.config)
    changed = [name for name in sorted(fields) if name in old and _plain(old[name]) != _plain(new.get(name))]
    changed = ["pipeline"] if "pipeline" in changed else changed
    return " ".join(f"--config.{name}={shlex.quote(str(old[name]))}" for name in changed)


def _plain(value: Any) -> Any:
    return value.replace(" ", "").rstrip("/") if isinstance(value, str) else _frozen(value)


def _frozen(value: Any) -> Any:
    """JSON has no tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value

"""A workdir's files, and config.json among them, which holds everything needed to rebuild a run."""

import dataclasses
import json

from etils import epath
from ml_collections import ConfigDict

from common.choices import Tables, parse_sum
from common.config import override
from common.data import DataSpec
from common.errors import UserError, require
from common.pretrained.hub import fetch
from common.storage import migration
from common.storage.files import is_remote, read_object, write_atomically

FORMAT_VERSION = 2
HUB_PREFIX = "hf://"
WEIGHTS = "weights.safetensors"  # an export or an import has this in place of checkpoints/
DATA_RECORD = "data.json.gz"
HELD_OUT_COPY = "held_out.npz"  # of data that was given in Python
TEACHER = "teacher.safetensors"  # of a conversion without data
_PARTS = {"format_version": int, "config": dict, "data": dict, "plugins": dict, "step": int}


@dataclasses.dataclass(frozen=True)
class Run:
    config: ConfigDict
    data: DataSpec
    plugins: dict[str, str] = dataclasses.field(default_factory=dict)  # "transport.cubic" → what added that entry

    @property
    def guidable(self) -> bool:
        return bool(self.config.get("condition_dropout") and (self.data.class_names or self.data.captioned))

    @property
    def guidance(self) -> float:
        """The scale to sample with, unless one is asked for."""
        return self.config.guidance if self.guidable else 1.0

    def with_fields(self, **values: object) -> "Run":
        return dataclasses.replace(self, config=override(self.config, values))

    def require_plugins(self, tables: Tables) -> None:
        """Says which plugin is missing for these fields. It is the user's to load, since a run may be a stranger's."""
        for entry, plugin in self.plugins.items():
            field, _, name = entry.rpartition(".")
            if field in tables and name not in tables[field] and name in self._chosen(field):
                fix = "Give its file as --plugins=FILE, or in Python as plugins=[FILE]; or install it."
                raise UserError(f"This run's {field}, {name}, comes from the plugin {plugin!r}. {fix}")

    def to_json(self) -> dict[str, object]:
        parts = {"config": self.config.to_dict(), "data": dataclasses.asdict(self.data), "plugins": self.plugins}
        return {"format_version": FORMAT_VERSION, **parts}

    def _chosen(self, field: str) -> list[str]:
        try:
            return [choice.name for choice in parse_sum(self.config[field], field)]
        except UserError:  # a path
            return []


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
    require(isinstance(stored.get("format_version"), int), f"{path} is damaged or was not written by anystep. {fix}")
    version = stored["format_version"]
    message = f"{workdir} has format version {version}, and this anystep reads up to {FORMAT_VERSION}. Upgrade anystep."
    require(version <= FORMAT_VERSION, message)
    stored = {"step": 0} | (migration.run_from_1(stored) if version == 1 else stored)
    try:
        for name in sorted(stored.keys() | _PARTS.keys()):
            require(type(stored.get(name)) is _PARTS.get(name), f"{name} is missing or unknown, or has the wrong type.")
        return Run(override(stored["config"], {}), DataSpec.from_json(stored["data"]), stored["plugins"])
    except UserError as error:
        raise UserError(f"In {path}, {error} {fix}") from None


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

"""The rules for going on from stored weights: resuming a run, and fine-tuning from one."""

import shlex
from collections.abc import Collection, Iterable

from etils import epath
from ml_collections import ConfigDict

from common.choices import parse, parse_sum
from common.config import fields_where, override
from common.errors import UserError, require
from common.log import log
from common.storage.ownership import Output
from common.storage.workdir import DATA_RECORD, HELD_OUT_COPY, TEACHER, WEIGHTS, Run, has_checkpoint, locate, read_run
from configs import bridge_folder, tim_folder

FOLDER_CONFIGS = {"tim": tim_folder, "bridge": bridge_folder}
GENTLE = {"optimizer": "adamw(decay=0.0)", "learning_rate": 1e-4}  # for weights that were trained elsewhere


def check_folder(workdir: epath.Path) -> None:
    """Refuses one that holds something else than a run."""
    require(
        not (workdir / WEIGHTS).exists(),
        f"{workdir} holds weights alone. To train from them, use a new workdir and --config.init_from={workdir}.",
    )
    if not (workdir / "config.json").exists():
        fix = "That is another program's, or has lost its config.json. Use a new workdir."
        ours = "checkpoints", "metrics.jsonl", "samples", HELD_OUT_COPY, DATA_RECORD, TEACHER
        Output(workdir, "train", ours, fix).require_new()
    else:
        read_run(workdir)


def earlier_run(config: ConfigDict, workdir: epath.Path | None) -> Run | None:
    """The run that is resumed, or else the one that is fine-tuned. Once a run has begun, its parent may be gone."""
    if workdir and has_checkpoint(workdir):
        return read_run(workdir)
    return read_run(locate(config.init_from)) if config.init_from else None


def inheriting(config: ConfigDict, given: Collection[str], workdir: epath.Path | None = None) -> ConfigDict:
    """`config` with the fixed fields of the weights that it starts from, but for those `given` by flags."""
    if not config.init_from or not (earlier := earlier_run(config, workdir)):
        return config
    parent, resumed = earlier.config, bool(workdir and has_checkpoint(workdir))
    if parent.pipeline != config.pipeline:
        _check_bridge_from(earlier, config, resumed)
    fields = {name: parent[name] for name in sorted(_inherited_fields(parent, config) - set(given))}
    fields |= _suited(config, given, earlier, resumed)
    if fields := {name: value for name, value in fields.items() if value != config[name]}:
        log.info("Taking from %s: %s.", config.init_from, ", ".join(f"{k}={v}" for k, v in fields.items()))
    return override(config, fields)


def _check_bridge_from(parent: Run, config: ConfigDict, resumed: bool) -> None:
    folder, kind = config.init_from, parent.config.pipeline
    require(kind == "tim" and not resumed, f"{folder} is a {kind} model. Use a config such as {kind}_folder.")
    message = f"{folder} is a tim model, which only starts an any-step bridge. Use --config=bridge_folder as it is."
    require(config.method == "anystep", message)
    fix = "Start from another model, or leave out init_from."
    require(parent.config.autoencoder == "none", f"{folder} works on latents, and a bridge on pixels. {fix}")
    require(not parent.data.captioned, f"{folder} needs captions, and a bridge has none. {fix}")


def _inherited_fields(parent: ConfigDict, config: ConfigDict) -> set[str]:
    theirs, ours = (fields_where(x, lambda field: field.inherited) for x in (parent, config))
    return (theirs & ours) - {"pipeline"}


def _suited(config: ConfigDict, given: Collection[str], earlier: Run, resumed: bool) -> dict[str, object]:
    """In place of the defaults, which are for training from scratch. What a flag or a config has chosen stays."""
    parent, data = earlier.config, earlier.data
    # Only the importers set this, and it is handed down with the weights.
    imported = parse(parent.network, "network").kwargs.get("interval_scale", 1) != 1
    fields: dict[str, object] = dict(GENTLE) if imported else {}
    converted = config.get("paths", "none") != "none"
    if imported or converted or parent.pipeline != config.pipeline or (resumed and config.pipeline == "bridge"):
        fields["data.image_size"] = data.height if data.height == data.width else (data.height, data.width)
        fields["data.channels"] = data.channels if parent.get("autoencoder", "none") == "none" else 0
    usual = FOLDER_CONFIGS[config.pipeline].get_config()
    return {
        name: parent[name] if resumed and name != "learning_rate" else value
        for name, value in fields.items()
        if not config[name] or (name not in given and config[name] == usual[name])
    }


def keeping_data_rules(config: ConfigDict, given: Collection[str], workdir: epath.Path) -> ConfigDict:
    """So that the command which began a run under an earlier release still resumes it."""
    if "data.rules" in given or not has_checkpoint(workdir):
        return config
    return override(config, {"data.rules": read_run(workdir).config.data.rules})


def check_resumable(workdir: epath.Path, stored: Run, run: Run) -> None:
    movable = {"data.source"} if (workdir / DATA_RECORD).exists() else set()  # the record knows it by its contents
    fixed = fields_where(run.config, lambda field: not field.resumable) - movable
    if flags := _flags_to_match(stored, run, fixed if stored.config.pipeline == run.config.pipeline else ["pipeline"]):
        fix = "To resume it as it was, leave out --config=FILE and those flags. Or use a new workdir."
        raise UserError(f"{workdir} was trained with {flags}. {fix}")
    for field, value in vars(stored.data).items():
        message = f"The data's {field} has changed since {workdir} began. Restore the data, or use a new workdir."
        require(getattr(run.data, field) == value, message)


def check_inheritable(parent: Run, run: Run) -> None:
    if flags := _flags_to_match(parent, run, _inherited_fields(parent.config, run.config)):
        raise UserError(f"The weights in {run.config.init_from} need {flags}. Leave out your own values for those.")


def _flags_to_match(wanted: Run, given: Run, fields: Iterable[str]) -> str:
    old, new = wanted.config, given.config
    changed = [name for name in sorted(fields) if _meaning(old[name]) != _meaning(new[name])]
    return " ".join(f"--config.{name}={shlex.quote(str(old[name]))}" for name in changed)


def _meaning(value: object) -> object:
    """So that 1 is 1.0 in a choice, and a folder is the same with a slash."""
    try:
        return parse_sum(value.rstrip("/"), "") if isinstance(value, str) else value
    except UserError:
        return str(value).rstrip("/")

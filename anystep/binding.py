"""A run as it is stored: every choice with all its arguments, and the plugins that it took any from."""

import dataclasses

from ml_collections import ConfigDict

from anystep import runs
from bridge.residual import UNFINISHED
from common.choices import Tables, bound, parse, parse_sum
from common.devices.parallel import LAYOUTS
from common.evaluation.features import FEATURES
from common.networks.local import patch_for
from common.pipeline import Pipeline
from common.storage.workdir import Run
from common.terms import LOSS_TERMS
from common.training.optimizers import OPTIMIZERS, SCHEDULES
from input_pipeline import opening
from input_pipeline.degradations import DEGRADATIONS
from input_pipeline.images import FITS, PATCHES

DATA_TABLES: Tables = {
    "data.source": opening.SOURCES,
    "data.layout": opening.SOURCES,
    "data.degrade": DEGRADATIONS,
    "data.fit": FITS,
}
_TRAINING_TABLES: Tables = {
    "loss_terms": LOSS_TERMS,
    "optimizer": OPTIMIZERS,
    "schedule": SCHEDULES,
    "parallel": LAYOUTS,
    "features": FEATURES,
}
_NO_ENTRIES = ("sampler", "auto"), ("sampler", UNFINISHED), ("features", "auto"), ("data.fit", PATCHES)


def tables(config: ConfigDict) -> Tables:
    return {**DATA_TABLES, **_TRAINING_TABLES, **runs.pipeline_class(config).tables(config)}


def bound_run(run: Run) -> Run:
    """A choice that is a missing plugin's stays as it was stored, for whatever needs it to say so."""
    fields, plugins = {}, dict[str, str]()
    for field, table in tables(run.config).items():
        if not _is_choice(field, text := run.config[field]):
            continue
        added = {f"{field}.{x.name}": x.name for x in parse_sum(text, field) if x.name not in table.built_in}
        plugins |= {key: table.plugins.get(name, run.plugins.get(key, "unknown")) for key, name in added.items()}
        takes_arguments = field != "data.fit"  # whose entries are the functions themselves
        if takes_arguments and not any(key in run.plugins and name not in table for key, name in added.items()):
            fields[field] = bound(table, text, field)
    scale = run.data.scale if run.config.pipeline == "bridge" else 1
    fields |= {field: _with_patch(x, scale) for field, x in fields.items() if field.endswith("network")}
    return dataclasses.replace(run.with_fields(**fields), plugins=plugins)


def settled(pipeline: Pipeline) -> Run:
    """Its run, bound, and with the sampler that `auto` stands for today."""
    sampler = pipeline.run.config.sampler
    return bound_run(pipeline.run.with_fields(sampler=pipeline.default_sampler if sampler == "auto" else sampler))


def _with_patch(network: str, scale: float) -> str:
    """So that the weights keep their shapes when they are fine-tuned for another scale."""
    choice = parse(network, "network")
    if choice.name != "local" or choice.kwargs["patch"]:
        return network
    return str(choice._replace(kwargs=choice.kwargs | {"patch": patch_for(scale)}))


def _is_choice(field: str, text: str | None) -> bool:
    if field == "data.source":  # a built-in one's only argument is where this machine keeps it
        return text not in opening.BUILT_IN and opening.is_choice(str(text))
    return bool(text) and (field, text) not in _NO_ENTRIES

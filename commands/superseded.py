"""Defaults that have changed since a release. A run that began with one keeps it, so that its command still works."""

from collections.abc import Collection

from absl import logging
from etils import epath
from ml_collections import ConfigDict

from common.config import override
from common.workdir import INHERITED, RESUMABLE, has_checkpoint, locate, read_run

# (field, the released value, today's)
SUPERSEDED = (
    ("transport", "ot_fm(mean=-0.4, std=1.3)", "ot_fm(mean=-0.6, std=1.2)"),
    ("output", "image", "bounded"),
    ("objective", "transition(consistency_share=0.2, model_tangent=True)", "improved"),
    ("network", "dit_s(patch=4)", "dit_s(patch=4, positions=True)"),
    (
        "network",
        "dit(width=96, depth=3, heads=3, patch=4)",
        "dit(width=96, depth=3, heads=3, patch=4, positions=True)",
    ),
    ("network", "dit_tiny(patch=4)", "dit_tiny(heads=2, patch=7, positions=True)"),
    ("batch_size", 64, 128),
    ("learning_rate", 4e-3, 5e-3),
    ("steps", 4000, 10_000),
    ("steps", 4000, 5500),
    ("steps", 5300, 6500),
    ("sampler", "sdb(eta=1.5, rho=0.6)", "sdb(eta=1.5, rho=0.45)"),
    ("guidance", 1.0, 1.08),
    ("guidance_interval", (0.0, 1.0), (0.0, 0.99)),
)


def keep(config: ConfigDict, given: Collection[str], workdir: epath.Path) -> ConfigDict:
    """`config` with the released values of the run in `workdir`, or of the weights that it starts from.

    `given` names the fields that the user has set, which stay as they are.
    """
    resumes = has_checkpoint(workdir) and (workdir / "config.json").exists()
    if not resumes and not config.init_from:
        return config
    stored = read_run(workdir if resumes else locate(config.init_from)).config
    fields = {field: old for field, old, new in SUPERSEDED if (stored.get(field), config.get(field)) == (old, new)}
    fields = {field: old for field, old in fields.items() if field not in given and (resumes or field in INHERITED)}
    if fields.keys() <= RESUMABLE:  # alone, they are a user's change to a run of today
        return config
    logging.info("Keeping the earlier defaults that these weights were trained with: %s.", fields)
    return override(config, fields)

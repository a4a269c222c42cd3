"""`prepare`: images → shards, with what the config's frozen encoders make of them."""

import json

import jax
from ml_collections import ConfigDict

from anystep import binding, runs
from common.log import log
from common.storage.workdir import Run
from input_pipeline import opening, prepare


def run(config: ConfigDict, out: str) -> None:
    prepare.require_preparable(config.data)
    listing = opening.settled(config.data)
    spec = opening.open_originals(config.data, "train", check=False, listing=listing).spec
    run = binding.bound_run(Run(config, spec))
    encoders = runs.encoders(run)
    encode = runs.build(run).encoder() if encoders else None
    keep_pixels = config.get("repa", "none") != "none" or bool(config.evaluate_every)
    devices = jax.local_device_count() if encode else 1
    report = prepare.prepare(
        run.config.data,
        out,
        encode=encode,
        encoders=encoders,
        keep_pixels=keep_pixels,
        devices=devices,
        listing=listing,
    )
    if jax.process_index() == 0:
        print(json.dumps(report))
    counts = *report["examples"].values(), len(report["bad_files"])
    log.info("%d training and %d held-out examples; %d bad files.", *counts)
    log.info("Train with --config.data.source=%s", out)

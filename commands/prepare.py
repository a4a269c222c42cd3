"""`prepare`: images → shards, with what the config's frozen encoders make of them."""

import json

import jax
from absl import logging
from ml_collections import ConfigDict

from commands import setup
from common.workdir import Run
from input_pipeline import prepare, sources


def run(config: ConfigDict, out: str) -> None:
    run = Run(config, sources.open_originals(config.data, "train", check=False).spec)
    encoders = setup.encoders(run)
    encode = setup.package(config, "encoding").encoder(run) if encoders else None
    keep_pixels = config.get("repa", "none") != "none" or bool(config.evaluate_every)
    devices = jax.local_device_count() if encode else 1
    report = prepare.prepare(
        config.data, out, encode=encode, encoders=encoders, keep_pixels=keep_pixels, devices=devices
    )
    if jax.process_index() == 0:
        print(json.dumps(report))
    counts = *report["examples"].values(), len(report["bad_files"])
    logging.info("%d training and %d held-out examples; %d bad files.", *counts)
    logging.info("Train with --config.data.source=%s", out)

import re
import subprocess

import ml_collections
import numpy as np
import pytest
from PIL import Image

from input_pipeline import decoding, loader, opening

DEFAULTS = {"degrade": "none", "image_size": 8, "channels": 0, "fit": "crop", "flip": False, "buckets": (),
            "held_out_share": 0.0, "workers": 0, "layout": "", "splits": "auto", "condition": "auto",
            "rules": 2, "pixels": "auto", "source_pixels": "auto", "value_range": (),
            "source_value_range": (), "turn": False, "recolour": False}  # fmt: skip


@pytest.fixture
def config():
    return lambda source, **fields: ml_collections.ConfigDict(DEFAULTS | fields | {"source": str(source)})


@pytest.fixture
def open_data(config):
    return lambda source, split="train", **fields: opening.open_dataset(config(source, **fields), split)


@pytest.fixture
def read_all(open_data):
    """A whole split as one batch."""
    return lambda *args, **fields: next(loader.ordered_batches(open_data(*args, **fields), 10_000))


@pytest.fixture
def write(tmp_path):
    """Saves pixels, or a flat grey level, under tmp_path."""

    def save(name, pixels=0, shape=(8, 8, 3)):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full(shape, pixels, np.uint8) if np.isscalar(pixels) else pixels).save(path)
        return path

    return save


@pytest.fixture
def tree(tmp_path, write, noise):
    """Writes images that all differ, such as tree("cat/a.png dog/"), where a folder stands for two in it."""

    def save(names, under="data"):
        for name in names.split():
            for file in [f"{name}0.png", f"{name}1.png"] if name.endswith("/") else [name]:
                write(f"{under}/{file}", noise(8, 8, 3))
        return tmp_path / under

    return save


@pytest.fixture
def follow():
    """The config fields of each flag in a refusal, as a shell would hand them over."""

    def fields(refusal):
        flags = re.findall(r"""--config\.data\.\w+=(?:"[^"]*"|'[^']*'|\w+)+""", str(refusal.value))
        script = f"printf '%s\\0' {' '.join(flags)}"
        arguments = subprocess.check_output(["sh", "-c", script], text=True).split("\0")[:-1]
        return [dict([argument.removeprefix("--config.data.").split("=", 1)]) for argument in arguments]

    return fields


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.integers(0, 256, shape, np.uint8)


@pytest.fixture
def as_if_large(monkeypatch):
    """Files are decoded when they are needed, with no check at the start."""
    monkeypatch.setattr(decoding, "CHECK_UP_TO", 0)

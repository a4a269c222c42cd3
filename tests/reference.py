"""The official code's outputs on seeded weights; see data/README.md."""

import json
import math
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

SMALL = Path(__file__).parent / "data"


def _find(file_name):
    for folder in SMALL, Path(os.environ.get("ANYSTEP_REFERENCES", SMALL)):
        if (folder / file_name).exists():
            return folder / file_name
    pytest.skip(f"set ANYSTEP_REFERENCES to a folder that holds {file_name}")


def seeded_tensor(name, shape):
    w = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return (w / math.sqrt(math.prod(shape[1:]))).astype(np.float32)
    return (0.1 * w + name.endswith("weight")).astype(np.float32)


def tensors(model):
    shapes = json.loads(_find(f"{model}.json").read_text())["tensors"]
    return {name: seeded_tensor(name, shape) for name, shape in shapes.items()}


def arrays(model):
    return dict(np.load(_find(f"{model}.npz")))


def error(ours, truth):
    ours, truth = np.asarray(ours, np.float64), np.asarray(truth, np.float64)
    return np.linalg.norm(ours - truth) / np.linalg.norm(truth)

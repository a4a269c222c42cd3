import importlib
import sys
from unittest import mock

import numpy as np
import pytest

from common.evaluation.image_sets import ImageSet


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSTEP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def fidelity():
    """torch-fidelity, which imports torchvision only for parts that are not used here."""
    importlib.import_module("torch")
    parts = ("", ".datasets", ".models", ".transforms", ".transforms.functional")
    stub = mock.MagicMock(CIFAR10=object, CIFAR100=object, STL10=object)
    stubs = {f"torchvision{part}": stub for part in parts if f"torchvision{part}" not in sys.modules}
    sys.modules.update(stubs)
    try:
        return importlib.import_module("torch_fidelity")
    finally:
        for name in stubs:  # other libraries must not think that it is installed
            del sys.modules[name]


@pytest.fixture
def noise():
    random = np.random.default_rng(0)
    return lambda *shape: random.integers(0, 256, shape, np.uint8)


@pytest.fixture
def image_set():
    return lambda images, fingerprint="one": ImageSet("test images", fingerprint, lambda: iter([{"image": images}]))

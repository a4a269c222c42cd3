import os

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath

from common.storage.weights import read_tensors, write_tensors


def test_the_library_reads_what_we_write(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    tensors = {"z.transposed": values.T, "a.é": jnp.asarray(values[0]), "empty": values[:0], "scalar": values[1, 1, 1]}
    write_tensors(epath.Path(tmp_path / "x.safetensors"), tensors)
    np.testing.assert_equal(
        safetensors.numpy.load_file(tmp_path / "x.safetensors"), {name: np.asarray(x) for name, x in tensors.items()}
    )
    (tmp_path / "plain").touch()
    assert sorted(os.listdir(tmp_path)) == ["plain", "x.safetensors"]
    assert (tmp_path / "x.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("remote", [False, True])
def test_bfloat16_tensors_are_read(remote, tmp_path, monkeypatch):
    monkeypatch.setattr("common.storage.files.is_remote", lambda path: remote)
    safetensors.numpy.save_file({"x": np.arange(5).astype(jnp.bfloat16)}, tmp_path / "x.safetensors")
    assert read_tensors(tmp_path / "x.safetensors")["x"].astype(np.float32).tolist() == [0, 1, 2, 3, 4]

import tracemalloc

import numpy as np
import pytest

from common.errors import UserError
from common.evaluation import image_sets
from common.evaluation.image_sets import read_npz


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_images_and_sources_come_back_in_batches(noise, tmp_path, monkeypatch, save):
    monkeypatch.setattr(image_sets, "BATCH_BYTES", 100)
    images, sources = noise(11, 4, 6), np.arange(11) // 2
    save(tmp_path / "x.npz", images, sources=sources)
    batches = list(read_npz(tmp_path / "x.npz").batches())
    assert len(batches) == 3
    np.testing.assert_array_equal(np.concatenate([batch["image"] for batch in batches]), images[..., None])
    np.testing.assert_array_equal(np.concatenate([batch["source_id"] for batch in batches]), sources)


def test_the_file_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(image_sets, "BATCH_BYTES", 2**18)
    np.savez_compressed(tmp_path / "x.npz", np.zeros((4096, 64, 64, 1), np.uint8))
    tracemalloc.start()
    count = sum(len(batch["image"]) for batch in read_npz(tmp_path / "x.npz").batches())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 4096 and peak < 2**22


def test_the_fingerprint_follows_the_contents_alone(noise, tmp_path):
    images = noise(5, 4, 4, 3)
    np.savez(tmp_path / "a.npz", images), np.savez(tmp_path / "copy.npz", images)
    images[3, 2, 1, 0] ^= 1
    np.savez(tmp_path / "changed.npz", images)
    a, copy, changed = (read_npz(tmp_path / f"{name}.npz").fingerprint for name in ("a", "copy", "changed"))
    assert a == copy != changed


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"images": np.zeros((4, 8, 8, 3), np.uint8)}, "no images named arr_0, only: images"),
        ({"arr_0": np.zeros((4, 8, 8, 3), complex)}, "is complex128"),
        ({"arr_0": np.zeros((4, 3, 8, 8), np.uint8)}, "height, width, channels"),
        ({"mu": np.zeros(4), "sigma": np.eye(3)}, r"\[D\] and \[D, D\]"),
        ({"arr_0": np.zeros((0, 8, 8, 3), np.uint8)}, r"\(0, 8, 8, 3\)"),
        ({"arr_0": np.zeros((4, 8, 8, 3), np.uint8, order="F")}, "Fortran"),
        ({"arr_0": np.zeros((4, 8, 8, 3), np.uint8), "sources": np.arange(3)}, "one id for each"),
        ({"arr_0": np.zeros((4, 8, 8, 3), np.uint8), "sources": np.array([{}] * 4)}, "plain arrays"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(UserError, match=message):
        read_npz(tmp_path / "x.npz")


def test_missing_truncated_and_damaged_files_are_refused(noise, tmp_path):
    path = tmp_path / "x.npz"
    with pytest.raises(UserError, match="There is no"):
        read_npz(path)
    np.savez(path, noise(100, 8, 8, 3))
    whole = path.read_bytes()
    for content in (whole[:9000], whole[:9000] + bytes(8) + whole[9008:]):
        path.write_bytes(content)
        with pytest.raises(UserError, match="Cannot read"):
            list(read_npz(path).batches())

import collections
import itertools

import pytest

from common.errors import UserError
from input_pipeline import decoding, loader


@pytest.fixture(params=[0, 2000], ids=["sampled", "read_through"])
def fill(request, tmp_path, write, monkeypatch):
    """Writes good images, each of its own grey level, and then empty ones."""
    monkeypatch.setattr(decoding, "CHECK_UP_TO", request.param)
    levels = itertools.count()

    def save(folder, good, bad):
        for number in range(good + bad):
            path = write(f"{folder}/{number:03d}.png", next(levels) if number < good else 0, (2, 2))
            if number >= good:
                path.write_bytes(b"")

    return save


@pytest.mark.parametrize("good, bad", [(0, 1), (0, 12), (1, 14)])
def test_an_unreadable_class_is_named(tmp_path, fill, open_data, good, bad):
    fill("cat", 200, 0), fill("cow", good, bad)
    with pytest.raises(UserError, match=r"in \S*(the class )?cow/? cannot be read"):
        open_data(tmp_path)


def test_too_many_stop_the_run_at_the_start(tmp_path, fill, open_data):
    fill(".", 99, 11)
    open_data(tmp_path)
    fill(".", 98, 12)
    with pytest.raises(UserError, match="12 of the 110 .* past 10%"):
        open_data(tmp_path)


def test_an_unreadable_held_out_folder_is_named(tmp_path, fill, open_data):
    fill("train", 4, 0), fill("val", 0, 11)
    with pytest.raises(UserError, match="val/ cannot be read"):
        open_data(tmp_path, "held_out")


def test_every_good_image_is_seen_about_equally_often(tmp_path, fill, open_data):
    fill(".", 20, 10)
    batches = itertools.islice(loader.train_batches(open_data(tmp_path), batch_size=30, seed=0), 40)
    counts = collections.Counter(level for batch in batches for level in batch["image"][:, 0, 0, 0].tolist())
    assert len(counts) == 20 and 45 < min(counts.values()) <= max(counts.values()) < 75


def test_a_bucket_of_bad_files_never_has_a_turn(tmp_path, fill, write, noise, open_data):
    fill(".", 4, 0)
    path = write("wide.jpg", noise(32, 64, 3))
    path.write_bytes(path.read_bytes()[:900])
    dataset = open_data(tmp_path, buckets=((8, 8), (8, 16)))
    assert list(dataset.buckets) == [(8, 8)] and "wide" in dataset.bad_files

import collections
import dataclasses
import itertools
import multiprocessing
from fractions import Fraction

import numpy as np
import pytest

from common.errors import UserError
from input_pipeline import buckets, loader

SHAPES = ((8, 8), (4, 8), (16, 8), (16, 16))


def batches(dataset, steps, batch_size=4, seed=0, **options):
    return list(itertools.islice(loader.train_batches(dataset, batch_size=batch_size, seed=seed, **options), steps))


def levels(some_batches):
    return [level for batch in some_batches for level in batch["image"][:, 0, 0, 0].tolist()]


@pytest.fixture
def messy(tmp_path, noise, write, open_data, as_if_large):
    """Everything that could make a batch depend on more than its step: buckets, crops, flips and bad files."""
    for index in range(12):
        write(f"{index % 2}/{index:02d}.png", noise(*[(9, 10), (5, 11), (20, 9)][index % 3], 3))
    (tmp_path / "0/03.png").touch()
    (tmp_path / "1/04.png").write_bytes((tmp_path / "0/04.png").read_bytes()[:100])
    return open_data(tmp_path, fit="random_crop", flip=True, buckets=SHAPES)


def test_each_epoch_is_a_new_permutation(tmp_path, write, open_data):
    for index in range(10):
        write(f"{index}.png", index)
    dataset = open_data(tmp_path)
    seen = levels(batches(dataset, 5))
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]
    assert levels(batches(dataset, 1, batch_size=20)) == seen != levels(batches(dataset, 5, seed=1))


@pytest.mark.parametrize("start", [0, 1_000_000])
def test_resuming_is_exact(messy, start):
    np.testing.assert_equal(batches(messy, 8, start_step=start + 5), batches(messy, 13, start_step=start)[5:])


def test_processes_share_one_global_batch(messy):
    shares = [batches(messy, 12, multiple=2, process_index=index, process_count=2) for index in range(2)]
    joined = [{key: np.concatenate([a[key], b[key]]) for key in a} for a, b in zip(*shares, strict=True)]
    np.testing.assert_equal(joined, batches(messy, 12, multiple=2))
    with pytest.raises(UserError, match="batch_size"):
        loader.train_batches(messy, batch_size=4, seed=0, process_count=3)


def test_workers_change_nothing(messy, caplog):
    from_workers = batches(dataclasses.replace(messy, workers=2), 12, start_step=3)
    assert "skipped so far: 2" in caplog.text
    np.testing.assert_equal(from_workers, batches(messy, 12, start_step=3))


def test_bad_files_in_a_large_set_are_skipped_and_counted(tmp_path, write, open_data, as_if_large, caplog):
    for index in range(9):
        write(f"{index}.png", index)
    for index in (1, 2, 8):
        (tmp_path / f"{index}.png").write_bytes(b"")
    dataset = open_data(tmp_path)
    assert set(levels(batches(dataset, 3, batch_size=3))) == {0, 3, 4, 5, 6, 7}
    assert "8.png" in caplog.text and "so far: 3" in caplog.text
    assert [batch["name"] for batch in loader.ordered_batches(dataset, 2, count=5)] == [["0"], ["3", "5"], ["7"]]


def test_ordered_batches_are_not_augmented(tmp_path, noise, write, open_data):
    pixels = noise(5, 8, 12, 3)
    for index, image in enumerate(pixels):
        write(f"{index}.png", image)
    found = list(loader.ordered_batches(open_data(tmp_path, flip=True, fit="random_crop"), 2))
    assert [batch["name"] for batch in found] == [["0", "1"], ["2", "3"], ["4"]]
    np.testing.assert_array_equal(np.concatenate([batch["image"] for batch in found]), pixels[:, :, 2:10])


def test_flipping_leaves_the_data_in_memory_alone(open_data):
    dataset = open_data("digits", flip=True, degrade="masked_centre")
    np.testing.assert_equal(batches(dataset, 3), batches(dataset, 3))


def test_buckets_scale_the_batch_and_show_examples_equally_often(tmp_path, write, open_data):
    sizes = [(9, 8)] * 5 + [(5, 9)] * 3 + [(200, 90)] * 2 + [(99, 99)]
    for index, size in enumerate(sizes):
        write(f"{index:02d}.png", index, size)
    dataset = open_data(tmp_path, buckets=SHAPES)
    found = batches(dataset, 90, multiple=2)
    assert {batch["image"].shape[:3] for batch in found} == {(4, 8, 8), (8, 4, 8), (2, 16, 8), (2, 16, 16)}
    counts = collections.Counter(levels(found))
    assert len(counts) == 11 and max(counts.values()) - min(counts.values()) <= 3
    ordered = {batch["image"].shape[1:3]: levels([batch]) for batch in loader.ordered_batches(dataset, 8)}
    assert ordered == {(8, 8): [0, 1, 2, 3, 4], (4, 8): [5, 6, 7], (16, 8): [8, 9], (16, 16): [10]}


def test_the_schedule_counts_earlier_steps_as_a_replay_would():
    weights, counts = [Fraction(7, 3), Fraction(1, 100), Fraction(5), Fraction(2, 7)], [0] * 4
    for step in range(2000):
        bucket, earlier = buckets.bucket_at(step, weights, seed=3)
        assert earlier == counts[bucket]
        counts[bucket] += 1
    np.testing.assert_allclose(counts, [float(2000 * weight / sum(weights)) for weight in weights], atol=2)


def test_the_batches_go_on_when_a_worker_is_stopped(tmp_path, write, noise, open_data, as_if_large):
    for number in range(6):
        write(f"data/{number}.png", noise(8, 8, 3))
    ours, expected = (
        loader.train_batches(open_data(tmp_path / "data", workers=n), batch_size=2, seed=0) for n in (1, 0)
    )
    others = multiprocessing.active_children()
    for step in range(12):
        np.testing.assert_array_equal(next(ours)["image"], next(expected)["image"])
        if step == 1:
            (worker,) = set(multiprocessing.active_children()) - set(others)
            worker.terminate()

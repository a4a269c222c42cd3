import json
import threading
import time

import numpy as np
import pytest

from common.errors import UserError
from input_pipeline import loader, prepare
from input_pipeline.records import Records


@pytest.fixture
def photos(tmp_path, noise, write, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_SIZE", 4)
    for name in [f"train/{index}" for index in range(10)] + ["val/0"]:
        write(f"photos/{name}.png", noise(8, 8 if int(name[-1]) % 2 else 16, 3))
        (tmp_path / f"photos/{name}.txt").write_text("é" * (int(name[-1]) % 4))
    return tmp_path / "photos"


def encode(batch):
    """Latents that are not the mirror image of a mirror image's, and one token for each character."""
    new = {}
    if "image" in batch:
        left = batch["image"][:, ::2, :4].astype(np.float16)
        new = {"latent": left, "latent_std": left + 1}
    if "caption" in batch:
        mask = np.arange(6) < np.array([len(caption) for caption in batch["caption"]])[:, None]
        new |= {"text": mask[..., None] * np.float16([1, 2]), "text_mask": mask}
    return new


@pytest.mark.parametrize("fields", [{}, {"buckets": ((8, 16), (8, 8))}, {"degrade": "outlines"}])
def test_shards_give_the_batches_of_their_originals(tmp_path, photos, config, open_data, fields):
    fields = fields | {"flip": True}
    report = prepare.prepare(config(photos, **fields), tmp_path / "out")
    assert report["examples"] == {"train": 10, "held_out": 1}
    for split in ("train", "held_out"):
        datasets = [open_data(source, split, **fields) for source in (photos, tmp_path / "out")]
        assert datasets[0].spec == datasets[1].spec
        np.testing.assert_equal(*(list(loader.ordered_batches(dataset, 3)) for dataset in datasets))
        np.testing.assert_equal(*(next(loader.train_batches(dataset, batch_size=8, seed=1)) for dataset in datasets))


def test_labels_survive(tmp_path, config, read_all):
    prepare.prepare(config("digits"), tmp_path)
    stored = read_all(tmp_path, image_size=0)
    np.testing.assert_equal(stored, read_all("digits"))
    assert stored["label"].dtype == np.int32


def test_latents_and_text_follow_the_flipped_pixels(tmp_path, photos, config, open_data, read_all):
    prepare.prepare(config(photos, flip=True), tmp_path / "out", encode=encode, encoders={"autoencoder": "toy"})
    dataset = open_data(tmp_path / "out", flip=True)
    assert dataset.encoders == {"autoencoder": "toy"}
    batch = next(loader.train_batches(dataset, batch_size=40, seed=0))
    np.testing.assert_equal(batch, {"image": batch["image"], "caption": batch["caption"]} | encode(batch))
    originals = {image.tobytes() for image in read_all(photos)["image"]}
    assert 10 < sum(image.tobytes() in originals for image in batch["image"]) < 30


def test_pixels_are_dropped_only_for_latents(tmp_path, photos, config, open_data, read_all, caplog):
    prepare.prepare(config(photos), tmp_path / "plain", keep_pixels=False)
    prepare.prepare(config(photos), tmp_path / "latents", encode=encode, keep_pixels=False)
    assert "image" in read_all(tmp_path / "plain") and "image" not in read_all(tmp_path / "latents")
    assert not open_data(tmp_path / "latents", flip=True).flip and "Not flipping" in caplog.text
    with pytest.raises(UserError, match="no pixels"):
        open_data(tmp_path / "latents", degrade="outlines")


def test_report(tmp_path, photos, config, read_all):
    for index in (0, 1, 2, 3, 5):  # the whole of one shard, and part of another
        (photos / f"train/{index}.png").write_bytes(b"")
    report = prepare.prepare(config(photos, degrade="greyscale"), tmp_path / "out")
    assert len(report["bad_files"]) == 5 and "train/5.png" in report["bad_files"][-1]
    batch = read_all(tmp_path / "out", degrade="greyscale")
    assert batch["name"] == list("46789")


def test_no_readable_training_image(tmp_path, photos, config):
    for path in photos.glob("train/*.png"):
        path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UserError, match="10 of the 10 examples .* cannot be read"):
        prepare.prepare(config(photos), tmp_path / "out")


def test_resuming(tmp_path, photos, config, open_data, read_all):
    out, calls = tmp_path / "out", []

    def interrupted(batch):
        calls.extend([len(batch["image"])] if "image" in batch else [])
        if len(calls) == 2:
            raise KeyboardInterrupt
        return encode(batch)

    with pytest.raises(KeyboardInterrupt):
        prepare.prepare(config(photos), out, encode=interrupted)
    with pytest.raises(UserError, match="partly prepared"):
        open_data(out)
    (out / "train-00001.array_record").write_bytes(b"half")
    index = out / "train-00000.json"  # with the pixel sums that release 0.4 kept there
    index.write_text(json.dumps(json.loads(index.read_text()) | {"sums": {"weight": 256, "image": 0.5}}))
    report = prepare.prepare(config(photos), out, encode=interrupted)
    assert calls == [4, 4, 4, 2, 1]
    assert report == prepare.prepare(config(photos, workers=1), tmp_path / "unbroken", encode=encode)
    np.testing.assert_equal(read_all(out), read_all(tmp_path / "unbroken"))


def test_refusals(tmp_path, photos, write, config, open_data):
    out = tmp_path / "out"
    prepare.prepare(config(photos), out)
    with pytest.raises(UserError, match="is not empty"):
        prepare.prepare(config(photos), photos)
    with pytest.raises(UserError, match="data.fit crop, not pad"):
        prepare.prepare(config(photos, fit="pad"), out)
    with pytest.raises(UserError, match="not finite"):
        prepare.prepare(config(photos), tmp_path / "big", encode=lambda batch: {"latent": batch["image"] * 1e6})
    write("photos/train/3.png")
    with pytest.raises(UserError, match="other files"):
        prepare.prepare(config(photos), out)
    with pytest.raises(UserError, match="Set data.image_size"):
        open_data(out, image_size=16)
    (out / "train-00001.array_record").write_bytes(b"cut")
    with pytest.raises(UserError, match="train-00001 is missing or cut short"):
        open_data(out)
    (out / "prepared.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(UserError, match="format_version 3.*Upgrade"):
        open_data(out)


def test_a_flipped_bit_in_a_record_is_named(tmp_path, photos, config, read_all):
    prepare.prepare(config(photos), tmp_path / "out")
    shard = tmp_path / "out" / "train-00000.array_record"
    contents = bytearray(shard.read_bytes())
    contents[contents.index(b"image") + 50] ^= 1
    shard.write_bytes(contents)
    with pytest.raises(UserError, match="Cannot read .*train-00000"):
        read_all(tmp_path / "out")


def test_slow_reads_go_together(monkeypatch):
    together = threading.Barrier(100, timeout=60)

    def read(self, place):
        time.sleep(0.03) if place[1] == 0 else together.wait()
        return place[1]

    monkeypatch.setattr(Records, "_read_one", read)
    assert list(Records(["a"], [101], 1).read(np.arange(101))) == list(range(101))

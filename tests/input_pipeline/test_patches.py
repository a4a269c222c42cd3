import collections
import dataclasses
import itertools

import numpy as np
import pytest
from PIL import Image

from anystep import binding, data, runs
from common.data import DataSpec
from common.errors import UserError
from common.storage.workdir import Run
from input_pipeline import decoding, loader, opening, prepare, reading
from input_pipeline.sources import arrays


def batches(dataset, steps=1, batch_size=16, seed=0, **options):
    return list(itertools.islice(loader.train_batches(dataset, batch_size=batch_size, seed=seed, **options), steps))


def joined(some):
    return {key: np.concatenate([batch[key] for batch in some]) for key in some[0]}


def chart(height, width, number=0):
    """Each pixel is its row, its column and its image's number."""
    return np.dstack([*np.indices((height, width)), np.full((height, width), number)]).astype(np.uint8)


def bicubic(image, height, width):
    return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


@pytest.fixture
def patches(open_data):
    return lambda *args, **fields: open_data(*args, **{"fit": "patches"} | fields)


@pytest.fixture
def texture(noise):
    """Random, with the chart in two of its channels."""
    return lambda height, width: np.dstack([chart(height, width)[..., :2], noise(height, width)])


@pytest.fixture(params=["kept", "in turns"])
def memory(request, monkeypatch):
    if request.param == "in turns":
        monkeypatch.setattr(decoding, "KEEP_UP_TO", 3000)


@pytest.fixture
def decodings(monkeypatch):
    calls, decode = [], reading.decode
    monkeypatch.setattr(reading, "decode", lambda image, *rest: calls.append(image) or decode(image, *rest))
    return calls


def test_one_decoding_gives_crops_from_everywhere(tmp_path, write, patches, decodings):
    write("a.png", image := chart(11, 13))
    crops = joined(batches(patches(tmp_path), 20))["image"]
    assert {tuple(crop[0, 0, :2]) for crop in crops} == set(itertools.product(range(4), range(6)))
    assert all((crop == image[crop[0, 0, 0] :, crop[0, 0, 1] :][:8, :8]).all() for crop in crops)
    assert len(decodings) == 1


@pytest.mark.parametrize(
    ("flip", "turn", "size", "count"), [(1, 0, 8, 2), (0, 1, 8, 4), (1, 1, 8, 8), (1, 1, (6, 8), 4)]
)
def test_orientations(tmp_path, write, patches, flip, turn, size, count):
    write("A/a.png", chart(12, 12)), write("B/a.png", chart(12, 12))
    (batch,) = batches(patches(tmp_path, degrade="auto", flip=flip, turn=turn, image_size=size), batch_size=99)
    assert (
        len({(crop[1, 0] - crop[0, 0]).tobytes() + (crop[0, 1] - crop[0, 0]).tobytes() for crop in batch["image"]})
        == count
    )
    np.testing.assert_array_equal(batch["source"], batch["image"])


@pytest.mark.parametrize(("scale", "step"), [(2, 2), (3, 3), (4, 4), (1.5, 3), (0.5, 1)])
def test_pairs_keep_their_ratio_and_their_place(tmp_path, write, texture, patches, memory, scale, step):
    write("hr/a.png", image := texture(48, 60))
    write("lr/a.png", small := bicubic(image, int(48 / scale), int(60 / scale)))
    dataset = patches(tmp_path, degrade="auto")
    assert dataset.spec.scale == scale
    (batch,) = batches(dataset)
    for target, source in zip(batch["image"], batch["source"], strict=True):
        top, left = target[0, 0, :2]
        assert top % step == left % step == 0
        np.testing.assert_array_equal(source, bicubic(small, 48, 60)[top : top + 8, left : left + 8])
    np.testing.assert_equal(list(loader.whole_pairs(dataset)), [{"name": "a", "image": image, "source": small}])


@pytest.mark.parametrize("scale", [4, 3, 1.5])
def test_downsample_gives_the_pairs_that_pillow_would_save(tmp_path, write, texture, patches, scale):
    write("hr/a.png", image := texture(49, 62))
    write("lr/a.png", bicubic(image[:48, :60], int(48 / scale), int(60 / scale)))
    made, own = patches(tmp_path / "hr", degrade=f"downsample({scale})"), patches(tmp_path, degrade="auto")
    assert made.spec == own.spec
    np.testing.assert_equal(batches(made), batches(own))
    np.testing.assert_equal(*(list(loader.whole_pairs(dataset)) for dataset in (made, own)))


@pytest.mark.parametrize("size", [(15, 20), (16, 21)])
def test_a_source_shrunk_from_all_of_an_odd_target_stays_aligned(tmp_path, write, texture, patches, size):
    write("hr/a.png", image := texture(63, 83))
    write("lr/a.png", small := bicubic(image, *size))
    dataset = patches(tmp_path, degrade="auto")
    (batch,), (whole,) = batches(dataset), loader.whole_pairs(dataset)
    assert dataset.spec.scale == 4 and whole["image"].shape == (4 * size[0], 4 * size[1], 3)
    for target, source in zip(batch["image"], batch["source"], strict=True):
        np.testing.assert_array_equal(source, bicubic(small, 63, 83)[target[0, 0, 0] :, target[0, 0, 1] :][:8, :8])


def test_pairs_of_other_ratios_are_refused_by_name(tmp_path, write, noise, patches, open_data):
    for name, side in ("a", 8), ("b", 8), ("odd", 16):
        write(f"hr/{name}.png", noise(32, 32, 3)), write(f"lr/{name}.png", noise(side, side, 3))
    with pytest.raises(UserError, match=r"×4, as in .*lr/a.png.* but .*lr/odd.png \(16 × 16\).* has ×2"):
        patches(tmp_path, degrade="auto")
    assert open_data(tmp_path, degrade="auto").spec.scale == 4  # whole images take the usual one
    with pytest.raises(UserError, match="its own pairs.*degrade=auto"):
        patches(tmp_path, degrade="downsample(4)")


@pytest.mark.parametrize(
    ("source", "target"), [("DIV2K_train_LR_bicubic/X4/{}x4", "DIV2K_train_HR/{}"), ("img_{}_LR", "img_{}_HR")]
)
def test_small_images_are_not_taught_as_targets(source, target, tmp_path, write, noise, patches):
    for name in "0001", "0002", "0003":
        write(target.format(name) + ".png", noise(32, 32, 3)), write(source.format(name) + ".png", noise(8, 8, 3))
    with pytest.raises(UserError, match="its own pairs") as error:
        patches(tmp_path, degrade="downsample(4)")
    assert patches(str(error.value).split('"')[1], degrade="auto").spec.scale == 4


def test_a_word_for_a_side_makes_no_pairs(tmp_path, write, noise, patches):
    for name in "low_tide_1", "high_street_2", "beach_1", "beach_2":
        write(f"{name}.png", noise(32, 32, 3))
    assert len(patches(tmp_path, degrade="downsample(4)")) == 4


@pytest.mark.parametrize("degrade", ["none", "downsample(2)", "downsample(2) + noise(1)"])
def test_small_images_are_mirrored_and_named(tmp_path, write, patches, degrade):
    write("tiny.png", chart(4, 12))
    dataset = patches(tmp_path, degrade=degrade)
    assert "smaller than a patch (tiny)" in dataset.notes[-1]
    assert (batches(dataset)[0]["image"][:, :, 0, 0] == [0, 1, 2, 3, 3, 2, 1, 0]).all()
    assert next(loader.whole_pairs(dataset))["image"].shape == (4, 12, 3)


@pytest.mark.parametrize("degrade", ["downsample(2) + noise((1, 9)) + jpeg((20, 90))", "noise(9) + downsample(3)"])
def test_batches_follow_from_the_seed_and_the_step(tmp_path, write, noise, patches, memory, degrade):
    for number in range(7):
        file = write(f"{number}.png", noise(20 + number, 31, 3))
    file.write_bytes(file.read_bytes()[:200])
    dataset = patches(tmp_path, degrade=degrade, flip=True, turn=True)
    unbroken = batches(dataset, 30)
    np.testing.assert_equal(batches(dataset, 3, start_step=27), unbroken[27:])
    halves = [batches(dataset, start_step=9, process_index=index, process_count=2)[0] for index in range(2)]
    np.testing.assert_equal(joined(halves), unbroken[9])
    assert (batches(dataset, seed=1)[0]["source"] != unbroken[0]["source"]).any()


def test_a_large_folder_takes_turns_in_bounded_memory(tmp_path, write, patches, decodings, monkeypatch):
    for number in range(12):
        write(f"{number:02d}.png", chart(48, 48, number))
    monkeypatch.setattr(decoding, "KEEP_UP_TO", 4 * 24 * 24 * 3)
    monkeypatch.setattr("input_pipeline.pool.FEWEST", 4)
    crops = joined(some := batches(patches(tmp_path, workers=1), 300))["image"]
    assert len(decodings) < len(crops) / 100
    assert all(len(set(batch["image"][:, 0, 0, 2])) > 1 for batch in some)
    counts = collections.Counter(crops[:, 0, 0, 2].tolist())
    assert len(counts) == 12 and max(counts.values()) < 2 * min(counts.values())
    first = crops[:144:4, 0, 0, :2].astype(int)  # of one visit, which holds 24 × 24
    assert np.ptp(first, 0).max() <= 16 < np.ptp(crops[:, 0, 0, 0])


def test_held_out_patches_are_varied_and_fixed(tmp_path, write, patches, memory):
    write("a.png", chart(90, 90))
    dataset = patches(tmp_path, degrade="noise(20)", flip=True)
    once, again = (joined(list(loader.ordered_batches(dataset, size, 12))) for size in (5, 12))
    np.testing.assert_equal(once, again)
    assert len({crop.tobytes() for crop in once["image"]}) == 12
    np.testing.assert_equal(*(list(loader.whole_pairs(dataset)) for _ in range(2)))


def test_classes_and_measurements(tmp_path, patches):
    scan = np.dstack([chart(20, 24)] * 2).astype(np.uint16)[..., :5] * 100
    for name in "cat", "dog":
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "a.npy", scan + (name == "dog"))
    dataset = patches(tmp_path, channels=5)
    (batch,) = batches(dataset)
    for crop, label in zip(dataset.spec.values.restore(batch["image"]), batch["label"], strict=True):
        np.testing.assert_array_equal(crop, scan[crop[0, 0, 0] // 100 :, crop[0, 0, 1] // 100 :][:8, :8] + label)


def test_halves_of_a_file(tmp_path, write, patches):
    write("a.png", np.hstack([chart(20, 30, 1), chart(20, 30, 2)]))
    (batch,) = batches(patches(f"side_by_side('{tmp_path}')", degrade="auto"))
    assert (batch["image"] - batch["source"] == [0, 0, 1]).all()


def test_arrays_of_any_size_and_their_held_out_copy(tmp_path, config, noise):
    images = [noise(20 + 2 * number, 24, 3) for number in range(8)]
    listing = arrays.listed({"image": images, "source": [image[::2, ::2] for image in images]})
    fields = config(arrays.SOURCE, fit="patches", degrade="auto", held_out_share=0.5)
    held_out = opening.open_dataset(fields, "held_out", listing)
    data._keep_held_out(tmp_path / "copy.npz", held_out)
    copy = data._kept_whole(tmp_path / "copy.npz", held_out.spec)
    assert len(copy) and copy.spec.scale == 2
    np.testing.assert_equal(*(list(loader.whole_pairs(dataset)) for dataset in (copy, held_out)))
    np.testing.assert_equal(*(list(loader.ordered_batches(dataset, 4, 9)) for dataset in (copy, held_out)))
    assert "data.image_size" not in arrays.fields_for(arrays.listed(np.stack(images[:1])), "patches")


def test_named_pairs_take_the_place_of_a_configs_degradation():
    given = {"data.source": "pairs('a', 'b')"}
    assert runs.read_config("bridge_digits", given).data.degrade == "auto"
    assert runs.read_config("bridge_digits", given | {"data.degrade": "blur"}).data.degrade == "blur"


def test_a_run_is_stored_with_every_link_bound_and_no_plugin():
    config = runs.read_config("bridge_digits", {"data.fit": "patches", "data.degrade": "downsample(2) + noise((1, 9))"})
    run = binding.bound_run(Run(config, DataSpec(8, 8, 1)))
    assert (run.config.data.degrade, run.plugins) == ("downsample(scale=2) + noise(sigma=(1, 9))", {})


def test_the_built_in_photographs(patches):
    train, held_out = (patches("photographs", split, degrade="downsample(4)") for split in opening.SPLITS)
    assert (train.names, held_out.names) == (["china", "flower"], ["grace_hopper"])
    assert next(loader.whole_pairs(held_out))["source"].shape == (150, 128, 3)


def test_what_does_not_go_with_patches(tmp_path, write, noise, config, patches):
    write("data/a.png", noise(16, 16, 3))
    with pytest.raises(UserError, match="nothing to prepare.*fit=crop"):
        prepare.prepare(config(tmp_path / "data", fit="patches"), tmp_path / "out")
    prepare.prepare(config(tmp_path / "data"), tmp_path / "out")
    with pytest.raises(UserError, match="original images"):
        patches(tmp_path / "out")
    with pytest.raises(UserError, match="data.buckets"):
        patches(tmp_path / "data", buckets=((8, 8),))
    known = dataclasses.replace(patches(tmp_path / "data").spec, scale=4.0)
    with pytest.raises(UserError, match="the run is ×4"):
        opening.open_dataset(config(tmp_path / "data", fit="patches", degrade="downsample(2)"), known=known)


@pytest.mark.parametrize(("degrade", "colours"), [("downsample(2)", 12), ("greyscale", 1), ("masked_centre", 1)])
def test_recolouring_keeps_pairs_alike_and_spares_tasks_that_need_true_colours(
    tmp_path, write, patches, degrade, colours
):
    write("a.png", np.full((32, 32, 3), (10, 20, 30), np.uint8))
    batch = joined(batches(patches(tmp_path, degrade=degrade, recolour=True), 8))
    assert len(np.unique(batch["image"][:, 0, 0], axis=0)) == colours
    assert colours == 1 or (batch["source"] == batch["image"]).all()

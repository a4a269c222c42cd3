import os
import shutil

import numpy as np
import pytest

from common.errors import UserError
from input_pipeline import opening
from input_pipeline.sources import held_out


@pytest.fixture
def folders_of(config):
    """The folders that are trained on and held out, and the classes."""

    def find(root, **fields):
        listing, parts = opening.list_splits(config(root, **fields))
        folders = ({os.path.relpath(os.path.dirname(listing.files[i]), root) for i in x.values()} for x in parts[:2])
        return *(" ".join(sorted(x)) for x in folders), " ".join(listing.class_names)

    return find


@pytest.mark.parametrize(
    "train, held, unused, classes",
    [
        ("cat/train dog/train", "cat/test dog/test", "", "cat dog"),
        ("cat/train dog/train", "cat/val dog/valid", "cat/test", "cat dog"),
        ("invalid/train valid/train", "invalid/test valid/test", "", "invalid valid"),
        ("bus/train train/train", "bus/val train/val", "", "bus train"),
        ("train/dev train/test", "val/dev val/test", "", "dev test"),
        ("train", "train/val", "test", ""),
        ("x/y/train/cat x/y/train/dog", "x/y/eval/cat", "", "cat dog"),
        ("seg_train/seg_train/a seg_train/seg_train/b", "seg_test/seg_test/a", "seg_pred/seg_pred", "a b"),
        ("TrainingSet/a TrainingSet/b", "TESTSET/b", "", "a b"),
        ("images/train2017", "images/val2017", "images/test2017", ""),
        ("train1/a train2/a train2/b", "dev/a", "", "a b"),
        ("train_cats train_dogs", "test_cats test_dogs", "", "cats dogs"),
        ("trainA trainB", "testA", "", "A B"),
        ("my_test_data/train/a my_test_data/train/b", "my_test_data/val/a", "", "a b"),
        ("train_test_split/train", "train_test_split/test", "", ""),
        ("train/bullet_train train/test_tube", "val/test_tube", "", "bullet_train test_tube"),
        ("train/invalid train/valid", "test/invalid test/valid", "", "invalid valid"),
        ("train/bus train/train", "test/bus test/train", "", "bus train"),
        ("train/train", "train/val", "test", ""),
        ("train/a train/b", "test/a", ". extra", "a b"),
        (".", "val", "", ""),
        ("images", "test_images", "", ""),
        ("a b", "validation/b", "", "a b"),
        ("bus car train", "", "", "bus car train"),
        ("bullet_train cat", "", "", "bullet_train cat"),
        ("contest device interval restrained", "", "", "contest device interval restrained"),
        ("asia/train europe/boat", "", "", "asia europe"),
    ],
)
def test_split_folders(tree, folders_of, train, held, unused, classes):
    root = tree(" ".join(f"{folder}/" for folder in f"{train} {held} {unused}".split()))
    assert folders_of(root) == (train, held, classes)


@pytest.mark.parametrize(
    "folders, readings",
    [
        ("valid/ invalid/", [("invalid", "valid", ""), ("invalid valid", "", "invalid valid")]),
        ("a/ b/ test_tube/", [("a b", "test_tube", "a b"), ("a b test_tube", "", "a b test_tube")]),
        ("train/ holdout/", [("train", "", ""), ("holdout train", "", "holdout train")]),
        (
            "bus/ train/ val/bus/ val/train/",
            [
                ("train", "val/bus val/train", ""),
                ("bus train", "val/bus val/train", "bus train"),
                ("bus train val/bus val/train", "", "bus train val"),
            ],
        ),
        (
            "my_train/a/ my_train/b/ misc/",
            [("my_train/a my_train/b", "", "a b"), ("misc my_train/a my_train/b", "", "misc my_train")],
        ),
        ("test/", [("test", "", "")]),
    ],
)
def test_a_name_that_could_be_a_class_is_refused_with_each_reading(tree, folders_of, follow, folders, readings):
    root = tree(folders)
    with pytest.raises(UserError) as refusal:
        folders_of(root)
    assert [folders_of(root, **fields) for fields in follow(refusal)] == readings


def test_a_test_folder_inside_training_is_not_trained_on(tree, folders_of):
    with pytest.raises(UserError, match="train/test/ could be"):
        folders_of(tree("train/a/ train/b/ train/test/ val/a/"))


def test_splits_in_the_names_of_files(tree, open_data):
    root = tree("train_0.png train_1.png test_0.png")
    assert [open_data(root, split).names for split in opening.SPLITS] == [["train_0", "train_1"], ["test_0"]]
    assert len(open_data(root, splits="none")) == 3
    assert len(open_data(tree("bus_0.png"))) == 4


def test_a_split_column(tree, open_data):
    root = tree("a.png b.png c.png")
    (root / "metadata.csv").write_text("file_name,split\na.png,train\nb.png,Test\nc.png,train")
    assert [open_data(root, split).names for split in opening.SPLITS] == [["a", "c"], ["b"]]


def test_added_files_and_copies_move_nothing(tree, open_data):
    root = tree(" ".join(f"{number}.png" for number in range(80)))

    def sides():
        return [set(open_data(root, split, held_out_share=0.25).names) for split in opening.SPLITS]

    before = sides()
    assert 10 < len(before[1]) < 30
    for number in range(80):
        shutil.copy(root / f"{number}.png", root / f"!{number}.jpg")
    tree(" ".join(f"new{number}.png" for number in range(20)))
    for then, now in zip(before, sides(), strict=True):
        assert {name for name in now if "new" not in name} == then | {f"!{name}" for name in then}


def test_a_held_out_folder_loses_its_copies_and_only_lookalikes_are_read_whole(
    tmp_path, write, noise, open_data, monkeypatch
):
    pixels = noise(6, 128, 128, 3)
    pixels[4] = pixels[1]
    pixels[4, 0, 0] += np.uint8(1)  # outside the pieces that are read first
    pixels[3] = pixels[0]
    for number, image in enumerate(pixels):
        write(f"{'train' if number < 3 else 'val'}/{number}.bmp", image)
    read, digest = [], held_out._digest
    monkeypatch.setattr(held_out, "_digest", lambda file: read.append(file[-5]) or digest(file))
    dataset = open_data(tmp_path, "held_out")
    assert (dataset.names, sorted(read)) == (["4", "5"], ["0", "1", "3", "4"])
    assert any("copy in training" in note and "val/3.bmp" in note for note in dataset.notes)

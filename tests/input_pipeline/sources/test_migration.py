"""The expected values are what release 0.2 gives for the same files."""

import numpy as np
import pytest

from input_pipeline import opening


@pytest.fixture
def as_released(open_data):
    def find(root, **fields):
        train, held_out = (open_data(root, split, rules=1, **fields) for split in opening.SPLITS)
        return " ".join(train.names), " ".join(held_out.names), " ".join(train.spec.class_names)

    return find


@pytest.mark.parametrize(
    "files, expected",
    [
        ("cat/train/a.png cat/test/b.png", ("cat/test/b cat/train/a", "", "cat")),
        ("data/train/cat/a.png data/test/cat/b.png", ("data/test/cat/b data/train/cat/a", "", "data")),
        ("valid/a.png invalid/b.png", ("invalid/b", "a", "invalid")),
        ("train/x/a.png eval/x/b.png", ("eval/x/b train/x/a", "", "eval train")),
        ("00000/a.png 00001/b.png", ("00000/a 00001/b", "", "00000 00001")),
        ("cat/a.png run/samples/b.png", ("cat/a run/samples/b", "", "cat run")),
    ],
)
def test_folders_keep_their_meaning(tree, as_released, files, expected):
    root = tree(files)
    for name in "run/config.json", "cat/a.caption", "00000/a.cls":
        if (root / name).parent.exists():
            (root / name).write_text("7")
    assert as_released(root) == expected


def test_the_share_goes_by_names_and_copies_stay(tmp_path, write, as_released):
    for number in range(20):
        write(f"{number}.png")
    assert as_released(tmp_path, held_out_share=0.25)[1] == "13 17 2 6"


def test_auto_is_outlines(tree, read_all):
    root = tree("LR/ HR/")
    np.testing.assert_equal(read_all(root, rules=1, degrade="auto"), read_all(root, degrade="outlines"))


def test_any_number_of_bad_files_is_skipped(tree, as_released):
    root = tree("cat/a.png cow/b.png")
    (root / "cow/b.png").write_bytes(b"")
    assert as_released(root) == ("cat/a", "", "cat cow")

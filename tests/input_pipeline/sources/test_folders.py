import json
import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from common.errors import UserError
from common.reporting.pictures import png_bytes
from input_pipeline.sources.files import find_images


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


@pytest.mark.parametrize(
    "folders, classes",
    [
        ("pets/pets/cat/ pets/pets/dog/", "cat dog"),
        ("images/cat/ images/dog/", "cat dog"),
        ("cat/images/ dog/images/", "cat dog"),
        ("part1/cat/ part2/cat/ part2/dog/", "cat dog"),
        ("images_001/ images_002/", ""),
        ("holiday/", ""),
        ("0/ 1/ 2/", "0 1 2"),
        ("n01440764/ n01443537/", "n01440764 n01443537"),
        ("001.albatross/ 002.auklet/", "001.albatross 002.auklet"),
    ],
)
def test_storage_is_no_class(tree, open_data, folders, classes):
    dataset = open_data(tree(folders))
    assert (dataset.spec.class_names, len(dataset)) == (tuple(classes.split()), 2 * len(folders.split()))


@pytest.mark.parametrize("names", ["00000 00001", "2019 2020", "100CANON 101CANON", "images masks", "00 a1 ff"])
def test_folders_that_could_be_either_are_refused(tree, open_data, follow, names):
    root = tree(" ".join(f"wrapper/{name}/" for name in names.split()))
    with pytest.raises(UserError, match="classes or mere storage") as refusal:
        open_data(root)
    assert [open_data(root, **fields).spec.class_names for fields in follow(refusal)] == [tuple(names.split()), ()]
    assert str(refusal.value).endswith(f"source={root}/wrapper/images") == ("images" in names)


def test_a_stray_picture_does_not_cost_the_classes(tree, open_data):
    dataset = open_data(tree("a/ b/ c/ d/ e/ preview.png"))
    assert (len(dataset), len(dataset.spec.class_names)) == (10, 5) and "preview.png" in " ".join(dataset.notes)


@pytest.mark.parametrize("source", ["", "pets"])
def test_a_copy_of_the_set_inside_itself_is_left_out(tree, open_data, source):
    root = tree("pets/cat/ pets/dog/", "pets")
    shutil.copytree(root / "pets", root / "pets/pets")
    dataset = open_data(root / source)
    assert (len(dataset), dataset.spec.class_names) == (4, ("cat", "dog"))
    assert "4 images that are also one folder up" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    "files, noted",
    [
        ("x/blur/ x/sharp/", "both sides"),
        ("1.png 1_mask.png", "1_mask"),
        ("train_images/ train_masks/ test_images/", "train_masks/"),
        ("a/abbey/ a/alley/ b/bar/", "outer folders"),
    ],
)
def test_what_is_lumped_together_is_noted(tree, open_data, files, noted):
    assert noted in " ".join(open_data(tree(files)).notes)


@pytest.mark.parametrize(
    "files",
    [
        {"dataset.json": json.dumps({"labels": [["00/a.png", 10], ["00/b.png", 2], ["01/c.png", 10]]})},
        {"metadata.csv": "File_Name;Label\n00/a.png;10\n00\\b.png;2.0\n01/c.png; 1.0E+01"},
        {
            "00/metadata.jsonl": '{"file_name": "a.png", "class": "10"}\n{"file_name": "b.png", "class": 2}',
            "01/metadata.jsonl": '{"file_name": "c.png", "labels": [10]}',
        },
        {"00/a.cls": "10\r\n", "00/b.cls": "\ufeff2", "01/c.png.CLS": "10"},
    ],
)
def test_labels_beside_the_images(tree, open_data, read_all, files):
    write_files(root := tree("00/a.png 00/b.png 01/c.png"), files)
    assert (open_data(root).spec.class_names, read_all(root)["label"].tolist()) == (("2", "10"), [1, 0, 1])
    assert not any("Left out" in note for note in open_data(root).notes)


def test_labels_that_are_spelled_alike_are_noted(tree, open_data):
    write_files(root := tree("a.png b.png"), {"metadata.csv": "file_name,label\na.png,cat\nb.png,Cat."})
    assert "Cat. and cat" in " ".join(open_data(root).notes)


def test_captions_come_first_and_the_rest_can_be_asked_for(tree, open_data, read_all):
    write_files(root := tree("x/a.png y/b.png"), {"x/a.caption": "one", "y/b.caption": "two"})
    write_files(root, {"x/a.cls": "p", "y/b.cls": "q"})
    assert read_all(root)["caption"] == ["one", "two"] and "2 .cls" in " ".join(open_data(root).notes)
    for condition, classes in ("labels", ("p", "q")), ("folders", ("x", "y")), ("none", ()):
        dataset = open_data(root, condition=condition)
        assert dataset.spec.class_names == classes and "2 .caption" in " ".join(dataset.notes)


@pytest.mark.parametrize(
    "files, noted",
    [
        ({"labels.csv": "id,breed\na,pug"}, "labels.csv"),
        ({"a.json": "{}", "b.json": "{}", "c.json": "{}"}, "3 .json"),
        ({"a.txt": "a note"}, "a.txt"),
        (dict.fromkeys(["a.txt", "b.txt", "c.txt"], "0 0.5 0.5 0.1 0.2\n1 0.5 0.5 0.1 0.2"), "3 .txt"),
        ({"metadata.jsonl": '{"file_name": "a.png", "label": [1, 2], "breed": "pug"}'}, "columns breed, label"),
        ({"dataset.json": '{"labels": [["a.png", [0.5, 0.1]]]}'}, "columns label"),
        ({"metadata.csv": "file_name,text,label\na.png,,NaN\nb.png,,#DIV/0!"}, "columns label, text"),
        ({"dataset.json": '{"labels": null}', "more.zip": ""}, "more.zip"),
    ],
)
def test_what_is_not_read_is_noted(tree, open_data, files, noted):
    write_files(root := tree("a.png b.png c.png"), files)
    dataset = open_data(root)
    assert (len(dataset), dataset.spec.class_names, dataset.spec.captioned) == (3, (), False)
    assert noted in " ".join(dataset.notes)


def test_what_anystep_wrote_is_never_data(tree, open_data):
    root = tree("cat/ dog/ runs/first/samples/ out/deep/ samples/")
    marks = "runs/first/config.json", "out/.anystep.json", "config.json", "metrics.jsonl"
    sheet = png_bytes(np.zeros((8, 8, 3), np.uint8))
    write_files(root, dict.fromkeys(marks, "{}") | {"sheet.png": sheet, "cat/sheet.png": sheet})
    dataset = open_data(root)
    assert (dataset.names, dataset.spec.class_names) == (["cat/0", "cat/1", "dog/0", "dog/1"], ("cat", "dog"))
    assert list(find_images(f"{root}/**/0.png")) == ["cat/0", "dog/0"]
    assert len(open_data(root / "out")) == len(find_images(f"{root}/out")) == 2


@pytest.mark.parametrize("name, module", [("my set.zip", "zipfile"), ("it's.tar.gz", "tarfile")])
def test_an_archive_is_refused_with_a_command_that_unpacks_it(tree, open_data, monkeypatch, name, module):
    monkeypatch.chdir(tree("cat/ dog/").parent)
    os.mkdir("packed")
    subprocess.check_call([sys.executable, "-m", module, "-c", f"packed/{name}", "data"])
    for source in "packed", f"pairs({f'packed/{name}'!r}, 'data')", f"packed/{name}":
        with pytest.raises(UserError, match="archive") as refusal:
            open_data(source)
    command = shlex.split(str(refusal.value).split("`")[1])
    subprocess.check_call([sys.executable, *command[1:]])
    assert open_data(command[-1]).spec.class_names == ("cat", "dog")


@pytest.mark.parametrize("name", ["a.HEIC", "a.heif", "a.jpg"])
def test_heic_is_named(tmp_path, open_data, name):
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(UserError, match="HEIC.*Convert"):
        open_data(tmp_path)


def test_a_class_that_is_a_broken_link_stops_the_run(tree, open_data):
    (tree("cat/ dog/") / "cow").symlink_to("/unmounted/cow")
    with pytest.raises(UserError, match="cow is a link to nothing"):
        open_data(tree(""))

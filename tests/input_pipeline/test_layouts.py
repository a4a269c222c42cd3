import numpy as np
import pytest

from common.data import DataSpec
from common.errors import UserError
from input_pipeline import opening
from input_pipeline.sources import captions


def levels(batch, key="image"):
    return batch[key][:, 0, 0, 0].tolist()


def test_classes_keep_their_names_and_litter_is_ignored(tmp_path, write, open_data, read_all):
    write("dog/deep/b.png", 2), write("cat/a.png", 1), write("train/c.png", 3)
    write(".ipynb_checkpoints/a.png"), write("__MACOSX/cat/a.png"), (tmp_path / "notes").mkdir()
    for name in (".DS_Store", "Thumbs.db", "cat/._a.jpg", "README.txt", "notes/README.txt"):
        (tmp_path / name).write_text("litter")
    assert open_data(tmp_path).spec == DataSpec(8, 8, 3, ("cat", "dog", "train"))
    batch = read_all(tmp_path)
    assert (levels(batch), batch["label"].tolist(), batch["label"].dtype) == ([1, 2, 3], [0, 1, 2], np.int32)


def test_names_links_and_order(tmp_path, write, open_data):
    for name in ("猫.png", "e\u0301 b.png", "Z.png", "f.png", "f.jpg", "f_png.png", "sub/v1.2.png"):
        write(f"data/{name}")
    write("elsewhere/x.png")
    (tmp_path / "data/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/sub/loop").symlink_to(tmp_path / "data")
    dataset = open_data(tmp_path / "data")
    assert dataset.names == ["Z", "f_jpg", "f_png", "f_png_", "linked/x", "sub/v1.2", "é b", "猫"]
    assert dataset.spec.class_names == ()


@pytest.mark.parametrize("train", ["train/", ""])
@pytest.mark.parametrize("held_out", ["val", "test"])
def test_a_held_out_folder(tmp_path, write, open_data, read_all, train, held_out):
    (
        write(f"{train}cat/a.png", shape=(8, 8)),
        write(f"{train}dog/b.png", shape=(8, 8)),
        write(f"{held_out}/dog/c.png", 1),
    )
    assert open_data(tmp_path).names == ["cat/a", "dog/b"]
    assert open_data(tmp_path).spec == open_data(tmp_path, "held_out").spec
    batch = read_all(tmp_path, "held_out")
    assert (batch["name"], batch["label"].tolist()) == (["dog/c"], [1])


def test_held_out_images_outside_the_classes_get_no_label(tmp_path, write, read_all):
    write("train/cat/a.png"), write("val/b.png", 1)
    assert read_all(tmp_path, "held_out").keys() == {"image", "name"}


@pytest.mark.parametrize(
    "files",
    [
        {"x/a.txt": "\ufeff\r\na café, red\r\n\r\n", "x/b.txt": "two\r\nlines"},
        {
            "metadata.jsonl": '\ufeff{"file_name": "x/b.png", "text": "two lines"}\r\n\r\n'
            '{"file_name": "./x/a.png", "text": "a café, red"}'
        },
        {"x/metadata.csv": '\ufefffile_name,caption\r\n\r\nb.png,"two\r\nlines"\r\na.png,"a café, red"\r\n,\r\n'},
        {"Metadata.CSV": "Text;File_Name\na café, red;x\\a.png\ntwo lines;x/b.png"},
    ],
)
def test_captions(tmp_path, write, open_data, read_all, files):
    write("x/a.png"), write("x/b.png"), write("x/bare.png")
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    assert read_all(tmp_path)["caption"] == ["a café, red", "two lines"]
    assert open_data(tmp_path).spec == DataSpec(8, 8, 3, captioned=True)
    assert any("1 images without a caption" in x and "bare.png" in x for x in open_data(tmp_path).notes)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("metadata.csv", b"file_name,text\na.png,red, round", "line 2: 3 fields"),
        ("metadata.csv", b'file_name,text\na.png,"red\nb.png,blue', "line 3"),
        ("metadata.csv", b"image,text\na.png,red", "no file_name"),
        ("metadata.csv", b"file_name,text\nb.png,red", "b.png, but no such images"),
        ("metadata.csv", "file_name,text\na.png,é".encode("cp1252"), "UTF-8"),
        ("metadata.jsonl", b'\n{"file_name": ', "line 2"),
    ],
)
def test_unreadable_metadata(tmp_path, write, open_data, name, content, message):
    write("a.png")
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        open_data(tmp_path)


def test_prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_bytes("\ufeffa cat\r\n\r\n  un café \r\n".encode())
    assert captions.read_prompts(path) == ["a cat", "un café"]
    for content, message in ((b"\n \n", "no prompts"), ("a cat".encode("utf-16-le"), "UTF-8")):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            captions.read_prompts(path)


def test_two_folders_match_by_stem(tmp_path, write, open_data, read_all):
    write("sketch/0.png", shape=(8, 8)), write("sketch/a.png", 1, (4, 4)), write("sketch/b.png", 2, (8, 8))
    write("photo/a.bmp", 11), write("photo/b.tif", 12), write("photo/c.png")
    batch = read_all(f"pairs('{tmp_path}/sketch', '{tmp_path}/photo')")
    assert (levels(batch, "source"), levels(batch)) == ([1, 2], [11, 12])
    assert (batch["source"].shape, batch["image"].shape) == ((2, 8, 8, 1), (2, 8, 8, 3))
    (note,) = open_data(f"pairs('{tmp_path}/sketch', '{tmp_path}/photo')").notes
    assert "2 files without a partner" in note and "sketch/0.png" in note


@pytest.mark.parametrize("normals, photos", [("*/*_normal.png", "*/*.png"), ("**/*_normal.*", "**/*")])
def test_two_patterns(tmp_path, write, read_all, normals, photos):
    for name, level in (("train/x", 1), ("train/y", 2), ("val/z", 3)):
        write(f"{name}.png", level), write(f"{name}_normal.png", 10 + level), write(f"{name}_depth.png", 99)
    write("train/x_normal_normal.png", 99)
    forward = f"pairs('{tmp_path}/{normals}', '{tmp_path}/{photos}')"
    batch = read_all(forward)
    assert (batch["name"], levels(batch, "source"), levels(batch)) == (["x", "y"], [11, 12], [1, 2])
    assert levels(read_all(forward, "held_out")) == [3]
    assert levels(read_all(f"pairs('{tmp_path}/{photos}', '{tmp_path}/{normals}')")) == [11, 12]


@pytest.mark.parametrize("direction, source, target", [("left_to_right", 0, 1), ("right_to_left", 1, 0)])
def test_side_by_side(tmp_path, noise, write, read_all, direction, source, target):
    halves = noise(2, 8, 8, 3)
    write("train/1_AB.png", shape=(8, 16, 3)), write("val/2_AB.png", np.hstack(halves))
    batch = read_all(f"side_by_side('{tmp_path}', direction='{direction}')", "held_out")
    np.testing.assert_array_equal([batch["source"][0], batch["image"][0]], halves[[source, target]])


@pytest.mark.parametrize(
    "layout, sides",
    [("{split}/{side}", ("input", "output")), ("{side}/{split}", ("source", "target")), ("{split}{side}", "AB")],
)
def test_auto_finds_pairs(tmp_path, write, read_all, layout, sides):
    for split, level in (("train", 1), ("test", 3)):
        for offset, side in enumerate(sides):
            write(layout.format(split=split, side=side) + "/x.png", level + offset)
    for split, expected in (("train", [1, 2]), ("held_out", [3, 4])):
        batch = read_all(tmp_path, split, degrade="auto")
        assert levels(batch, "source") + levels(batch) == expected


def test_sources_to_translate_keep_their_size(tmp_path, write):
    write("a.png", shape=(5, 9, 3)), write("a.jpg", shape=(20, 3)), write("sub/b.png")

    def shapes(path):
        return [(name, pixels.shape) for name, pixels in opening.read_sources(path, 1)]

    assert shapes(tmp_path) == [("a_jpg", (20, 3, 1)), ("a_png", (5, 9, 1)), ("sub/b", (8, 8, 1))]
    assert shapes(tmp_path / "a.png") == shapes(tmp_path / "[ab].p*") == [("a", (5, 9, 1))]
    for path, message in (("b.png", "does not exist"), ("*.bmp", "no images")):
        with pytest.raises(UserError, match=message):
            opening.read_sources(tmp_path / path, 1)


@pytest.mark.parametrize(
    "source, fields, message",
    [
        ("", {}, "set --config.data.source=PATH"),
        ("no/such (1)", {}, "does not exist"),
        ("digit", {}, "does not exist.*Did you mean 'digits'"),
        ("fashion_mnist('none')", {}, "apt install"),
        ("pairs('a', 'b')", {}, "No source and target share a name.*a/x.png.*b/y.png"),
        ("digits", {"degrade": "auto"}, "no pairs.*degrade=outlines"),
        ("side_by_side('a')", {"degrade": "blur"}, "its own pairs"),
        ("a", {"image_size": 0}, "data.image_size"),
        ("a", {"fit": "squash"}, "data.fit"),
        ("digits", {"degrade": "greyscale"}, "grey already"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, write, open_data, source, fields, message):
    monkeypatch.chdir(tmp_path)
    write("a/x.png"), write("b/y.png")
    with pytest.raises(UserError, match=message):
        open_data(source, **fields)


def test_a_path_wins_over_a_choice(tmp_path, monkeypatch, write, open_data):
    monkeypatch.chdir(tmp_path)
    write("digits/mine.png")
    assert open_data("digits").names == ["mine"]


@pytest.mark.parametrize("fit", ["crop", "random_crop"])
def test_fingerprint(tmp_path, noise, write, open_data, fit):
    def fingerprint(**fields):
        return open_data(tmp_path, fit=fit, **fields).fingerprint

    write("a.png")
    first = fingerprint()
    assert first == fingerprint()
    others = [fingerprint(image_size=4), fingerprint(degrade="blur"), fingerprint(degrade="blur(0.2)")]
    write("a.png", noise(8, 8, 3))
    assert len({first, *others, fingerprint()}) == 5

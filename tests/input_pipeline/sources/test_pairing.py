import json
import os

import pytest

from common.errors import UserError
from input_pipeline import opening

ODD_FOLDERS = ["plain", "it's [2024] *new*", 'say "$HOME" \\ `x`!']


@pytest.fixture
def pairs_of(config):
    """Each split's (source, target), from `root`."""

    def find(root, source=None, degrade="auto"):
        listing, parts = opening.list_splits(config(source or root, degrade=degrade))
        examples = ([listing.example(index) for index in split.values()] for split in parts[:2])
        return [{tuple(os.path.relpath(x[key].path, root) for key in ("source", "image")) for x in y} for y in examples]

    return find


@pytest.fixture
def lay_out(tree):
    """Three pairs to train on and, if the names have a split, one to hold out."""

    def save(source, target, under="data"):
        rows = [("train", 1), ("train", 2), ("train", 13), ("val", 24)]
        pairs = [(source.format(split=s, n=n), target.format(split=s, n=n)) for s, n in rows]
        root = tree(" ".join(name for pair in pairs for name in pair), under)
        return root, [set(pairs[:3]), set(pairs[3:])] if "{split}" in source else [set(pairs), set()]

    return save


@pytest.mark.parametrize(
    "source, target",
    [
        ("hazy/{n}.png", "clear/{n}.png"),
        ("{split}A/{n}.jpg", "{split}B/{n}.jpg"),
        ("input/maps/{split}/A/{n}.png", "input/maps/{split}/B/{n}.png"),
        ("set_{split}/LR/{n}.png", "set_{split}/HR/{n}.png"),
        ("{split}_input_images/x/{n}.png", "{split}_gt/x/{n}.jpg"),
    ],
)
def test_plain_pairs(lay_out, pairs_of, open_data, source, target):
    root, expected = lay_out(source, target)
    assert pairs_of(root) == expected
    assert "taken as aligned" in " ".join(open_data(root, degrade="auto").notes)


@pytest.mark.parametrize("under", ODD_FOLDERS)
@pytest.mark.parametrize(
    "source, target",
    [
        ("DIV2K_{split}_LR_bicubic/X4/{n:04d}x4.png", "DIV2K_{split}_HR/{n:04d}.png"),
        ("ids/{split}/town/t_{n}_ids.png", "photos/{split}/town/t_{n}_photo.png"),
        ("{split}/{n}_normal.png", "{split}/{n}.png"),
        ("sketch_{n}.png", "photo_{n}.jpg"),
        ("cases/{n}/input.png", "cases/{n}/target.png"),
        ("{split}/edges[1]/{n}.png", "{split}/what?/{n}.png"),
        ("source/{n}_x.png", "target/{n}_y.png"),
    ],
)
def test_the_first_suggestion_gives_the_pairs(lay_out, pairs_of, open_data, follow, source, target, under):
    root, expected = lay_out(source, target, under)
    with pytest.raises(UserError) as refusal:
        pairs_of(root)
    pairs, halves, degrade = follow(refusal)
    assert pairs_of(root, **pairs) == expected and "\n" not in str(refusal.value)
    assert open_data(**halves, degrade="auto").spec.source_channels == 3
    assert open_data(root, **degrade).spec.source_channels == 1


def test_a_mask_is_offered_with_its_photograph(lay_out, pairs_of, follow):
    lay_out("fine/{split}/t_{n}_fine_color.png", "left/{split}/t_{n}_left.png")
    root, expected = lay_out("fine/{split}/t_{n}_fine_labelIds.png", "left/{split}/t_{n}_left.png")
    with pytest.raises(UserError) as refusal:
        pairs_of(root)
    assert pairs_of(root, **follow(refusal)[0]) == expected


@pytest.mark.parametrize("names", [[f"{n}_AB" for n in range(30)], ["train/1", "train/2", "train/3", "val/1", "val/2"]])
def test_wide_images_are_offered_side_by_side_first(tmp_path, write, open_data, follow, names):
    for name in names:
        write(f"{name}.png", shape=(8, 16, 3))
    with pytest.raises(UserError, match="no pairs") as refusal:
        open_data(tmp_path, degrade="auto")
    assert follow(refusal)[0] == {"source": f"side_by_side('{tmp_path}')"}


@pytest.mark.parametrize(
    "files, message", [("A/ B/ C/", "no pairs"), ("trainA/horse.png trainB/zebra.png", "horse.*zebra")]
)
def test_what_is_no_pairs_is_never_outlined(tree, open_data, files, message):
    with pytest.raises(UserError, match=message):
        open_data(tree(files), degrade="auto")


def test_a_failed_match_of_two_folders_offers_patterns(lay_out, pairs_of, follow):
    root, expected = lay_out("big/{n}.png", "small/{n}x4.png")
    with pytest.raises(UserError, match="big/1.png.*small/13x4.png") as refusal:
        pairs_of(root, f"pairs('{root}/big', '{root}/small')")
    assert pairs_of(root, **follow(refusal)[0]) == expected


@pytest.mark.parametrize(
    "column, forward", [("conditioning_image", False), ("source_file_name", False), ("edited_image", True), ("x", None)]
)
def test_a_column_of_partners(tree, pairs_of, open_data, follow, column, forward):
    root = tree("own/a.png own/b.png other/p.png other/q.png")
    pairs = {("own/a.png", "other/q.png"), ("own/b.png", "other/p.png")}
    (root / "metadata.jsonl").write_text("\n".join(json.dumps({"file_name": x, column: y}) for x, y in pairs))
    fields = {}
    if forward is None:
        with pytest.raises(UserError, match="column") as refusal:
            pairs_of(root)
        (fields,) = follow(refusal)
    assert pairs_of(root, **fields)[0] == (pairs if forward else {pair[::-1] for pair in pairs})
    assert open_data(root).names == ["own/a", "own/b"]

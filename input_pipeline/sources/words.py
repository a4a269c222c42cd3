"""What the words in a folder's name say about it: `seg_train` is a split, `images_001` only stores files."""

import functools
import re
from typing import NamedTuple

TRAIN = 0
# The held-out split is the lowest rank that is there after TRAIN.
RANKS = {"train": TRAIN, "training": TRAIN, "val": 1, "valid": 1, "validation": 1, "eval": 2, "dev": 2,
         "test": 3, "testing": 3}  # fmt: skip
STORAGE = frozenset(
    "image images img imgs pics pictures data dataset set split file files folder dir jpg jpeg png tif tiff dcim "
    "part shard chunk batch archive".split()
)
# For the two sides of a pair.
SOURCE = frozenset(
    "source sources input inputs conditioning condition lr lq low noisy blur blurry hazy rain rainy degraded".split()
)
TARGET = frozenset("target targets output outputs hr hq high gt groundtruth clean clear norain sharp edited".split())

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")
_SPLIT_WORD = re.compile(rf"({'|'.join(RANKS)})(?:{'|'.join(sorted(STORAGE))})?", re.IGNORECASE)  # also `trainset`


class SplitWord(NamedTuple):
    rank: int
    rest: str  # what else the name says: `A` of trainA, and nothing of train_images or val2017
    span: tuple[int, int]


def words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def telling_words(name: str) -> list[str]:
    """Those that could say what the images show."""
    return [word for word in words(name) if not (word.isdecimal() or word in STORAGE or _SPLIT_WORD.fullmatch(word))]


@functools.lru_cache(4096)
def split_word(name: str) -> SplitWord | None:
    """None also for a name with several, such as `train_test_split`."""
    found = [(word, match) for word in _WORD.finditer(name) if (match := _SPLIT_WORD.fullmatch(word[0]))]
    if len({RANKS[match[1].lower()] for _, match in found}) != 1:
        return None
    word, match = found[0]
    rest = "_".join(filter(None, (side.strip(" _-.") for side in (name[: word.start()], name[word.end() :]))))
    return SplitWord(RANKS[match[1].lower()], rest if telling_words(rest) else "", word.span())


@functools.lru_cache(4096)
def is_storage(name: str) -> bool:
    return not telling_words(name) and not STORAGE.isdisjoint(words(name))


def is_serial(name: str) -> bool:
    """00000, 2019-07 or a camera's 100CANON: numbered as shards are, and as some data sets' classes are too."""
    return bool(re.fullmatch(r"(0\d|\d{4})[\d_. -]*|\d{3}[A-Z_][A-Z\d_]{4}", name))

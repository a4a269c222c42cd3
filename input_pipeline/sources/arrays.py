"""Data that is given in Python: a dict of arrays, or any source with a length and examples by index."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from common.errors import UserError, at_most, require
from common.log import log
from common.values import DTYPES
from configs import limits
from input_pipeline.dataset import PIXELS
from input_pipeline.images import PATCHES
from input_pipeline.measurements import native
from input_pipeline.sources.listing import Listing

SOURCE = "given_in_python"  # what data.source then says
KEYS = (*PIXELS, "label", "caption")


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Data = Mapping[str, Indexable] | Indexable


def absent() -> Listing:
    fix = "To train on, call anystep.train with the same data. Otherwise give --reference or --sources."
    raise UserError(f"This run's data was given in Python, and only its held-out split is in the workdir. {fix}")


def listed(data: Data, class_names: Sequence[str] = (), channels: int = 0) -> Listing:
    """An example is a dict, an (image, label) pair or an image. Without `class_names`, every label is read now."""
    require(isinstance(data, Mapping) or hasattr(data, "__len__"), "data must be a dict of arrays, or have a length.")
    columns = data.values() if isinstance(data, Mapping) else [data]
    lengths = {len(column) if hasattr(column, "__len__") else 0 for column in columns}
    require(len(lengths) == 1 and all(lengths), f"The data must have one length, above 0, and has {sorted(lengths)}.")
    count = lengths.pop()

    def raw(index: int) -> dict[str, Any]:
        found = {key: column[index] for key, column in data.items()} if isinstance(data, Mapping) else data[index]
        require(found is not None, f"Example {index} of the data is None. Give a source that needs no filter.")
        found = dict(zip(("image", "label"), found, strict=False)) if isinstance(found, tuple | list) else found
        found = found if isinstance(found, Mapping) else {"image": found}
        require("image" in found, f"Example {index} of the data has {list(found)[:9]}. It needs image, of {KEYS}.")
        if not index and (others := sorted(map(str, found.keys() - KEYS))):
            unread.update(others)
        return {key: found[key] for key in KEYS if key in found}

    unread: set[str] = set()
    first, names = raw(0), tuple(map(str, class_names))
    require(not unread & {f"{key}s" for key in KEYS}, f"The data has {sorted(unread)}. Its keys are {KEYS}.")
    if unread:
        log.warning("Leaving out the data's %s. Only %s are read.", sorted(unread), KEYS)
    if "label" in first and not names:
        names = _class_names(data["label"] if isinstance(data, Mapping) else [raw(i)["label"] for i in range(count)])
    numbers = {label: number for number, name in enumerate(names) for label in (number, name)}

    def example(index: int) -> dict[str, Any]:
        found = raw(int(index))
        require(found.keys() == first.keys(), f"Example {index} has {list(found)}, and the first {list(first)}.")
        for key in found.keys() & PIXELS:
            found[key] = _checked(np.atleast_3d(np.asarray(found[key])), key, channels)
        if "label" in found:
            label = _labels([found["label"]])[0]
            require(label in numbers, f"The label of example {index}, {label!r}, is not among the class_names.")
            found["label"] = np.int32(numbers[label])
        return found | ({"caption": str(found["caption"])} if "caption" in found else {})

    looked_at = [example(index)["image"] for index in np.unique(np.linspace(0, count - 1, 64, dtype=int))]
    shapes = {image.shape[:2] for image in looked_at}
    return Listing(
        [f"{index:09d}" for index in range(count)],
        example,
        names if "label" in first else (),
        paired="source" in first,
        captioned="caption" in first,
        shape=shapes.pop() if len(shapes) == 1 else None,
    )


def fields_for(listing: Listing, fit: str = "crop") -> dict[str, object]:
    """What the data settles, in place of a config's values for other data."""
    fields: dict[str, object] = {"data.source": SOURCE, "data.layout": "", "data.channels": 0, "data.workers": 0}
    fields |= {"data.image_size": listing.shape} if listing.shape and fit != PATCHES else {}
    return fields | ({"data.degrade": "auto"} if listing.paired else {})


def _labels(column: ArrayLike | Indexable) -> list[Any]:
    labels = np.asarray(column)
    require(labels.size == len(labels), f"A label is one number or name, not of shape {labels.shape[1:]}.")
    return labels.ravel().tolist()


def _class_names(column: Indexable) -> tuple[str, ...]:
    labels = set(_labels(column))
    if all(isinstance(label, str) for label in labels):
        return tuple(sorted(labels))
    whole = all(isinstance(label, int | float) and label >= 0 and label % 1 == 0 for label in labels)
    require(whole, "Labels must be whole numbers from 0, or all names.")
    at_most(limits.CLASSES, "The largest label", max(labels))
    return tuple(map(str, range(int(max(labels)) + 1)))


def _checked(image: np.ndarray, key: str, channels: int) -> np.ndarray:
    *sides, count = image.shape
    last = len(sides) == 2 and (count <= 4 or count == channels or count < min(sides) or sides[0] == sides[1])
    fix = "Put the channels last, or if they are, give their number as data.channels."
    require(last and image.size, f"Each {key} must be [height, width, channels], not {image.shape}. {fix}")
    if image.dtype.name == "bfloat16":
        image = image.astype(np.float32)
    require(image.dtype.name in (*DTYPES, "bool"), f"Each {key} must hold real numbers, not {image.dtype}. Convert it.")
    finite = image.dtype.kind != "f" or np.isfinite(image).all()
    require(finite, f"Each {key} must be free of nan and inf. Fill those with a number, as np.nan_to_num does.")
    return native(image)

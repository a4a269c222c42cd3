"""One split, ready to be read by index, wherever it is stored."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from common.data import Batch, DataSpec
from input_pipeline.chains import Chain, Seeds
from input_pipeline.images import Shape

if TYPE_CHECKING:
    from input_pipeline.patches import Patches

FLIPPED = "flipped_"  # starts the keys of a mirror image's latents, which are not the latents mirrored
PIXELS = ("image", "source")

# (indices, shape, places of random crops [B, 2]) → the rows that could be read, and index → why not, for the rest
Fetch = Callable[[np.ndarray, Shape, np.ndarray], tuple[Batch, dict[int, str]]]


@dataclasses.dataclass(frozen=True)
class Dataset:
    spec: DataSpec
    names: Sequence[str]
    fetch: Fetch
    storage: Literal["memory", "shards", "files"]
    content: Callable[[], Iterable[Any]]  # what the fingerprint digests; it may stat every file
    digests: Callable[[int], list[str]]  # of one example's image and of all of it, as stored
    buckets: dict[Shape, np.ndarray] | None = None  # the indices of each shape
    flip: bool = False
    workers: int = -1  # processes that read; -1 chooses
    degrade: Chain | None = None  # for patches, the links that `fetch` leaves to be run
    settings: str = ""  # the preprocessing
    encoders: dict[str, str] = dataclasses.field(default_factory=dict)
    constants: dict[str, Batch] = dataclasses.field(default_factory=dict)  # what the encoders make of no example
    fetch_flipped: Callable[[np.ndarray, np.ndarray], Batch] | None = None  # (indices, flips), if that saves a copy
    bad_files: Mapping[str, str] = dataclasses.field(default_factory=dict)  # name → why it was left out at the start
    read_through: bool = True  # or else more bad files may come up
    scales: bool = True  # whether `finish` brings measurements from their units to ±1
    notes: tuple[str, ...] = ()  # on how the source was read, for its summary
    turn: bool = False
    recolour: bool = False
    patches: "Patches | None" = None  # with data.fit=patches

    def __len__(self) -> int:
        return len(self.names)

    def name(self, index: int) -> str:
        return self.names[index]

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(ascii((self.spec, self.settings, self.names)).encode())
        if unusual := [x for _, x in self.spec.sides.values() if x.ranges or x.kind == "ids"]:
            digest.update(ascii(unusual).encode())
        for part in self.content():
            digest.update(part.tobytes() if isinstance(part, np.ndarray) else ascii(part).encode())
        return digest.hexdigest()[:16]

    def indices_by_shape(self) -> dict[Shape, np.ndarray]:
        return self.buckets or {(self.spec.height, self.spec.width): np.arange(len(self))}

    def finish(self, batch: Batch, seeds: Seeds = ()) -> Batch:
        """Scales a fetched batch, and makes its sources, each from its seed."""
        if self.scales:
            batch = batch | {key: x.for_batch(batch[key]) for key, (_, x) in self.spec.sides.items() if key in batch}
        if not self.degrade:
            return batch
        image = batch["image"]
        begun = batch["source" if "source" in batch else "image"]
        return {"image": image, "source": self.degrade.enlarged(begun, image.shape[1:3], seeds)}


def orient(batch: Batch, flips: np.ndarray, turns: np.ndarray) -> None:
    """Mirrors the rows `flips` and then gives each its quarter `turns`, in place."""
    kinds = 2 * turns + flips
    for kind in set(kinds.tolist()) - {0}:
        rows = np.flatnonzero(kinds == kind)
        for key in batch.keys() & PIXELS:
            view = np.rot90(batch[key][rows][:, :, :: -1 if kind % 2 else 1], kind // 2, (1, 2))
            turned = np.empty(view.shape, view.dtype)
            for channel in range(view.shape[-1]):  # five times as fast as all channels together
                turned[..., channel] = view[..., channel]
            batch[key][rows] = turned


def recolour(batch: Batch, draws: np.ndarray) -> None:
    """Sorts each 8-bit row's channels by its `draws` [B, 1 + C], and makes a negative of half of them, in place."""
    for key in batch.keys() & PIXELS:
        for image, (sign, *ranks) in zip(batch[key], draws, strict=True):
            image[:] = image.take(np.argsort(ranks), -1) ^ np.uint8(255 * (sign < 0.5))


def stack(examples: Sequence[dict[str, Any]]) -> Batch:
    columns = {key: [example[key] for example in examples] for key in (examples[0] if examples else ())}
    return {key: column if isinstance(column[0], str) else np.stack(column) for key, column in columns.items()}


def unstack(batch: Batch) -> list[dict[str, Any]]:
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def take(batch: Batch, rows: np.ndarray) -> Batch:
    return {
        key: [value[row] for row in rows] if isinstance(value, list) else value[rows] for key, value in batch.items()
    }


def in_memory(spec: DataSpec, names: Sequence[str], rows: Batch, digests: Callable[[int], list[str]]) -> Dataset:
    return Dataset(spec, names, lambda indices, *_: (take(rows, indices), {}), "memory", rows.values, digests)


def digests_of(parts: Mapping[str, bytes]) -> list[str]:
    """Of the image, which stays the same in another class or under another caption, and of everything."""
    each = {key: hashlib.sha256(parts[key]).hexdigest()[:16] for key in sorted(parts)}
    return [each.get("image") or each["latent"], hashlib.sha256(repr(each).encode()).hexdigest()[:16]]

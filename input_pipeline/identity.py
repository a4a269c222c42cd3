"""What a run's data was, by names and contents, so that a copy is the same data and a replacement is not."""

import concurrent.futures
import dataclasses
import gzip
import heapq
import json
import zlib
from collections.abc import Callable, Collection, Iterable

from etils import epath

from common.errors import UserError
from common.storage.files import parse_object, write_atomically
from input_pipeline.dataset import Dataset
from input_pipeline.sources.files import some
from input_pipeline.sources.held_out import name_hash

DIGESTED = 4096  # examples of a split whose contents are read; the rest are known by name

Digests = dict[str, list[str]]  # an example's name → digests of its image and of all of it; none if it was not read


@dataclasses.dataclass(frozen=True)
class Record:
    directory: str  # where a relative data.source starts
    train: Digests
    held_out: Digests
    trained_before: list[str] = dataclasses.field(default_factory=list)  # the images of `train` before it changed

    @classmethod
    def of(cls, train: Dataset, held_out: Dataset, directory: str, earlier: "Record | None") -> "Record":
        if earlier is None:
            return cls(directory, _sampled(train), _sampled(held_out))
        trained = set(earlier.trained_among(held_out, lambda: train))
        unseen = {name: digests for name, digests in _sampled(held_out).items() if name not in trained}
        return cls(directory, _sampled(train), unseen, sorted(earlier._trained_images()))

    @classmethod
    def read(cls, path: epath.Path) -> "Record | None":
        if not path.exists():
            return None
        try:
            return cls(**parse_object(gzip.decompress(path.read_bytes())))
        except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, TypeError):
            raise UserError(f"{path} is damaged. Remove it, and the data is taken as it is now.") from None

    def write(self, path: epath.Path) -> None:
        write_atomically(path, gzip.compress(json.dumps(vars(self)).encode(), 1))

    def changes(self, split: str, dataset: Dataset, kinds: Collection[str] = ("added", "removed", "changed")) -> str:
        """In words; nothing if there are none."""
        then: Digests = getattr(self, split)
        now = _digested_again(dataset, then)
        names = set(dataset.names)
        found = {
            "added": sorted(names - then.keys()),
            "removed": sorted(then.keys() - names),
            "changed": sorted(name for name, digests in now.items() if digests != then[name]),
        }
        return "; ".join(f"{len(found[kind])} {kind} ({some(found[kind], 3)})" for kind in kinds if found[kind])

    def trained_among(self, held_out: Dataset, train: Callable[[], Dataset]) -> list[str]:
        """Examples that were trained on and are held out now, by their contents or by a name that has moved."""
        recorded = _digested_again(held_out, self.held_out)
        new = [name for name in held_out.names if name not in self.held_out]
        new += [name for name, digests in recorded.items() if digests[0] != self.held_out[name][0]]
        unread = {name for name in new if self.train.get(name) == []}
        images, moved = self._trained_images(), unread and unread - set(train().names)
        return sorted(
            name for name, digests in _digests(held_out, new).items() if digests[0] in images or name in moved
        )

    def _trained_images(self) -> set[str]:
        return {digests[0] for digests in self.train.values() if digests} | set(self.trained_before)


def _sampled(dataset: Dataset) -> Digests:
    chosen = heapq.nsmallest(DIGESTED, dataset.names, name_hash)
    return {name: [] for name in dataset.names} | _digests(dataset, chosen)


def _digested_again(dataset: Dataset, recorded: Digests) -> Digests:
    """Today's digests of the examples that were read then."""
    return _digests(dataset, (name for name, digests in recorded.items() if digests))


def _digests(dataset: Dataset, names: Iterable[str]) -> Digests:
    wanted = set(names)
    indices = [index for index, name in enumerate(dataset.names) if name in wanted]
    with concurrent.futures.ThreadPoolExecutor(32) as threads:  # for buckets and network disks
        digests = (threads.map if dataset.storage != "memory" else map)(dataset.digests, indices)
        return {dataset.names[index]: found for index, found in zip(indices, digests, strict=True)}

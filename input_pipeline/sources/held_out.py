"""What is held out: never a file with a copy in training, and never another file because some were added."""

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Hashable, Sequence

from input_pipeline.sources.files import for_each_file, open_binary, size_of, some
from input_pipeline.sources.listing import Listing, Parts

PIECE, PIECES = 4096, 3  # what stands for a larger file


def _sketch(file: str) -> int | None:
    """The same for copies. The pieces avoid the ends, which in uncompressed images are header and border."""
    with contextlib.suppress(OSError), open_binary(file) as stream:
        size = stream.seek(0, 2)
        whole = size <= PIECE * (PIECES + 1)
        digest = hashlib.blake2b(b"%d " % size, digest_size=4)
        for start in [0] if whole else (size * (piece + 1) // (PIECES + 1) for piece in range(PIECES)):
            stream.seek(start)
            digest.update(stream.read(size if whole else PIECE))
        return int.from_bytes(digest.digest(), "big") if size else None
    return None


def _digest(file: str) -> bytes | None:
    with contextlib.suppress(OSError), open_binary(file) as stream:
        digest = hashlib.sha256()
        while block := stream.read(2**20):
            digest.update(block)
        return digest.digest()
    return None


def _copied(held_out: Sequence[str], train: Sequence[str]) -> set[str]:
    """Each test is dearer than the last, and is put only to the files that the last could not tell apart."""
    tests: tuple[Callable[[str], Hashable], ...] = size_of, _sketch, _digest
    for test in tests:
        ours, theirs = for_each_file(test, held_out), for_each_file(test, train)
        shared = set(filter(None, ours)).intersection(theirs)
        held_out = [file for file, result in zip(held_out, ours, strict=True) if result in shared]
        train = [file for file, result in zip(train, theirs, strict=True) if result in shared]
    return set(held_out)


def name_hash(name: str) -> int:
    return zlib.crc32(name.encode(errors="surrogateescape"))


def by_share(parts: Parts, share: float, files: Sequence[str] = ()) -> Parts:
    """An example's side follows from its file's bytes alone, or from its name if it has none.

    By names, a copy that is added could fall on the other side, and then it or its original would have to cross.
    """
    if parts.held_out or len(parts.train) * share < 1:
        return parts
    sketches = for_each_file(_sketch, [files[i] for i in parts.train.values()]) if files else [None] * len(parts.train)
    held_out = {
        name: index
        for (name, index), sketch in zip(parts.train.items(), sketches, strict=True)
        if (name_hash(name) if sketch is None else sketch) < share * 2**32
    }
    train = {name: index for name, index in parts.train.items() if name not in held_out}
    return Parts(train, held_out, parts.notes) if train else parts


def hold_out(listing: Listing, parts: Parts, share: float) -> Parts:
    """The data's own held-out split without its copies of training images, or else a `share` of the examples."""
    if not parts.held_out or not listing.files:
        return by_share(parts, share, listing.files)
    copied = _copied(*([listing.files[index] for index in split.values()] for split in (parts.held_out, parts.train)))
    if not copied:
        return parts
    note = f"Left out {len(copied):,} held-out images that have a copy in training: {some(sorted(copied), 3)}."
    held_out = {name: index for name, index in parts.held_out.items() if listing.files[index] not in copied}
    return Parts(parts.train, held_out, (*parts.notes, note))

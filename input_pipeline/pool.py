"""Patches of more images than fit in memory. A few at a time are held, and each gives many before it makes way.

The patches of a run are numbered through, and so are the visits that images pay to the pool. Which visit a patch comes
from, and which image that is, follow from these numbers and the seed, so a run resumes exactly.
"""

import concurrent.futures
import os
from collections.abc import Callable, Sequence

import numpy as np

from common.data import Batch
from common.errors import UserError
from input_pipeline import bad_files, decoding
from input_pipeline.dataset import stack
from input_pipeline.images import BadFile
from input_pipeline.patches import Example, Patches

FEWEST, MOST = 64, 1024  # images that are held; where that is too much, a random part of each is
COVERED = 4  # times that the patches of a visit add up to a whole image, which is what was decoded


class Pool:
    def __init__(self, patches: Patches, row_of: Callable[[int], int], seed: Sequence[int], workers: int):
        """`row_of` a visit is its example."""
        self._patches, self._row_of, self._seed = patches, row_of, seed
        self._places = min(len(patches.names), max(FEWEST, min(MOST, decoding.KEEP_UP_TO // patches.size)))
        self._share = decoding.KEEP_UP_TO // self._places
        self._per_visit = round(COVERED * max(1, patches.area))
        self._ahead = workers if workers > 0 else min(os.cpu_count() or 1, 4)
        self._threads = concurrent.futures.ThreadPoolExecutor(self._ahead)
        self._visits: dict[int, concurrent.futures.Future[tuple[Example, bad_files.Faults]]] = {}

    def fetch(self, numbers: np.ndarray, places: np.ndarray) -> tuple[Batch, bad_files.Faults]:
        """The patches of these rising `numbers`. Neighbours come from different images."""
        oldest = numbers // self._per_visit
        visits = (oldest + (numbers - oldest) % self._places).tolist()
        coming = oldest[-1].item() + self._places
        for visit in [visit for visit in self._visits if visit < oldest[0]]:
            self._visits.pop(visit).cancel()
        for visit in (*visits, *range(coming, coming + self._ahead)):
            if visit not in self._visits:
                self._visits[visit] = self._threads.submit(self._visit, visit, self._row_of(visit))
        held, spec = [self._visits[visit].result() for visit in visits], self._patches.spec
        cut = zip(held, places.tolist(), strict=True)
        batch = stack([self._patches.cut(example, (spec.height, spec.width), place) for (example, _), place in cut])
        return batch, {row: why for _, bad in held for row, why in bad.items()}

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _visit(self, visit: int, row: int) -> tuple[Example, bad_files.Faults]:
        seed, bad = (*self._seed, visit), bad_files.Faults()
        stand_ins = bad_files.candidates(np.arange(len(self._patches.names)), seed)
        while True:
            try:
                return self._patches.part(row, self._share, np.random.default_rng(seed).random(2).tolist()), bad
            except BadFile as error:
                bad[row] = str(error)
                if (row := next((x.item() for x in stand_ins if x.item() not in bad), -1)) < 0:
                    raise UserError(f"No image can be read any more. {error}") from None

"""What the host remembers between log lines. It is saved with each checkpoint, so a resumed run logs the same."""

import dataclasses

from common.arrays import Scalar

MOST_SKIPS_IN_A_ROW = 10


@dataclasses.dataclass
class Tally:
    totals: dict[str, float] = dataclasses.field(default_factory=dict)
    steps: int = 0  # in `totals`
    skipped: int = 0
    skipped_in_a_row: int = 0

    def add(self, metrics: dict[str, Scalar]) -> None:
        if not metrics.pop("finite"):
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.steps += 1
        self.skipped_in_a_row = 0
        self.totals = {name: self.totals.get(name, 0.0) + float(value) for name, value in metrics.items()}

    @property
    def diverged(self) -> bool:
        return self.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW

    def pop_means(self) -> dict[str, float]:
        means = {name: total / self.steps for name, total in self.totals.items()}
        self.totals, self.steps = {}, 0
        return means | {"skipped_steps": self.skipped}

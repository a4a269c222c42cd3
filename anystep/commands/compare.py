"""`compare`: one table and one plot over runs."""

import sys
from collections.abc import Mapping

import jax

from common.errors import require
from common.reporting.compare import compare
from common.reporting.tables import markdown_table


def run(workdirs: list[str], out: str, overrides: Mapping[str, str]) -> None:
    require(not overrides, "compare reads each run's own config. Leave out the --config flags.")
    if jax.process_index() == 0:
        print(markdown_table(compare(workdirs, out)), file=sys.stderr)

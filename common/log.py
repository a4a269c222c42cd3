"""anystep's own logger. The root logger is the caller's."""

import functools
import logging
from collections.abc import Callable

log = logging.getLogger("anystep")
log.setLevel(logging.INFO)


def log_once(write: Callable[[str], None], message: str, *values: object) -> None:
    """For what each opening of the same data would say again."""
    _write_new(write, message % values)


@functools.cache
def _write_new(write: Callable[[str], None], text: str) -> None:
    write(text)

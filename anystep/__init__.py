"""Image generators that work in one network call and get better with more. `anystep.api` has the calls."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from anystep.api import evaluate, export, load, train

__all__ = ["evaluate", "export", "load", "train"]


def __getattr__(name: str) -> object:
    """JAX is imported late, so that the command line's help answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'anystep' has no attribute {name!r}")
    from anystep import api

    return getattr(api, name)

"""Transition Models (arXiv 2509.04394): one network that jumps between any two times."""

import os
from typing import TYPE_CHECKING

from common.plugins import Plugins

if TYPE_CHECKING:
    from tim.model import Model


def load(workdir: str | os.PathLike[str], plugins: Plugins = (), **fields: object) -> "Model":
    """As `anystep.load`, for this kind of model alone."""
    from tim.model import Model  # here, so that the maths can be imported with JAX alone

    return Model.load(workdir, plugins, **fields)

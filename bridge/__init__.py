"""Diffusion bridges: SDB (arXiv 2410.21553), and the any-step bridge that translates in one network call."""

import os
from typing import TYPE_CHECKING

from common.plugins import Plugins

if TYPE_CHECKING:
    from bridge.model import Model


def load(workdir: str | os.PathLike[str], plugins: Plugins = (), **fields: object) -> "Model":
    """As `anystep.load`, for this kind of model alone."""
    from bridge.model import Model  # here, so that the maths can be imported with JAX alone

    return Model.load(workdir, plugins, **fields)

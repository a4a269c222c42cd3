"""Diffusion bridges: SDB (arXiv 2410.21553), and the any-step bridge that translates in one network call."""

from typing import Any


def load(workdir: Any, **overrides: Any) -> Any:
    """A `bridge.model.Model` from a workdir, an export or `hf://owner/name`. Overrides are config fields."""
    from bridge import model, pipeline  # here, so that the maths can be imported with JAX alone

    return model.Model.load(workdir, pipeline.build, **overrides)

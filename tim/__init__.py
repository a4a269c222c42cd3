"""Transition Models (arXiv 2509.04394): one network that jumps between any two times."""

from typing import Any


def load(workdir: Any, **overrides: Any) -> Any:
    """A `tim.model.Model` from a workdir, an export or `hf://owner/name`. Overrides are config fields."""
    from tim import model, pipeline  # here, so that the maths can be imported with JAX alone

    return model.Model.load(workdir, pipeline.build, **overrides)

"""Transition Models (arXiv 2509.04394): one network that jumps between any two times."""

from typing import Any


def load(workdir: Any, **overrides: Any) -> Any:
    """A `tim.model.Model` from a workdir, an export or `hf://owner/name`. Overrides are config fields."""
    from common import runtime  # here, so that the maths can be imported with JAX alone
    from tim import model, pipeline

    runtime.enable_compilation_cache()
    return model.Model.load(workdir, pipeline.build, **overrides)

"""What a PyTorch file holds: a state dict, or a training checkpoint around one."""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

FLAGS = [argparse.Namespace]  # all that is unpickled besides tensors and plain values


class Checkpoint(dict[str, np.ndarray]):
    """Tensors, with the flags of their training run where the file keeps those."""

    def __init__(self, tensors: Mapping[str, np.ndarray], args: Mapping[str, object]):
        super().__init__(tensors)
        self.args = args


def unwrapped(state: object) -> tuple[Any, Mapping[str, object]]:
    """The weights, averaged if the file has those, and the flags.

    >>> unwrapped({"model": {"w": 1}, "ema": {"w": 2}, "args": argparse.Namespace(vae="mse")})
    ({'w': 2}, {'vae': 'mse'})
    """
    if not isinstance(state, Mapping):
        return state, {}
    args = vars(args) if isinstance(args := state.get("args"), argparse.Namespace) else args
    weights = next((state[key] for key in ("ema", "model") if isinstance(state.get(key), Mapping)), state)
    return weights, args if isinstance(args, Mapping) else {}

"""Your own network: an MLP over the whole image. It serves bridge_digits too, with either method.

anystep --plugins=examples/own_network.py --config=tim_digits --config.network='mlp(width=256)' --workdir=runs/mlp
anystep sample --plugins=examples/own_network.py --workdir=runs/mlp --out=mlp.png --steps=1
anystep evaluate --plugins=examples/own_network.py --workdir=runs/mlp --steps=1,4 --count=1000
anystep export --plugins=examples/own_network.py --workdir=runs/mlp --out=exports/mlp
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from common.arrays import Images, Params, PerRow
from common.networks.layers import relabelled, sinusoids
from common.networks.protocol import Condition, Network, Task
from common.networks.table import NETWORKS


class MLP(Network):
    def __init__(self, task: Task, rngs: nnx.Rngs, width: int = 256, depth: int = 4):
        pixels = math.prod(task.size)
        self.first = nnx.Linear(pixels * task.in_channels + 64, width, rngs=rngs)
        self.labels = nnx.Embed(task.classes + 1, width, rngs=rngs)  # the last is "no label"
        self.blocks = nnx.List(nnx.Linear(width, width, rngs=rngs) for _ in range(depth))
        self.last = nnx.Linear(width, pixels * task.out_channels, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: Images, t: PerRow, r: PerRow, condition: Condition) -> Images:
        times = sinusoids(4 * t, 32), sinusoids(4 * (t - r), 32)
        h = self.first(jnp.concatenate([x.reshape(len(x), -1), *times], -1))
        if condition.label is not None:
            h += self.labels(condition.label)
        for block in self.blocks:
            h += block(nnx.silu(nnx.standardize(h)))
        return self.last(nnx.standardize(h)).reshape(*x.shape[:3], -1)

    def hidden_layers(self) -> list[nnx.Module]:  # Muon trains these, and AdamW the rest
        return list(self.blocks)

    def with_classes(self, params: Params, old_labels: Sequence[int]) -> Params:  # to fine-tune on other classes
        return relabelled(params, old_labels, "labels.embedding", "first.bias")


NETWORKS["mlp"] = MLP

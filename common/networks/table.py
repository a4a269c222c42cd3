"""The networks by name, and any of them as a function of its weights."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from common.arrays import Images, Params, PerRow
from common.choices import Table, choose
from common.errors import require
from common.networks.blueprint import Blueprint
from common.networks.dit import DiT
from common.networks.local import Local
from common.networks.protocol import Condition, Features, Network, Task
from common.networks.unet import UNet

NETWORKS = Table[Network](
    {
        "dit": DiT,
        "dit_tiny": partial(DiT, width=128, depth=4, heads=4),
        "dit_s": partial(DiT, width=384, depth=12, heads=6),
        "dit_b": partial(DiT, width=768, depth=12, heads=12),
        "dit_l": partial(DiT, width=1024, depth=24, heads=16),
        "dit_xl": partial(DiT, width=1152, depth=28, heads=16),
        "unet": UNet,
        "local": Local,
    }
)


def build(choice: str, task: Task, rngs: nnx.Rngs) -> Network:
    network = choose(NETWORKS, choice, "network", task=task, rngs=rngs)
    require(isinstance(network, Network), f"The network {choice} must subclass common.networks.protocol.Network.")
    defined = type(network).__call__ is not Network.__call__ or type(network).with_features is not Network.with_features
    require(defined, f"The network {choice} must define __call__(x, t, r, condition).")
    return network


def as_function(
    blueprint: Blueprint[Network], params: Params, part: str = "", channels: int = 0
) -> Callable[[Images, PerRow, PerRow, Condition], tuple[Images, Features | None]]:
    """`Network.with_features`, with a bridge's source joined to x.

    `part` names a network inside that one, and `channels` counts its outputs if they are not as many as x has.
    """

    def call(x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        joined = x if condition.source is None else jnp.concatenate([x, condition.source], -1)
        network = blueprint.bind(params, None if condition.keys is None else condition.keys[0])
        output, features = (getattr(network, part) if part else network).with_features(joined, t, r, condition)
        message = f"The network gave {output.shape[1:]} for an image of {x.shape[1:]}. Check its channels and stride."
        require(output.shape == (*x.shape[:3], channels or x.shape[3]), message)
        return output.astype(jnp.float32), features

    def row_by_row(x: Images, t: PerRow, r: PerRow, condition: Condition) -> tuple[Images, Features | None]:
        """Flax's dropout takes one key for a batch. With a batch for each row, no mask depends on the other rows."""
        if condition.keys is None:
            return call(x, t, r, condition)
        return jax.tree.map(
            lambda y: y[:, 0], jax.vmap(call)(*jax.tree.map(lambda y: y[:, None], (x, t, r, condition)))
        )

    return row_by_row if blueprint.draws else call

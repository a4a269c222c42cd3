"""From a model of r = t to an any-step one: when a run is a conversion, and where its jumps start."""

import math

import jax.numpy as jnp
from ml_collections import ConfigDict

from common.choices import choose
from common.pretrained.autoencoders import AUTOENCODERS
from common.storage.workdir import Run
from tim.losses import Method
from tim.objectives import OBJECTIVES
from tim.outputs import OUTPUTS, gains

LARGEST_GAIN = 20.0  # of the network's errors, on their way into a one-call image
TOP_ON_PATHS, TOP_ON_DATA = 6.0, 20.0  # for 32 px. On data, a lower top changes more of what the model has learnt.


def trains_jumps(config: ConfigDict) -> bool:
    return choose(OBJECTIVES, config.objective, "objective").diffusion_share < 1


def begins_jumps(config: ConfigDict, parent: ConfigDict) -> bool:
    """Whether a run that starts from the weights of `parent` is the first to train r < t."""
    return trains_jumps(config) and not trains_jumps(parent)


def fitted(run: Run, earlier: Run | None) -> Run:
    """With a number for `top_noise`. `earlier` is the run that is resumed or fine-tuned.

    An error in a prediction of ε reaches the image σ / α times larger, which is 157 at the top of DDPM's schedule. So
    the jumps of such a model start lower, as do those of any discrete schedule, whose own steps are mostly noise.
    """
    config = run.config
    if config.top_noise != "auto":
        return run
    if not earlier or not trains_jumps(config):
        return run.with_fields(top_noise=0.0)
    if trains_jumps(earlier.config):
        return run.with_fields(top_noise=earlier.config.top_noise)
    if gain(config) <= LARGEST_GAIN and not Method.of(config).transport.clock.ticks:
        return run.with_fields(top_noise=0.0)
    # Larger images keep their layout in more noise, and latents have twice the spread of pixels.
    autoencoder = choose(AUTOENCODERS, config.get("autoencoder", "none"), "autoencoder")
    side = math.sqrt(run.data.height * run.data.width) * (2 / autoencoder.stride if autoencoder else 1)
    top = TOP_ON_DATA if config.data.source else TOP_ON_PATHS
    return run.with_fields(top_noise=round(top * max(side / 32, 1), 1))


def gain(config: ConfigDict) -> float:
    """How far the estimate of the image moves with the network's output, at the top of the transport."""
    transport, output = Method.of(config).transport, choose(OUTPUTS, config.output, "output")
    return gains(transport, output, jnp.full(1, transport.clock.high, float))[1].item()

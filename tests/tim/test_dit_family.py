"""DiT's, SiT's and REPA's checkpoints, against their own code's outputs."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tim
from anystep import runs
from anystep.commands import import_weights
from common.errors import UserError
from common.networks.protocol import Condition
from common.storage.torch_files import Checkpoint
from tests import reference
from tim import dit_family, samplers

THEIRS = reference.arrays("dit_family_tiny")
THEIRS["sit"] *= -1  # its velocity is towards the data
PLAIN, ALIGNED = reference.tensors("dit_tiny"), reference.tensors("repa_tiny")  # SiT's tensors are DiT's
STRIPPED = {name: x for name, x in ALIGNED.items() if not name.startswith("projectors.")}
LEGACY = {"module." + name.replace("blocks.1.", "decoder_blocks.0."): x for name, x in ALIGNED.items()}
HEADS = {"network": "dit(heads=2)"}
LABELS = Condition(THEIRS["labels"])


def imported(tensors, name="", config=None, **args):
    config = config and runs.read_config(config, HEADS)
    run, params = dit_family.convert(config, Checkpoint(tensors, args), name, HEADS)
    return runs.build(run), params


@pytest.mark.parametrize(
    ("family", "tensors", "clues"),
    [
        ("dit", PLAIN, {"name": "DiT-XL-2-256x256.pt"}),
        ("dit", PLAIN, {"name": "sit.pt", "model": "DiT-S/2"}),
        ("sit", PLAIN, {"name": "SiT-XL-2-256.pt"}),
        ("sit", PLAIN, {"model": "SiT-S/2", "path_type": "Linear", "prediction": "velocity"}),
        ("sit", PLAIN, {"name": "dit.pt", "config": "sit_released"}),
        ("repa", LEGACY, {"name": "SiT-XL-2-256x256.pt"}),
        ("repa", STRIPPED, {"config": "repa_released"}),
    ],
)
def test_the_network_is_theirs_for_any_r(family, tensors, clues):
    assert dit_family.recognises(tensors)
    pipeline, params = imported(tensors, **clues)
    ours = jax.jit(pipeline.transition(params))(THEIRS["x"], THEIRS["t"], THEIRS["t"] / 3, LABELS)
    np.testing.assert_allclose(ours, THEIRS[family][..., :4], atol=2e-4)
    assert (pipeline.run.data.height, pipeline.classes, pipeline.autoencoder.scaling_factor) == (64, 10, 0.18215)


@pytest.mark.parametrize(("family", "tensors", "sampler"), [("dit", PLAIN, "ddim"), ("repa", ALIGNED, "euler")])
def test_the_samples_are_theirs(family, tensors, sampler):
    pipeline, params = imported(tensors, family)
    f, keys = samplers.conditioned(pipeline.transition(params), LABELS), jax.random.split(jax.random.key(0), 3)
    ours = jax.jit(lambda x: samplers.sample(samplers.SAMPLERS[sampler](), pipeline.method.transport, f, x, keys, 4))
    assert reference.error(ours(THEIRS["x"]), THEIRS[f"{family}_{sampler}_4"]) < 1e-4


@pytest.mark.parametrize(
    ("tensors", "clues", "words"),
    [
        (PLAIN, {"name": "0400000.pt"}, "--config=dit_released or --config=sit_released"),
        (STRIPPED, {"name": "SiT-XL-2.pt"}, "--config=repa_released"),
        (PLAIN, {"config": "tim_folder"}, "config is not for"),
        (ALIGNED, {"config": "dit_released"}, "Use --config=repa_released"),
        (PLAIN, {"path_type": "GVP"}, "path_type=GVP"),
        (PLAIN, {"path_type": "Linear", "prediction": "score"}, "prediction=score"),
        (ALIGNED | {"blocks.0.attn.q_norm.weight": np.ones(16)}, {}, "qk_norm"),
        (ALIGNED | {"blocks.0.ls1.gamma": np.ones(32)}, {}, "blocks.0.ls1.gamma"),
    ],
)
def test_nothing_is_guessed(tensors, clues, words):
    with pytest.raises(UserError, match=words):
        imported(tensors, **clues)


def test_a_training_checkpoint_imports_its_average(tmp_path):
    torch = pytest.importorskip("torch")
    ema = {name: torch.tensor(x) for name, x in PLAIN.items()}
    args = argparse.Namespace(model="SiT-S/2", path_type="Linear", vae="mse", num_classes=10)
    torch.save({"model": {name: 0 * x for name, x in ema.items()}, "ema": ema, "args": args}, file := tmp_path / "1.pt")
    with pytest.raises(UserError, match="heads=N"):
        import_weights.run(None, str(file), str(tmp_path / "sit"), {})
    import_weights.run(None, str(file), str(tmp_path / "sit"), HEADS)
    model = tim.load(tmp_path / "sit")
    assert "ft-mse" in model.run.config.autoencoder
    np.testing.assert_allclose(
        model.pipeline.transition(model.params)(THEIRS["x"], THEIRS["t"], THEIRS["t"], LABELS), THEIRS["sit"], atol=2e-4
    )
    assert model.pipeline.blueprint.bind(model.params).places(6, 2).shape == (12, 32)
    assert "places.table" not in model.pipeline.blueprint.trainable


def test_a_dit_can_ignore_the_interval():
    pipeline, params = imported(PLAIN, "sit")
    params = params | {"interval.second.kernel": jnp.asarray(reference.seeded_tensor("kernel", (32, 32)))}
    f = jax.jit(lambda params, r: pipeline.transition(params)(THEIRS["x"], THEIRS["t"], r, LABELS))
    assert reference.error(f(params, 0 * THEIRS["t"]), still := f(params, THEIRS["t"])) > 1e-2
    assert reference.error(f(pipeline.blueprint.abstract.ignoring_interval(params), 0 * THEIRS["t"]), still) < 1e-5

"""Latents, REPA, text and model guidance, with the publishers' real weights where they can be had."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import tim
from anystep.runs import read_config
from common.data import DataSpec
from common.networks.protocol import Condition
from common.pipeline import Context
from common.storage.workdir import Run
from tests import runs
from tim.derivatives import Rows
from tim.pipeline import TimPipeline

T5 = "transformers('google-t5/t5-small', length=8)"


def pipeline_and_weights(**fields):
    config = read_config("tim_digits", {"network": runs.DIT} | fields)
    pipeline, random = TimPipeline(Run(config, DataSpec(8, 8, 1, ("a", "b")))), np.random.default_rng(0)
    return pipeline, {
        name: 0.2 * random.standard_normal(x.shape, np.float32) for name, x in pipeline.blueprint.shapes.items()
    }


def test_latents_are_not_bounded():
    x, t = jnp.zeros((1, 4)), jnp.ones(1)
    for autoencoder, landing in ("none", 1.05), ("sd_vae", 1000):
        pipeline = pipeline_and_weights(autoencoder=autoencoder)[0]
        np.testing.assert_allclose(-pipeline.output(pipeline.method.transport, x + 1000, x, t), landing, rtol=1e-5)


@pytest.mark.parametrize("positions", [False, True])
def test_only_positions_tell_the_tokens_of_a_blank_image_apart(positions):
    pipeline, weights = pipeline_and_weights(network=f"dit(width=16, depth=1, heads=2, patch=4, positions={positions})")
    f = jax.jit(
        lambda weights, x: pipeline.transition(weights)(x, jnp.ones(1), jnp.zeros(1), Condition(jnp.zeros(1, int)))
    )
    output = f(weights, jnp.zeros((1, 8, 12, 1)))
    assert np.allclose(output[0, :4, :4], output[0, 4:, 8:], atol=1e-5) != positions


def test_model_guidance_is_eq_49():
    pipeline, ema = pipeline_and_weights(model_guidance="ema(scale=1.75, start=5)")
    t, labels, null = jnp.array([0.2, 0.5, 0.9]), Condition(jnp.array([0, 1, 1])), Condition(jnp.full(3, 2))
    rows = Rows(*jax.random.normal(jax.random.key(0), (2, 3, 8, 8, 1)), t, t / 2, labels)
    guidance = jax.jit(
        lambda ema: pipeline.model_guidance.shift(pipeline.method.transport, pipeline.transition(ema), null, rows)
    )(ema)
    f = jax.jit(lambda ema, labels: pipeline.transition(ema)((rows.x + rows.noise) / 2, t, t, labels))
    assert not guidance[::2].any()
    np.testing.assert_allclose(guidance[1], 0.75 * (f(ema, labels) - f(ema, null))[1], atol=1e-5)


def test_model_guidance_begins_at_its_step(anystep, tmp_path):
    for name, guidance in ("plain", "none"), ("guided", "ema(start=5, low=0.0, high=1.0)"):
        fields = {"model_guidance": guidance, "steps": 6, "learning_rate": 0.05, "precision": "float32"}
        assert anystep(*runs.flags("tim_digits", tmp_path / name, **fields)) == 0
    same = np.isclose(runs.losses(tmp_path / "plain"), runs.losses(tmp_path / "guided"), rtol=1e-5)
    assert same.tolist() == [True] * 5 + [False]


@pytest.mark.parametrize(("share", "trained"), [(0.0, [True, False, False]), (0.5, [True, False, True])])
def test_dropped_labels_train_the_last_embedding(share, trained):
    pipeline, params = pipeline_and_weights(condition_dropout=share, objective="diffusion")
    batch = {"image": np.zeros((16, 8, 8, 1), np.uint8), "label": np.zeros(16, np.int32)}
    keys, loss = jax.random.split(jax.random.key(0), 16), pipeline.loss

    def of_table(table):
        return loss(params | {"labels.embedding": table}, batch, keys, Context(0, params, {}))[0]

    assert jax.jit(jax.grad(of_table))(params["labels.embedding"]).any(-1).tolist() == trained


def save_noise(path, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(len(str(path))).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)


def test_prepared_latents_train_as_those_encoded_on_the_fly(anystep, tmp_path):
    for name in "a/0", "a/11", "b/222":
        save_noise(tmp_path / "data" / f"{name}.png", (32, 32))
    fields = {"data__image_size": 32, "data__flip": False, "data__held_out_share": 0, "precision": "float32"}
    fields |= {"autoencoder": "sd_vae", "repa": "dinov2('facebook/dinov2-small')", "repa_hidden": 8, "batch_size": 4}
    originals = runs.flags("tim_folder", tmp_path / "direct", data__source=tmp_path / "data", **fields)
    assert anystep("prepare", originals[0], *originals[2:], f"--out={tmp_path}/shards") == 0
    assert anystep(*originals) == 0
    assert anystep(*runs.flags("tim_folder", tmp_path / "run", data__source=tmp_path / "shards", **fields)) == 0
    for name in "loss", "repa":
        np.testing.assert_allclose(
            runs.losses(tmp_path / "run", name), runs.losses(tmp_path / "direct", name), rtol=2e-3
        )
    assert tim.load(tmp_path / "run").sample(["a"], steps=1).shape == (1, 32, 32, 3)
    fields["autoencoder"] = "none"
    assert anystep(*runs.flags("tim_folder", tmp_path / "bad", data__source=tmp_path / "shards", **fields)) == 2


def test_text_to_image_in_buckets(anystep, tmp_path, monkeypatch):
    for name, size in {"red": (20, 20), "a tall tree": (40, 20), "sky": (16, 16)}.items():
        save_noise(tmp_path / "data" / f"{name}.png", size)
        (tmp_path / "data" / f"{name}.txt").write_text(name)
    fields = {"data__image_size": 8, "data__buckets": "((8, 8), (16, 8))", "data__held_out_share": 0}
    fields |= {"text_encoder": T5, "time_shift_base": 8, "model_guidance": "ema(start=2)", "batch_size": 4}
    originals = runs.flags("tim_folder", "", data__source=tmp_path / "data", **fields)
    assert anystep("prepare", originals[0], *originals[2:], f"--out={tmp_path}/shards") == 0
    with monkeypatch.context() as patch:  # prepared data needs no text encoder, for its previews either
        patch.delattr("common.pretrained.text._load")
        previews = {"data__source": tmp_path / "shards", "sample_every": 4, "sample_steps": 1}
        assert anystep(*runs.flags("tim_folder", tmp_path / "run", **fields, **previews)) == 0

    (tmp_path / "prompts.txt").write_text("\ufeffred\r\n\r\na tall tree\r\n")
    sample = "sample", f"--workdir={tmp_path}/run", f"--out={tmp_path}/x.npz"
    assert anystep(*sample) == 2
    assert anystep(*sample, f"--prompts={tmp_path}/prompts.txt", "--size=8x24", "--guidance=2") == 0
    assert np.load(tmp_path / "x.npz")["arr_0"].shape == (2, 8, 24, 3)

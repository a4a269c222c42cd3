import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from common.choices import choose
from common.data import to_float
from common.errors import UserError
from common.evaluation.features import FEATURES, FeatureNetwork, default_features, pixels


def embed(network, images):
    return np.concatenate([outputs["features"] for outputs in network.embed(images)])


def test_a_short_last_batch_does_not_compile_again(noise):
    traced = []

    def apply(_, images):
        traced.append(images.shape)
        return {"features": images[:, 0, 0]}

    images = noise(70, 2, 2, 3)
    np.testing.assert_array_equal(embed(FeatureNetwork("corner", "", lambda: (apply, {})), images), images[:, 0, 0])
    assert len(traced) == 1


def test_batches_are_split_over_devices(request):
    program = """
import jax, numpy as np
from common.evaluation.features import FeatureNetwork
def apply(params, images):
    jax.debug.inspect_array_sharding(images, callback=lambda sharding: print(sharding.shard_shape(images.shape)))
    return {"features": images[:, 0, 0] * params["gain"]}
network = FeatureNetwork("corner", "", lambda: (apply, {"gain": np.float32(2)}), device_batch=2)
print([out["features"].ravel().tolist() for out in network.embed(np.arange(9, dtype="u1").reshape(9, 1, 1, 1))])
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=request.config.rootpath)
    assert output.decode().splitlines() == ["(2, 1, 1, 1)", str([[2.0 * i for i in range(8)], [16.0]])]


def test_pixels_are_flattened_up_to_a_limit(noise):
    images = noise(3, 64, 64, 1)
    np.testing.assert_allclose(embed(pixels(), images), to_float(images).reshape(3, -1), atol=1e-6)
    with pytest.raises(UserError, match="at most 4096 values"):
        embed(pixels(), noise(1, 64, 64, 3))


def test_dinov2_gives_the_class_token_of_grey_images(noise, tmp_path):
    import transformers

    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=224)
    theirs = transformers.Dinov2Model(config).eval()
    theirs.save_pretrained(tmp_path)
    images = noise(2, 224, 224, 1)
    normalised = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = theirs(torch.tensor(normalised).float().permute(0, 3, 1, 2)).pooler_output.detach().numpy()
    network = choose(FEATURES, f"dinov2(name={str(tmp_path)!r})", "features")
    np.testing.assert_allclose(embed(network, images), expected, atol=1e-4)


def test_only_tiny_images_default_to_pixels():
    assert [default_features(*shape) for shape in ((8, 8, 1), (28, 28, 1), (32, 32, 3))] == ["pixels"] * 2 + [
        "inception"
    ]

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from skimage import data

from common.choices import choose
from common.errors import UserError
from common.pretrained import hub
from common.pretrained.dinov2 import PATCH_ENCODERS, dinov2

NAME = "facebook/dinov2-small"
PHOTO = data.astronaut()[::2, 64:448:2].astype(np.float32) / 127.5 - 1


@pytest.fixture(scope="module")
def small():
    model = dinov2(NAME)
    return model, model.load()


def reference(image, height, width):
    planes = [Image.fromarray(plane).resize((width, height), Image.BICUBIC) for plane in image.transpose(2, 0, 1)]
    pixels = ((np.stack(planes, -1).clip(-1, 1) + 1) / 2 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        return transformers.Dinov2Model.from_pretrained(NAME)(torch.tensor(pixels).float().permute(2, 0, 1)[None])


def test_patch_features_match_transformers_on_a_grid_that_is_not_square(small):
    model, params = small
    features = jax.jit(model.patch_features, static_argnums=(2, 3))
    expected = reference(PHOTO, 5 * 14, 3 * 14).last_hidden_state[:, 1:].numpy()
    np.testing.assert_allclose(features(params, PHOTO[None], (5, 3)), expected, atol=1e-3)
    rounded = features(params, PHOTO[None], (5, 3), jnp.bfloat16)
    assert rounded.dtype == jnp.float32
    assert np.linalg.norm(rounded - expected) < 0.05 * np.linalg.norm(expected)


def test_image_features_of_a_grey_image_match_transformers(small):
    model, params = small
    grey = PHOTO[..., :1]
    expected = reference(grey.repeat(3, -1), 224, 224).pooler_output
    np.testing.assert_allclose(jax.jit(model.image_features)(params, grey[None]), expected, atol=1e-3)


def test_the_default_needs_no_download_and_is_the_published_architecture(monkeypatch):
    folder = str(hub.fetch("facebook/dinov2-base", "config.json").parent)
    published = vars(dinov2(folder)) | {"name": "facebook/dinov2-base"}
    monkeypatch.delattr(hub, "fetch")
    assert vars(choose(PATCH_ENCODERS, "dinov2", "repa")) == published
    assert choose(PATCH_ENCODERS, "none", "repa") is None


def test_another_kind_of_model_is_refused():
    with pytest.raises(UserError, match="kind t5"):
        dinov2("google-t5/t5-small")

import json

import diffusers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from skimage import data

from common.choices import choose
from common.errors import UserError
from common.pretrained import dc_ae, hub
from common.pretrained.autoencoders import AUTOENCODERS

PHOTO = data.astronaut()[None, :256:4, 128:320:4].astype(np.float32) / 127.5 - 1  # 64 × 48
SANA = {"downsample_block_type": "Conv", "upsample_block_type": "interpolate"}


def autoencoder(text):
    return choose(AUTOENCODERS, text, "autoencoder")


def nchw(x):
    return torch.tensor(np.array(x)).permute(0, 3, 1, 2)


def nhwc(x):
    return x.detach().permute(0, 2, 3, 1).numpy()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def save_with_random_weights(model, folder):
    """Norms start as ones and zeros, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    return model.eval()


def check_sd_vae(model, reference, images):
    scale, posterior = reference.config.scaling_factor, reference.encode(nchw(images)).latent_dist
    mean, std = jax.jit(model.encode)(model.load_encoder(), images)
    np.testing.assert_allclose(mean, nhwc(posterior.mean) * scale, atol=1e-3)
    np.testing.assert_allclose(std, nhwc(posterior.std) * scale, rtol=2e-3)
    decoded = jax.jit(model.decode)(model.load_decoder(), mean)
    np.testing.assert_allclose(decoded, nhwc(reference.decode(posterior.mean).sample), atol=1e-3)


def test_sd_vae_matches_diffusers_on_its_real_weights():
    model = autoencoder("sd_vae")
    assert (model.stride, model.channels) == (8, 4)
    check_sd_vae(model, diffusers.AutoencoderKL.from_pretrained(model.name), PHOTO)


def test_sd_vae_reads_a_folder_with_todays_tensor_names(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    reference = diffusers.AutoencoderKL(**blocks, block_out_channels=[8, 16], norm_num_groups=4, scaling_factor=0.5)
    save_with_random_weights(reference, tmp_path)
    check_sd_vae(autoencoder(f"sd_vae('{tmp_path}')"), reference, PHOTO[:, :16, :8])


@pytest.fixture(scope="module")
def small_dc_ae(tmp_path_factory):
    torch.manual_seed(0)
    half = {
        "block_types": ["ResBlock", "ResBlock", "EfficientViTBlock"],
        "block_out_channels": [8, 16, 16],
        "layers_per_block": [1, 2, 1],
        "qkv_multiscales": [[], [], [5]],
    }
    config = {f"{name}_{key}": value for name in ("encoder", "decoder") for key, value in half.items()}
    reference = diffusers.AutoencoderDC(**config, **SANA, latent_channels=4, attention_head_dim=8, scaling_factor=0.4)
    folder = tmp_path_factory.mktemp("dc_ae")
    return folder, save_with_random_weights(reference, folder)


@pytest.mark.parametrize("size", [(64, 48), (8, 12)])  # diffusers has another formula for few tokens
def test_dc_ae_matches_diffusers_on_random_weights(small_dc_ae, size):
    folder, reference = small_dc_ae
    model, images = autoencoder(f"dc_ae('{folder}')"), PHOTO[:, : size[0], : size[1]]
    images = np.concatenate([images, -images])
    latents = reference.encode(nchw(images)).latent
    mean, std = jax.jit(model.encode)(model.load_encoder(), images)
    assert std is None
    np.testing.assert_allclose(mean, nhwc(latents) * 0.4, atol=1e-4)
    decoded = jax.jit(model.decode)(model.load_decoder(), mean)
    np.testing.assert_allclose(decoded, nhwc(reference.decode(latents).sample), atol=1e-3)


def test_tiles_and_bfloat16_stay_close_to_the_whole_grey_image_in_float32(small_dc_ae):
    folder, reference = small_dc_ae
    model, grey = autoencoder(f"dc_ae('{folder}', tile=96)"), data.camera()[None, ::4, ::4, None] / np.float32(255)
    latents = reference.encode(nchw(grey.repeat(3, -1))).latent
    mean, _ = jax.jit(model.encode, static_argnums=2)(model.load_encoder(), grey, jnp.bfloat16)
    decoded = jax.jit(model.decode, static_argnums=2)(model.load_decoder(), nhwc(latents) * 0.4, jnp.bfloat16)
    assert mean.dtype == decoded.dtype == jnp.float32
    assert relative_error(mean, nhwc(latents) * 0.4) < 0.15
    assert relative_error(decoded, nhwc(reference.decode(latents).sample)) < 0.15


def test_memory_beyond_the_result_does_not_grow_with_the_image(small_dc_ae):
    model = autoencoder(f"dc_ae('{small_dc_ae[0]}', tile=256)")
    latents = jax.ShapeDtypeStruct((1, 1024, 1024, 4), jnp.float32)
    memory = jax.jit(model.decode).lower(model.decoder_shapes, latents).compile().memory_analysis()
    assert memory.output_size_in_bytes == 4096 * 4096 * 3 * 4
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes / 2  # untiled, one activation is 8/3 of it


def test_the_default_dc_ae_needs_no_download_and_takes_every_tensor_of_diffusers_model(monkeypatch):
    with torch.device("meta"):
        state = diffusers.AutoencoderDC(**dc_ae.DEFAULT_CONFIG, **SANA).state_dict()
    monkeypatch.delattr(hub, "fetch")
    monkeypatch.setattr(np, "ascontiguousarray", lambda tensor, dtype: tensor)  # so that no weight is allocated
    tensors = {name: np.broadcast_to(np.float32(0), tensor.shape) for name, tensor in state.items()}
    model = autoencoder("dc_ae")
    encoder = dc_ae.convert(model.encoder_shapes, tensors, "encoder")
    decoder = dc_ae.convert(model.decoder_shapes, tensors, "decoder")
    assert len(encoder) + len(decoder) == len(state)
    assert (model.stride, model.channels) == (32, 32)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UserError, match="multiples of 8"):
        autoencoder("sd_vae").encode({}, PHOTO[:, :60])
    with pytest.raises(UserError, match="kind AutoencoderKL"):
        autoencoder("dc_ae('stabilityai/sd-vae-ft-ema')")
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "AutoencoderKL", "shift_factor": 0.1}))
    with pytest.raises(UserError, match="shift_factor=0.1"):
        autoencoder(f"sd_vae('{tmp_path}')")

"""Imports of diffusers' models, against diffusers itself on seeded weights."""

import json
import shutil

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch

import tim
from tests.reference import error, seeded_tensor

WEIGHTS = "diffusion_pytorch_model.safetensors"
UNET, SCHEDULER = "unet/config.json", "scheduler/scheduler_config.json"
TINY = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
TINY |= {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
LEAST = {"block_out_channels": (8,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
LEAST |= {"mid_block_type": None}
VARIANTS = {
    "ddpm": {"attention_head_dim": None, "downsample_padding": 0, "flip_sin_to_cos": False, "freq_shift": 1}
    | {"norm_eps": 1e-2, "center_input_sample": True, "sample_size": (8, 12)},
    "adm": {"resnet_time_scale_shift": "scale_shift", "downsample_type": "resnet", "upsample_type": "resnet"}
    | {"down_block_types": ("AttnDownBlock2D", "DownBlock2D"), "num_class_embeds": 3, "out_channels": 6},
    "mixed": {"block_out_channels": (8, 12, 8), "add_attention": False, "time_embedding_dim": 20}
    | {"down_block_types": ("ResnetDownsampleBlock2D", "DownBlock2D", "DownBlock2D"), "upsample_type": "resnet"}
    | {"up_block_types": ("UpBlock2D", "ResnetUpsampleBlock2D", "UpBlock2D"), "in_channels": 1, "out_channels": 1},
    "groups": LEAST | {"mid_block_type": "UNetMidBlock2D", "attn_norm_num_groups": 2, "layers_per_block": 2},
}


def saved(folder, settings, scheduler=None, **saving):
    unet = diffusers.UNet2DModel(**TINY | settings).eval().requires_grad_(False)
    unet.load_state_dict({name: torch.tensor(seeded_tensor(name, x.shape)) for name, x in unet.state_dict().items()})
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(**scheduler or {})).save_pretrained(folder, **saving)
    return unet


def called(unet, x, index, labels=None):
    return unet(torch.tensor(x).permute(0, 3, 1, 2), index, labels).sample.permute(0, 2, 3, 1)[..., : x.shape[-1]]


def noise_for(model):
    data = model.run.data
    return np.random.default_rng(0).standard_normal((3, data.height, data.width, data.channels), np.float32)


@pytest.fixture
def imported(anystep, tmp_path):
    def run(weights, *flags):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        assert anystep("import", f"--weights={weights}", f"--workdir={tmp_path / 'run'}", *flags) == 0
        return tim.load(tmp_path / "run")

    return run


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_import_computes_what_diffusers_does_for_any_r(variant, imported, tmp_path):
    unet = saved(tmp_path / "theirs", VARIANTS[variant])
    model = imported(tmp_path / "theirs")
    x, labels = noise_for(model), [2, 0, 1] if unet.config.num_class_embeds else None
    theirs = called(unet, x, torch.tensor([999, 499, 0]), labels and torch.tensor(labels))
    assert error(model.predict(x, np.array([1, 0.5, 0.001]), np.array([0, 0.3, 0.001]), labels), theirs) < 1e-4
    assert model.run.config.sampler.startswith("multistep") and not model.run.guidable


@pytest.mark.parametrize(
    "scheduler",
    [
        {},
        {"beta_schedule": "squaredcos_cap_v2", "prediction_type": "sample", "num_train_timesteps": 250},
        {"beta_schedule": "scaled_linear", "prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    ],
)
def test_ddim_gives_the_images_of_diffusers(scheduler, imported, tmp_path):
    scheduler = scheduler | {"beta_end": 0.005}  # so that σ is well below 1 at the start
    unet = saved(tmp_path / "theirs", LEAST, scheduler)
    model = imported(tmp_path / "theirs")
    ddim = diffusers.DDIMScheduler(timestep_spacing="trailing", clip_sample=False, **scheduler)
    for steps in 1, 7, 16:
        ddim.set_timesteps(steps)
        x = torch.tensor(noise_for(model))
        for index in ddim.timesteps:
            x = ddim.step(called(unet, x.numpy(), index), index, x).prev_sample
        ours = model.sample(noise=noise_for(model), steps=steps, sampler="ddim")
        np.testing.assert_allclose(ours, x.clip(-1, 1), atol=1e-2)


def test_every_layout_gives_the_same_weights(imported, tmp_path):
    unet = saved(tmp_path / "new", {})
    expected = imported(tmp_path / "new" / "unet").params
    saved(tmp_path / "bin", {}, safe_serialization=False)
    flat, old = tmp_path / "flat", {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    for part in "unet", "scheduler":
        shutil.copytree(tmp_path / "new" / part, flat, dirs_exist_ok=True, ignore=lambda *_: [WEIGHTS])
    tensors = {name: x.half() for name, x in unet.state_dict().items()}
    for new_name, old_name in old.items():
        tensors = {name.replace(new_name, old_name): x for name, x in tensors.items()}
    safetensors.torch.save_file(tensors, flat / "diffusion_pytorch_model.fp16.safetensors")
    for folder in tmp_path / "bin", flat:
        for name, value in imported(folder).params.items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-3, atol=1e-6)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("theirs"), {})
    return folder


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        (UNET, {"time_embedding_type": "fourier"}, "fourier"),
        (UNET, {"down_block_types": ["SkipDownBlock2D", "AttnDownBlock2D"]}, "SkipDownBlock2D"),
        (UNET, {"act_fn": "mish"}, "mish"),
        (UNET, {"class_embed_type": "identity"}, "class_embed_type"),
        (UNET, {"mid_block_scale_factor": 2}, "mid_block_scale_factor"),
        (UNET, {"novelty": 1}, "novelty"),
        (UNET, {"_class_name": "UNet2DConditionModel"}, "UNet2DConditionModel"),
        (UNET, {"in_channels": 6}, "in_channels=6"),
        (UNET, {"attention_head_dim": 5}, "attention_head_dim"),
        (UNET, {"block_out_channels": 8}, "block_out_channels"),
        (UNET, {"sample_size": None}, "data.image_size"),
        (UNET, {"layers_per_block": 2}, "lack tensor"),
        (SCHEDULER, {"trained_betas": [0.1, 0.2]}, "trained_betas"),
        (SCHEDULER, {"_class_name": "ScoreSdeVeScheduler"}, "ScoreSdeVeScheduler"),
        (SCHEDULER, {"_class_name": "EDMEulerScheduler"}, "EDMEulerScheduler"),
        (SCHEDULER, {"_class_name": "CMStochasticIterativeScheduler"}, "CMStochasticIterativeScheduler"),
        (SCHEDULER, {"beta_schedule": "laplace"}, "laplace"),
        (SCHEDULER, {"prediction_type": "flow_prediction"}, "flow_prediction"),
        (SCHEDULER, None, "no scheduler_config.json"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "VQModel"),
        (f"unet/{WEIGHTS}", None, WEIGHTS),
    ],
)
def test_what_would_be_computed_wrongly_is_refused_by_name(file, change, named, pipeline, anystep, tmp_path, capsys):
    path = shutil.copytree(pipeline, tmp_path / "theirs") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change)) if change else path.unlink()
    assert anystep("import", f"--weights={tmp_path / 'theirs'}", f"--workdir={tmp_path / 'run'}") == 2
    assert named in capsys.readouterr().err.splitlines()[-1] and not (tmp_path / "run" / "config.json").exists()


def test_flags_set_fields_with_no_config(pipeline, imported, anystep, tmp_path, capsys):
    run = imported(pipeline, "--config.sampler=ddim", "--config.data.image_size=16").run
    assert (run.config.sampler, run.data.height) == ("ddim", 16)
    assert anystep("import", f"--weights={pipeline}", f"--workdir={tmp_path}/a", "--config.network=unet") == 2
    assert anystep("import", f"--weights={pipeline}/unet/{WEIGHTS}", f"--workdir={tmp_path}/a") == 2
    assert "Give its folder" in capsys.readouterr().err

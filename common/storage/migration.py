"""Format version 1 → 2, in memory. Version 1 left out the arguments that had their defaults, so those are kept here.

Nothing in this file may follow today's defaults.
"""

import contextlib
from typing import Any

from common.choices import Choice, parse
from common.errors import UserError
from common.log import log, log_once
from configs.base import FIELDS

_ADDED = {
    "tim": {"autoencoder_precision": "float32", "paths": "none"},
    "bridge": {"detail_network": "local(channels=32, blocks=2, patch=4)"},
}
_AUGMENTATION = {"turn": False, "recolour": False}
_UNIT_CLOCK = {"mean": -0.4, "std": 1.0}
_OBJECTIVE = {
    **{"diffusion_share": 0.5, "consistency_share": 0.1, "cosine_weight": 1.0, "adaptive_power": 1.0},
    **{"adaptive_offset": 1e-5, "model_tangent": False, "segments": 0, "hop": 0.0, "halve": False, "fade": 0.0},
    "jump_sampler": "deterministic",
}
_IMPROVED = {"diffusion_share": 0.75, "model_tangent": True, "fade": 0.25, "jump_sampler": "overshoot"}
_DIT: dict[str, Any] = {"patch": 2, "rank": 0, "official_rope": False, "channels": 0, "text_width": 0}
_DIT |= {"positions": False, "original": False, "grid": 0, "mlp_width": 0, "interval_scale": 1.0}
_DITS = {"": (None,) * 3, "_tiny": (128, 4, 4), "_s": (384, 12, 6), "_b": (768, 12, 12), "_l": (1024, 24, 16)}
_DITS |= {"_xl": (1152, 28, 16)}
_UNET = {"channels": 64, "multipliers": (1, 2, 2), "blocks": 2, "attention_levels": (), "head_width": 64, "groups": 32}
_UNET |= {"interval_scale": 1.0, "additive": False, "conv_down": (), "conv_up": (), "down_padding": 1}
_UNET |= {"middle": "attention", "epsilon": 1e-5, "embedding_width": 0, "frequency_shift": 0.0, "centre_input": False}
_STATISTICS = {"target_std": 0.5, "source_std": 0.5, "covariance": 0.125, "time_scale": 0.25}
_DINOV2 = {"name": "facebook/dinov2-base"}
_DATA_RULES = {"rules": 1, "condition": "auto", "splits": "auto"}  # see input_pipeline/sources/migration.py
_PIXEL_FIELDS = {"pixels": "auto", "source_pixels": "auto", "value_range": (), "source_value_range": ()}
_EIGHT_BITS = {"kind": "eight_bit", "dtype": "uint8", "format": "png", "planar": False, "alpha": False}
_SHARED = {"greyscale": "luminance", "masked_centre": "unmasked"}  # by data.degrade
_SOURCES: dict[str, dict[str, Any]] = {
    "tfds": {"name": None, "data_dir": ""},
    "pairs": {"sources": None, "targets": None},
    "side_by_side": {"folder": None, "direction": "left_to_right"},
}

# A field → its choices → their arguments in order, with None for those that had no default
_DEFAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "transport": {
        **dict.fromkeys(["ot_fm", "tim", *(f"option_{number}" for number in range(1, 7))], _UNIT_CLOCK),
        "trigflow": {"mean": -1.0, "std": 1.6, "sigma_data": 0.5},
        "edm": {"mean": -1.2, "std": 1.2, "sigma_data": 0.5},
        "vp": {"beta_d": 19.9, "beta_min": 0.1, "time_scale": 999.0},
        "ve": {"sigma_min": 0.02, "sigma_max": 100.0},
    },
    "output": dict.fromkeys(["image", "bounded"], {"floor": 0.05}),
    "objective": {
        "transition": _OBJECTIVE,
        "improved": _OBJECTIVE | _IMPROVED,
        "diffusion": _OBJECTIVE | {"diffusion_share": 1.0, "consistency_share": 0.0},
        "consistency": _OBJECTIVE | {"diffusion_share": 0.0, "consistency_share": 1.0},
        "meanflow": _OBJECTIVE | {"diffusion_share": 0.75, "consistency_share": 0.0, "cosine_weight": 0.0},
        "ctm": _OBJECTIVE | {"hop": 0.05},
        "pcm": _OBJECTIVE | {"consistency_share": 0.0, "hop": 0.05, "segments": 4},
        "shortcut": _OBJECTIVE | {"halve": True},
    },
    "derivative": {"dde": {"epsilon": 0.005}},
    "weighting": dict.fromkeys(
        ["reciprocal", "soft_min_snr", "sqrt", "square", "uniform"], {"warp": "tan", "sigma_data": 1.0}
    ),
    "network": {
        "unet": _UNET,
        **{f"dit{name}": {"width": x[0], "depth": x[1], "heads": x[2]} | _DIT for name, x in _DITS.items()},
    },
    "path": {
        "linear": {"gamma_max": 0.125, "k": 1.0},
        "ddbm_ve": {"sigma_max": 80.0},
        "ddbm_vp": {"beta_d": 2.0, "beta_min": 0.1},
        "i2sb": {"beta_min": 0.1, "beta_max": 1.0},
        "edm": {"sigma_max": 80.0},
        "trigflow": {"sigma_data": 0.5, "sigma_max": 80.0},
    },
    "preconditioning": {
        "paper": _STATISTICS,
        "estimated": _STATISTICS,
        "ddbm": _STATISTICS | {"covariance": 0.0, "time_scale": 250.0},
    },
    "sampler": {
        **dict.fromkeys(["stochastic", "sde"], {"rho": 0.2}),
        **dict.fromkeys(["sdb", "exact"], {"eta": 1.0, "rho": 0.0}),
        "overshoot": {"reach": 3.0, "shift": 0.6, "noise_scale": 1.045},
        "phased": {"segments": 1},
        "dbim": {"eta": 0.0, "order": 1},
        "ddbm": {"churn": 0.33, "rho": 7.0},
    },
    "model_guidance": {"ema": {"scale": 1.75, "start": 100_000, "low": 0.3, "high": 0.8}},
    "autoencoder": {
        "sd_vae": {"name": "stabilityai/sd-vae-ft-ema", "tile": 1024},
        "dc_ae": {"name": "mit-han-lab/dc-ae-f32c32-sana-1.1-diffusers", "tile": 1024},
    },
    "repa": {"dinov2": _DINOV2},
    "text_encoder": {"transformers": {"name": None, "length": 256}},
    "optimizer": {
        "adamw": {"b1": 0.9, "b2": 0.95, "eps": 1e-6, "decay": 0.01},
        "radam": {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
        "muon": {"momentum": 0.95, "decay": 0.01},
    },
    "schedule": {"constant": {"warmup": 0}, "linear": {"warmup": 100, "hold": 0.3}},
    "parallel": {"mesh": {"fsdp": 1}},
    "features": {"inception": {"weights": ""}, "dinov2": _DINOV2},
    "degrade": {
        **dict.fromkeys(["auto", "outlines"], {"threshold": 0.3}),
        "blur": {"sigma": 0.06},
        "masked_centre": {"share": 0.5},
    },
    "source": _SOURCES,
    "layout": _SOURCES,
}


def run_from_1(stored: dict[str, Any]) -> dict[str, Any]:
    """The contents of a config.json. What is damaged in it passes through, for the reader to name."""
    config = stored.get("config")
    if not (isinstance(config, dict) and isinstance(config.get("data"), dict)):
        return stored
    if config.get("pipeline") not in tuple(FIELDS):
        return stored
    added = {"loss_terms": "none", "top_noise": 0.0} | _ADDED[config["pipeline"]]
    config = _bound(added | config) | {"data": _bound(_DATA_RULES | _PIXEL_FIELDS | _AUGMENTATION | config["data"])}
    if config.get("sampler") == "auto":
        config |= _bound({"sampler": _automatic_sampler(config)})
    if own := sorted(config.keys() - FIELDS[config["pipeline"]].keys() - {"data"}):
        log_once(log.warning, "Leaving out the stored config's own fields, which nothing reads: %s.", own)
    config = {name: x for name, x in config.items() if name not in own}
    spec = spec_from_1(stored.get("data"), str(config["data"].get("degrade")))
    return stored | {"config": config, "data": spec, "plugins": {}}


def spec_from_1(spec: object, degrade: str = "none") -> object:
    """Every file was read as an 8-bit picture."""
    values = _EIGHT_BITS | {"ranges": [], "extremes": [], "ids": []}
    added: dict[str, object] = {"values": values, "source_values": values, "source_statistics": [], "scale": 1.0}
    added |= {"shared": _SHARED.get(degrade.partition("(")[0].strip(), "")}
    return added | spec if isinstance(spec, dict) else spec


def prepared_from_1(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in a prepared.json."""
    degrade = _bound({"degrade": settings.get("data.degrade")})["degrade"]
    return settings | {"encoders": _bound(settings.get("encoders", {})), "data.degrade": degrade}


def _bound(fields: dict[str, Any]) -> dict[str, Any]:
    fields = dict(fields)
    for field in fields.keys() & _DEFAULTS.keys():
        with contextlib.suppress(UserError):  # a path, or damage
            name, args, kwargs = parse(str(fields[field]), field)
            defaults = _DEFAULTS[field].get(name)
            if defaults and (args or kwargs or None not in defaults.values()):  # or a folder may be called `pairs`
                fields[field] = str(Choice(name, (), defaults | dict(zip(defaults, args, strict=False)) | kwargs))
    return fields


def _automatic_sampler(config: dict[str, Any]) -> str:
    if config.get("method") == "sdb":
        return "sdb"
    with contextlib.suppress(UserError, KeyError, TypeError):  # an objective of the user's own
        objective = parse(str(config["objective"]), "objective").kwargs
        if objective["diffusion_share"] == 1:
            return "euler"
        if objective["segments"] or objective["diffusion_share"] + objective["consistency_share"] == 1:
            return f"phased(segments={objective['segments'] or 1})"
        return objective["jump_sampler"]
    return "auto"

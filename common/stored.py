"""The keys of a stored config.json and their types, which are part of the format. A test holds them to configs/."""

from collections.abc import Mapping
from types import NoneType
from typing import Any

from common.config import flatten

_NUMBER, _LIST = (int, float), (tuple, list)


def _typed(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


# Looser than the defaults where a config file may well say 1e3, None or 0.
_SHARED = {
    **_typed(int, "seed steps batch_size accumulate keep_checkpoints evaluate_count data.channels data.workers"),
    **_typed(_NUMBER, "log_every checkpoint_every sample_every evaluate_every profile_step"),
    **_typed(_NUMBER, "learning_rate ema data.held_out_share"),
    **_typed(str, "pipeline optimizer schedule precision parallel sampler evaluate_split features network"),
    **_typed(str, "transport output objective derivative weighting data.source data.degrade data.fit"),
    **_typed((str, NoneType), "init_from data.layout"),
    **_typed(_LIST, "sample_steps evaluate_steps data.buckets"),
    "clip_norm": (*_NUMBER, NoneType),
    "data.image_size": (int, *_LIST),
    "data.flip": (bool, int),
    "remat": (bool, int, str),
}
CONFIG_FIELDS = {
    "tim": {
        **_SHARED,
        **_typed(int, "repa_layer repa_hidden time_shift_base"),
        **_typed(_NUMBER, "condition_dropout guidance repa_weight"),
        **_typed(str, "model_guidance autoencoder autoencoder_precision repa text_encoder"),
        "guidance_interval": _LIST,
        "pad_empty_caption": bool,
    },
    "bridge": {
        **_SHARED,
        **_typed(str, "method path preconditioning prediction"),
        **_typed(_NUMBER, "dropout base_noise"),
    },
}
_DATA_FIELDS = {**_typed(int, "height width channels source_channels"), "class_names": _LIST, "captioned": bool}
_TOP_FIELDS = {"format_version": int, "config": dict, "data": dict}


def fault_in(stored: dict[str, Any]) -> str:
    """What is wrong with the contents of a config.json, if anything is."""
    if fault := _fault(stored, _TOP_FIELDS | ({"step": int} if "step" in stored else {}), ""):
        return fault
    data = stored["data"]
    if fault := config_fault(stored["config"]) or _fault(data, _DATA_FIELDS, "data."):
        return fault
    sizes = min(data["height"], data["width"], data["channels"]) > 0 <= data["source_channels"]
    return "" if sizes and all(isinstance(name, str) for name in data["class_names"]) else "data has a wrong value"


def config_fault(config: Mapping[str, Any]) -> str:
    if config.get("pipeline") not in tuple(CONFIG_FIELDS):
        return "config.pipeline is neither tim nor bridge"
    return _fault(flatten(config), CONFIG_FIELDS[config["pipeline"]], "config.")


def _fault(fields: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str) -> str:
    for name in sorted(fields.keys() - kinds.keys()):
        return f"{prefix}{name} is an unknown key"
    for name, kind in kinds.items():
        if name not in fields:
            return f"{prefix}{name} is missing"
        if not isinstance(fields[name], kind) or kind in (int, _NUMBER) and isinstance(fields[name], bool):
            return f"{prefix}{name} has the wrong type of value, {str(fields[name])[:40]!r}"
    return ""

"""Config files, and `--config.a.b=value` overrides."""

import ast
import functools
import math
import operator
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.errors import UserError, at_most, require, unknown
from configs import limits

POSITIVE = ("steps", "batch_size", "accumulate", "log_every", "checkpoint_every", "keep_checkpoints", "learning_rate")
SHARES = ("ema", "condition_dropout", "dropout", "data.held_out_share")
PRECISIONS = ("float32", "bfloat16")
LIMITS = {
    **dict.fromkeys(("sample_steps", "evaluate_steps"), limits.SAMPLING_STEPS),
    **dict.fromkeys(("batch_size", "accumulate"), limits.BATCH),
    **dict.fromkeys(("time_shift_base", "repa_hidden"), limits.WIDTH),
    "steps": limits.TRAINING_STEPS,
    "evaluate_count": limits.IMAGES,
    "data.workers": limits.WORKERS,
}


def run_file(name: str, shipped: Path, function: str) -> Any:
    """That function of a config file, given its path or the name of one in the folder `shipped`."""
    path = Path(name)
    if not path.is_file():
        known = {file.stem: file for file in shipped.glob("*.py") if file.stem not in ("__init__", "base")}
        if path.stem not in known or path.parent.name not in ("", shipped.name):
            raise unknown(function.removeprefix("get_"), name, known)
        path = known[path.stem]
    require(path.suffix == ".py", f"{path} is not a config. Give a Python file that defines {function}().")
    contents = runpy.run_path(str(path))
    require(function in contents, f"{path} does not define {function}().")
    return contents[function]


def flatten(fields: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """A checked copy with these fields changed. Text is read as the kind of value that its field holds."""
    config, fields = ConfigDict(config.to_dict(), type_safe=False), flatten(config)
    for name, value in values.items():
        if name not in fields:
            raise unknown("config field", name, fields)
        *groups, last = name.split(".")
        group = functools.reduce(operator.getitem, groups, config)
        group[last] = _read(name, value, fields[name]) if isinstance(value, str) else value
    _check(flatten(config))
    return config.lock()


def read_size(text: str, name: str) -> tuple[int, int]:
    """`256` or `256x384` → (height, width)."""
    sides = text.lower().replace("×", "x").split("x")
    valid = len(sides) <= 2 and all(side.isdecimal() and len(side) < 10 for side in sides)
    require(valid, f"{name} must be a side or HEIGHTxWIDTH, such as 256 or 256x384, not {text!r}.")
    return int(sides[0]), int(sides[-1])


def sides(size: Any, field: str = "data.image_size") -> tuple[int, int]:
    both = tuple(size) if isinstance(size, tuple | list) else (size, size)
    valid = len(both) == 2 and all(isinstance(side, int) and side > 0 for side in both)
    require(valid, f"{field} takes a positive whole number or (height, width), not {size!r}.")
    at_most(limits.SIDE, field, *both)
    return both[0], both[1]


def _read(name: str, text: str, current: Any) -> Any:
    if name == "remat":
        return {"true": True, "false": False}.get(text.lower(), text)
    if isinstance(current, str):
        return text
    if name == "data.image_size":
        height, width = read_size(text, name)
        return height if height == width else (height, width)
    try:
        value = ast.literal_eval(text.capitalize() if isinstance(current, bool) else text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        value = None
    match current, value:
        case bool(), bool():
            return value
        case (bool(), _) | (_, bool()):
            pass
        case float(), int() | float():
            return float(value)
        case int(), int() | float() if value % 1 == 0:
            return int(value)
        case tuple(), tuple() | list():
            return tuple(value)
        case (int(), *_), int():
            return (value,)
    raise UserError(f"Config field {name} takes a value like {current!r}, not {text!r}.")


def _check(fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        if name in POSITIVE:
            require(0 < value < math.inf, f"Config field {name} must be positive, not {value}.")
        elif name in SHARES:
            require(0 <= value < 1, f"Config field {name} must be in [0, 1), not {value}.")
        elif name in ("sample_steps", "evaluate_steps"):
            counts = value and all(isinstance(count, int) and count > 0 for count in value)
            require(counts, f"Config field {name} must list positive step counts, not {value}.")
        elif isinstance(value, int | float) and name != "data.workers":
            require(value >= 0, f"Config field {name} must not be negative, as {value} is.")
    for name in fields.keys() & LIMITS.keys():
        values = fields[name] if isinstance(fields[name], tuple | list) else [fields[name]]
        at_most(LIMITS[name], f"Config field {name}", *values)
    if "guidance_interval" in fields:
        interval = fields["guidance_interval"]
        require(
            all(isinstance(end, int | float) for end in interval), f"guidance_interval takes numbers, not {interval}."
        )
    require(fields["seed"] < 2**32, "Config field seed must be below 2**32.")
    if fields["remat"] not in (False, "elementwise", True):
        raise unknown("remat", str(fields["remat"]), ("False", "elementwise", "True"))
    for name in fields.keys() & {"precision", "autoencoder_precision"}:
        if fields[name] not in PRECISIONS:
            raise unknown(name, fields[name], PRECISIONS)

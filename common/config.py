"""Config files, and `--config.a.b=value` overrides. configs/base.py has each field's rules."""

import os
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from common.errors import at_most, require, unknown
from configs import limits
from configs.base import FIELDS
from configs.fields import SIZE, Field


def run_file(name: str, shipped: Path, function: str) -> Callable[[], Any]:
    """That function of a config file, given its path or the name of one in the folder `shipped`."""
    path = Path(name)
    if not path.is_file():
        known = {file.stem: file for file in shipped.glob("*.py") if f"\ndef {function}(" in file.read_text("utf-8")}
        if path.stem not in known or path.parent.name not in ("", shipped.name):
            raise unknown(function.removeprefix("get_"), name, known)
        path = known[path.stem]
    require(path.suffix == ".py", f"{path} is not a config. Give a Python file that defines {function}().")
    contents = runpy.run_path(str(path))
    require(function in contents, f"{path} does not define {function}().")
    return contents[function]


def flatten(fields: ConfigDict | Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in fields.items():
        nested = isinstance(value, ConfigDict | Mapping)
        flat |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return flat


def fields_where(config: ConfigDict, rule: Callable[[Field], bool]) -> set[str]:
    return {name for name, field in FIELDS[config.pipeline].items() if rule(field)}


def override(config: ConfigDict | Mapping[str, object], values: Mapping[str, object]) -> ConfigDict:
    """A checked copy with these fields changed. Text is read as the kind of value that its field holds."""
    flat = flatten(config)
    require(flat.get("pipeline") in tuple(FIELDS), "config.pipeline is neither tim nor bridge.")
    fields = FIELDS[flat["pipeline"]]
    for name, value in flatten(values).items():
        if name not in fields:
            raise unknown("config field", name, fields)
        require(name != "pipeline" or value == flat[name], "pipeline cannot change. Start from another config.")
        flat[name] = fields[name].kind.read(os.fspath(value)) if isinstance(value, str | os.PathLike) else value
    for name in sorted(flat.keys() ^ fields.keys()):
        fault = "an unknown key" if name in flat else "missing"
        require(False, f"config.{name} is {fault}. configs/base.py lists the fields.")
    checked = ConfigDict({"data": {}}, type_safe=False)
    checked.update_from_flattened_dict({name: _checked(name, field, flat[name]) for name, field in fields.items()})
    return checked.lock()


def _checked(name: str, field: Field, given: object) -> object:
    value = _plain(given)
    require(field.kind.accepts(value), f"config.{name} must be {field.kind.words}, not {str(value)[:80]!r}.")
    parts = value if isinstance(value, tuple) else (value,)
    at_most(field.limit, f"config.{name}", *(part for part in parts if isinstance(part, int)))
    return value


def _plain(value: object) -> object:
    """JSON has no tuples, and no NumPy numbers."""
    value = getattr(value, "tolist", lambda: value)()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def sides(size: object, field: str = "data.image_size") -> tuple[int, int]:
    """256, (256, 384) or "256x384" → (height, width)."""
    size = _plain(SIZE.read(size) if isinstance(size, str) else size)
    both = size if isinstance(size, tuple) else (size, size)
    require(SIZE.accepts(both), f"{field} must be {SIZE.words}, not {size!r}.")
    at_most(limits.SIDE, field, *both)
    return both[0], both[1]

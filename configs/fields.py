"""What a config field is: a default, the values that it takes, and when it may change. base.py lists the fields."""

import ast
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard


class Kind(NamedTuple):
    words: str  # for "must be …"
    accepts: Callable[[Any], bool]
    read: Callable[[str], object] = str  # from the command line; what it cannot read is left for `accepts`


class Field(NamedTuple):
    default: object
    kind: Kind
    limit: float = math.inf  # on the value, or on each of a tuple
    resumable: bool = False  # may change when a run resumes, and when a model is loaded
    inherited: bool = False  # gives the weights their meaning, so fine-tuning keeps it
    movable: bool = False  # names files, so a loaded model may be given another copy of them


def _literal(text: str) -> object:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text.lower(), text))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _read_whole(text: str) -> object:
    return int(value) if isinstance(value := _literal(text), float) and value.is_integer() else value


def _read_real(text: str) -> object:
    return float(value) if _is_whole(value := _literal(text)) and abs(value) < 1e300 else value


def _read_several(text: str) -> object:
    return (value,) if _is_whole(value := _literal(text)) else value


def _read_size(text: str) -> object:
    sides = tuple(map(_literal, text.lower().replace("×", "x").split("x")))
    return sides[0] if sides in ((sides[0],), (sides[0], sides[0])) else sides


def _is_whole(value: object) -> TypeGuard[int]:
    return type(value) is int


def _is_real(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _each(accepts: Callable[[object], bool], value: object) -> TypeGuard[tuple[float, ...]]:
    return isinstance(value, tuple | list) and all(map(accepts, value))


def _is_shape(value: Any) -> bool:
    return _each(POSITIVE_COUNT.accepts, value) and len(value) == 2


def _is_range(value: Any) -> bool:
    return _each(_is_real, value) and len(value) == 2 and -1e300 < value[0] < value[1] < 1e300


def one_of(*values: object) -> Kind:
    return Kind(" or ".join(map(str, values)), lambda x: x in values, _literal)


TEXT = Kind("text", lambda x: isinstance(x, str))
OPTIONAL_TEXT = Kind("text", lambda x: isinstance(x, str | None))
FLAG = one_of(True, False)
COUNT = Kind("a whole number that is not negative", lambda x: _is_whole(x) and x >= 0, _read_whole)
POSITIVE_COUNT = Kind("positive and whole", lambda x: _is_whole(x) and x > 0, _read_whole)
WORKERS = Kind("a count, or -1 to choose one", lambda x: _is_whole(x) and x >= -1, _read_whole)
NUMBER = Kind("a number that is not negative", lambda x: _is_real(x) and x >= 0, _read_real)
OPTIONAL_NUMBER = NUMBER._replace(accepts=lambda x: x is None or NUMBER.accepts(x))
NUMBER_OR_AUTO = Kind(f"auto or {NUMBER.words}", lambda x: x == "auto" or NUMBER.accepts(x), _read_real)
POSITIVE = Kind("positive", lambda x: _is_real(x) and 0 < x < math.inf, _read_real)
PERIOD = POSITIVE._replace(read=_read_whole)  # in steps, which a config file may write as 1e3
PERIOD_OR_NEVER = NUMBER._replace(read=_read_whole)
SHARE = Kind("in [0, 1)", lambda x: _is_real(x) and 0 <= x < 1, _read_real)
INTERVAL = Kind(
    "two numbers in [0, 1]", lambda x: _each(NUMBER.accepts, x) and len(x) == 2 and x[0] <= x[1] <= 1, _literal
)
STEP_COUNTS = Kind(
    "a list of positive step counts", lambda x: _each(POSITIVE_COUNT.accepts, x) and bool(x), _read_several
)
SIZE = Kind("a side or HEIGHTxWIDTH, such as 256 or 256x384", lambda x: COUNT.accepts(x) or _is_shape(x), _read_size)
RANGES = Kind("LOW,HIGH, or such a pair for each channel", lambda x: _is_range(x) or _each(_is_range, x), _literal)
SHAPES = Kind("a list of (height, width)", lambda x: _each(SIZE.accepts, x), _literal)

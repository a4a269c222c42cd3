"""A variant is one string, such as `edm(sigma_data=0.5)`: a name in a table of functions, and literal arguments."""

import ast
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from common.errors import UserError, require, unknown

T = TypeVar("T")

_ACCEPTED_TYPES = {float: (int, float), int: (int,), bool: (bool,), str: (str,)}


class Choice(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def parse(text: str, field: str) -> Choice:
    """Reads `name` or `name(literals)`. Nothing is executed."""
    try:
        match ast.parse(text.strip(), mode="eval").body:
            case ast.Name(name):
                return Choice(name, (), {})
            case ast.Call(ast.Name(name), args, keywords):
                kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return Choice(name, tuple(map(ast.literal_eval, args)), kwargs)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # the last two, if deeply nested
        pass
    raise UserError(f"Cannot read {field} {text!r}. Write name or name(argument=value), with text in quotes.")


def choose(table: Mapping[str, Callable[..., T]], text: str, field: str) -> T:
    """Calls the entry of `table` that `text` names. `field` says in messages where the text came from."""
    if (bare_name := text.partition("(")[0].strip()) not in table:
        raise unknown(field, bare_name, table)
    name, args, kwargs = parse(text, field)
    signature = inspect.signature(table[name])
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise UserError(f"In {field} {text!r}: {error}. {name} takes {takes}.") from None
    for argument, value in arguments.items():
        expected = signature.parameters[argument].annotation
        if expected in _ACCEPTED_TYPES:
            message = f"In {field} {text!r}: {argument} must be of type {expected.__name__}, not {value!r}."
            require(type(value) in _ACCEPTED_TYPES[expected], message)
    return table[name](*args, **kwargs)

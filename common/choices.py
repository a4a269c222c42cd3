"""A choice is one string, such as `edm(sigma_data=0.5)`: a name in a table of functions, and literal arguments."""

import ast
import inspect
import sys
import traceback
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self

from common.errors import UserError, require, unknown

SUPPLIED = ("task", "rngs", "hidden_matrices")  # arguments that anystep gives to the entries that have them
_ACCEPTED_TYPES = {"float": (int, float), "int": (int,), "bool": (bool,), "str": (str,)}


class Table[T](UserDict[str, Callable[..., T]]):
    """The choices for one config field. A plugin adds to it by assignment."""

    def __init__(self, entries: Mapping[str, Callable[..., T]]):
        self.data, self.built_in = dict(entries), frozenset(entries)
        self.plugins: dict[str, str] = {}  # an added name → the file or module that added it

    def __setitem__(self, name: str, entry: Callable[..., T]) -> None:
        require(name not in self.built_in, f"{name} is built in, and stored runs rely on it. Choose another name.")
        require(name.isidentifier() and callable(entry), f"{name!r} must be a plain name, for a function or a class.")
        frames = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(
            names for names in frames if names.get("__name__") not in (__name__, "collections.abc")
        )  # as in `update`
        self.plugins[name] = caller["__spec__"].name if caller.get("__spec__") else caller.get("__file__", "__main__")
        self.data[name] = entry

    def __ior__(self, entries: Mapping[str, Callable[..., T]]) -> Self:  # type: ignore[override, misc]
        self.update(entries)
        return self


Tables = Mapping[str, Table[Any]]  # by their config fields


class Choice(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.name}({', '.join(arguments)})" if arguments else self.name


def parse_sum(text: str, field: str) -> list[Choice]:
    """Reads `first(literals) + second + …`. Nothing is executed."""

    def read(node: ast.expr) -> list[Choice]:
        match node:
            case ast.Name(name):
                return [Choice(name, (), {})]
            case ast.Call(ast.Name(name), args, keywords):
                kwargs = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return [Choice(name, tuple(map(ast.literal_eval, args)), kwargs)]
            case ast.BinOp(left, ast.Add(), right):
                return read(left) + read(right)
        raise ValueError

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):  # the last two, if deeply nested
        fix = "Write name or name(argument=value), with text in quotes."
        raise UserError(f"Cannot read {field} {text!r}. {fix}") from None


def parse(text: str, field: str) -> Choice:
    first, *more = parse_sum(text, field)
    require(not more, f"{field} takes one choice, not the sum {text!r}.")
    return first


def choose[T](table: Mapping[str, Callable[..., T]], text: str, field: str, **supplied: object) -> T:
    """Calls the entry of `table` that `text` names. `field` says in messages where the text came from.

    >>> choose({"scaled": lambda by=2: 10 * by}, "scaled(by=3)", "example")
    30
    """
    if (bare_name := text.partition("(")[0].strip()) not in table:
        raise unknown(field, bare_name, table)
    entry = table[(choice := parse(text, field)).name]
    wanted = {name: value for name, value in supplied.items() if name in parameters_of(entry)}
    return entry(**_arguments(entry, choice, field, inspect.Signature.bind), **wanted)


def bound(table: Mapping[str, Callable[..., object]], text: str, field: str) -> str:
    """The same choice with every argument written out, so that it keeps its meaning when a default changes.

    >>> bound({"scaled": lambda by=2, shift=0.0: None}, "scaled(3)", "example")
    'scaled(by=3, shift=0.0)'
    """
    choices = []
    for choice in parse_sum(text, field):
        if choice.name not in table:
            raise unknown(field, choice.name, table)
        arguments = _arguments(table[choice.name], choice, field, inspect.Signature.bind_partial)
        choices.append(Choice(choice.name, (), {name: x for name, x in arguments.items() if _is_literal(x)}))
    return " + ".join(map(str, choices))


def parameters_of(entry: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    function, args, kwargs = (entry.func, entry.args, entry.keywords) if isinstance(entry, partial) else (entry, (), {})
    if isinstance(function, type) and type(function) is not type:  # Flax's metaclass hides a module's arguments
        function = partial(function.__init__, None)  # type: ignore[misc]
    return inspect.signature(partial(function, *args, **kwargs)).parameters


def _arguments(
    entry: Callable[..., object], choice: Choice, field: str, bind: Callable[..., inspect.BoundArguments]
) -> dict[str, Any]:
    """By name, with the defaults."""
    parameters = {name: x for name, x in parameters_of(entry).items() if name not in SUPPLIED}
    try:
        given = bind(inspect.Signature(list(parameters.values())), *choice.args, **choice.kwargs)
    except TypeError as error:
        takes = ", ".join(parameters) or "no arguments"
        raise UserError(f"In {field} {str(choice)!r}: {error}. {choice.name} takes {takes}.") from None
    for name, value in given.arguments.items():
        require(parameters[name].kind != inspect.Parameter.VAR_POSITIONAL, f"Give {choice.name} a tuple, not *{name}.")
        require(_is_literal(value), f"In {field} {str(choice)!r}: {name} must be finite.")
        expected = getattr(annotation := parameters[name].annotation, "__name__", annotation)  # which may be text
        if expected in tuple(_ACCEPTED_TYPES) and value is not parameters[name].default:
            message = f"In {field} {str(choice)!r}: {name} must be of type {expected}, not {value!r}."
            require(type(value) in _ACCEPTED_TYPES[expected], message)
    given.apply_defaults()
    return dict(zip(given.arguments, given.args, strict=False)) | given.kwargs


def _is_literal(value: object) -> bool:
    """A plugin's default may be a function or an array, which stays in its code."""
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (SyntaxError, ValueError):
        return False

"""The one exception that reaches users without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake that the user can fix. Its message is one line with the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def at_most(limit: float, name: str, *values: float) -> None:
    require(all(value <= limit for value in values), f"{name} is past the limit of {limit:,}. Lower it.")


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    names = sorted(known)
    guess = "".join(f" Did you mean {match!r}?" for match in difflib.get_close_matches(name, names, n=1))
    return UserError(f"Unknown {kind} {name!r}.{guess} Known: {', '.join(names)}.")

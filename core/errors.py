"""The error that users see as one message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something that the user can put right. The message gives the place, cause and remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the choice nearest to `word`, or nothing if none is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__

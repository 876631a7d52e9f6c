"""The error that users see as one message, with no traceback."""

import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from tqdm import tqdm

_REMEDIES = {
    errno.ENOSPC: "Make room there, or choose another place.",
    errno.EDQUOT: "Make room there, or choose another place.",
    errno.EROFS: "Choose a place that you can write to.",
    errno.EACCES: "Check its permissions, or choose another place.",
}


class UserError(Exception):
    """Something that the user can put right. The message gives the place, cause and remedy."""


class Stopped(Exception):
    """Training saved a checkpoint and ended early, as a signal asked it to."""


@contextmanager
def os_errors_explained() -> Iterator[None]:
    """A full or read-only disk is the user's to put right, whichever library met it."""
    try:
        yield
    except OSError as error:
        if error.errno not in _REMEDIES:
            raise
        place = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{place}{error.strerror}. {_REMEDIES[error.errno]}") from error


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    try:
        with os_errors_explained():
            yield
    except UserError as error:
        tqdm.write(f"crossreel: {error}", file=sys.stderr)
        sys.exit(2)
    except (Stopped, KeyboardInterrupt) as stop:
        tqdm.write(f"crossreel: {str(stop) or 'Interrupted.'}", file=sys.stderr)
        sys.exit(130)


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

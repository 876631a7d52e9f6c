"""Messages and progress, on standard error, through the `crossreel` logger."""

import logging
import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 15


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except (OSError, ValueError):  # a closed standard error must not end the work
            self.handleError(record)


# Messages show with no set-up, and stay out of the calling program's own handlers.
logger = logging.getLogger("crossreel")
logger.addHandler(_AboveBars())
logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


def say(message: str) -> None:
    logger.info(message)


def say_some(heading: str, items: Sequence[str], shown: int = 5) -> None:
    """Warn of a count and the first few cases, if there are any."""
    if items:
        more = [f"and {len(items) - shown} more"] if len(items) > shown else []
        logger.warning("\n  ".join([f"{heading}: {len(items)}", *items[:shown], *more]))


class Progress:
    """A bar on a terminal, and a line now and then in a job's log."""

    def __init__(self, label: str, total: int, done: int = 0, visible: bool = True) -> None:
        self.label, self.total, self.done, self._initial = label, total, done, done
        self.visible = visible and logger.isEnabledFor(logging.INFO)
        self._started = self._logged = time.monotonic()
        self._bar = None
        if self.visible and sys.stderr.isatty():
            self._bar = tqdm(None, label, total, initial=done, leave=False, delay=0.2)

    def _format(self, fields: str) -> str:
        elapsed = time.monotonic() - self._started
        return tqdm.format_meter(
            self.done, self.total, elapsed, initial=self._initial, bar_format=fields
        )

    def time_left(self) -> str:
        return self._format("{remaining}")

    def advance(self, count: int = 1, detail: str = "") -> None:
        self.done += count
        if self.done >= self.total and self.visible:
            self.close()
            say(f"{self.label}: {self._format('{n}/{total} in {elapsed_s:.1f} s')}")
        elif self._bar is not None:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(count)
        elif self.visible and time.monotonic() - self._logged >= _SECONDS_BETWEEN_LINES:
            self._logged = time.monotonic()
            say(f"{self.label}: {self._format('{n}/{total}, {remaining} left')} {detail}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

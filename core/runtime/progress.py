"""Messages and progress, on standard error."""

import sys
import time
from collections.abc import Sequence
from datetime import timedelta


def say(message: str) -> None:
    wipe = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(wipe + message, file=sys.stderr, flush=True)


def say_some(heading: str, items: Sequence[str], shown: int = 5) -> None:
    """Report a count and the first few cases, if there are any."""
    if items:
        more = [f"and {len(items) - shown} more"] if len(items) > shown else []
        say("\n  ".join([f"{heading}: {len(items)}", *items[:shown], *more]))


class Progress:
    """One line with the time left: redrawn on a terminal, repeated now and then in a job's log."""

    def __init__(self, label: str, total: int, done: int = 0, visible: bool = True) -> None:
        self.label, self.total, self.done, self.visible = label, total, done, visible
        self._done_at_start = done
        self._started = self._shown = time.monotonic()
        self._terminal = sys.stderr.isatty()

    def time_left(self) -> timedelta:
        pace = (time.monotonic() - self._started) / max(self.done - self._done_at_start, 1)
        return timedelta(seconds=round(pace * (self.total - self.done)))

    def advance(self, count: int = 1, detail: str = "") -> None:
        self.done += count
        now = time.monotonic()
        if not self.visible:
            return
        if self.done >= self.total:
            say(f"{self.label}: {self.done}/{self.total} in {now - self._started:.1f} s")
        elif now - self._shown >= (0.2 if self._terminal else 15):
            self._shown = now
            line = f"{self.label}: {self.done}/{self.total}, {self.time_left()} left {detail}"
            if self._terminal:
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            else:
                say(line)

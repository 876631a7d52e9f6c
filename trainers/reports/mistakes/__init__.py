"""A model's mistakes, counted by kind and shown, and its predictions files."""

import textwrap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import read_stored_cues
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.inference.timeline import clock
from crossreel.core.media import images
from crossreel.core.types import frame_range
from crossreel.trainers.reports.findings import Item

WRONG_SHOWN, RIGHT_SHOWN, ROW = 6, 2, 4
_MOST_CHARACTERS = 200
Case = TypeVar("Case")


def varied(cases: Iterable[Case], source: Callable[[Case], Hashable], count: int) -> list[Case]:
    """The first few, and no two from one source."""
    firsts: dict[Hashable, Case] = {}
    for case in cases:
        firsts.setdefault(source(case), case)
        if len(firsts) == count:
            break
    return list(firsts.values())


def span(window: Sequence[float]) -> str:
    return f"{clock(window[0])} to {clock(window[1])}"


def contents(data: Dataset, video: str, window: Sequence[float]) -> list[Item]:
    """Frames spread over the window or, where there are none, the first words said in it."""
    if "frames" in data.parts:
        return _frames(data, video, window)
    if "transcripts" not in data.parts:
        return []
    cues = read_stored_cues(data.parts["transcripts"], video)
    inside = [cue for cue in cues if cue.start < window[1] and cue.end > window[0]]
    return [Item(textwrap.fill(cue.text, _MOST_CHARACTERS, max_lines=1)) for cue in inside[:ROW]]


def _frames(data: Dataset, video: str, window: Sequence[float]) -> list[Item]:
    assert data.fps
    jpegs = stored_jpegs(data.shards, video)
    start, end = np.clip(window[:2], 0, None) * data.fps
    inside = np.arange(np.ceil(start), min(np.ceil(end), len(jpegs)), dtype=int)
    if not len(inside):
        inside = np.array(frame_range((start, end), len(jpegs))[:1])
    chosen = [part[len(part) // 2] for part in np.array_split(inside, ROW) if len(part)]
    return [Item(clock(n / data.fps), images.from_jpeg(jpegs[n])) for n in chosen]

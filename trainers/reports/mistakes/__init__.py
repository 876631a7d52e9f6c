"""A model's mistakes, counted by kind and shown, and its predictions files."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.inference.timeline import clock
from crossreel.core.media import images
from crossreel.core.types import frame_range
from crossreel.trainers.reports.findings import Item

WRONG_SHOWN, RIGHT_SHOWN, ROW = 6, 2, 4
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


def frames_in(data: Dataset, video: str, window: Sequence[float]) -> list[Item]:
    """Frames spread over the window. None for data without pictures."""
    if "frames" not in data.parts or not data.fps:
        return []
    jpegs = stored_jpegs(data.shards, video)
    start, end = np.clip(window[:2], 0, None) * data.fps
    inside = np.arange(np.ceil(start), min(np.ceil(end), len(jpegs)), dtype=int)
    if not len(inside):
        inside = np.array(frame_range((start, end), len(jpegs))[:1])
    chosen = [part[len(part) // 2] for part in np.array_split(inside, ROW) if len(part)]
    return [Item(clock(n / data.fps), images.from_jpeg(jpegs[n])) for n in chosen]

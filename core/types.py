"""What every layer speaks of: queries, windows, predictions and a worker's share of a step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Window = tuple[float, float]
SALIENCY_CLIP_SECONDS = 2.0
_ROUNDING = 0.006  # times are usually written to the hundredth


@dataclass(slots=True)
class Query:
    """A sentence and where it holds, as published. Unlabelled queries have no windows."""

    qid: int | str
    text: str
    video: str
    windows: list[Window] = field(default_factory=list)
    duration: float | None = None
    saliency: dict[int, list[float]] | None = None
    """Each annotator's score, 0 to 4, for the relevant 2-second clips."""
    place: str = field(default="", compare=False)
    absent: bool = False
    """Whether the annotation says that the video does not hold this moment."""

    def to_json(self) -> dict[str, Any]:
        line: dict[str, Any] = {"qid": self.qid, "query": self.text, "vid": self.video}
        if self.duration is not None:
            line["duration"] = self.duration
        if self.windows or self.absent:
            line["relevant_windows"] = self.windows
        if self.saliency is not None:
            line["relevant_clip_ids"] = list(self.saliency)
            line["saliency_scores"] = list(self.saliency.values())
        return line

    def usable_windows(self, duration: float) -> list[Window]:
        """The windows to train on: cut to the video, less those with nothing left."""
        return [
            (max(start, 0.0), min(end, duration))
            for start, end in self.windows
            if window_fault((start, end), duration) in (None, "overrunning")
        ]


def window_fault(window: Window, duration: float) -> str | None:
    start, end = window
    if start >= end:
        return "reversed" if start > end else "empty"
    if start >= duration or end <= 0:
        return "out-of-range"
    return "overrunning" if start < 0 or end > duration + _ROUNDING else None


def frame_range(window: Window, frames: int) -> tuple[int, int]:
    """The first frame of a window given in clips, and the one after its last. A window that holds
    no frame's time gets the nearest frame."""
    first, stop = round(window[0]), min(round(window[1]), frames)
    if stop <= first:
        first = min(int(sum(window) / 2), frames - 1)
        stop = first + 1
    return first, stop


@dataclass
class Prediction:
    windows: list[list[float]]
    """[start, end, score], best first."""
    saliency: list[float]
    """A score for each 2-second clip."""
    match: list[float] = field(default_factory=list)
    """For each window, the probability that it shows what was asked. Compares across videos."""


MISS = Prediction([], [])


@dataclass
class Outcome:
    """How a model, or a baseline, did on a split."""

    metrics: dict[str, float]
    groups: np.ndarray
    """Each scored query's video or image, by number. Queries of one are not independent."""
    by_query: dict[str, np.ndarray]
    """For each headline metric, the values whose mean it is."""


@dataclass(frozen=True)
class Share:
    """One worker's part of one forward pass."""

    batch: np.ndarray
    """All the samples of the step, on every worker."""
    positions: np.ndarray
    """Which of them this share holds, costliest first. May be empty."""
    everyone: Sequence[np.ndarray]
    """The positions of all of the step's shares, this one among them."""
    epoch: int = 0

    @property
    def positions_or_stand_in(self) -> np.ndarray:
        """A worker with no samples must still step, so it takes one, with a `weight` of 0."""
        return self.positions if len(self.positions) else np.zeros(1, dtype=int)

    @property
    def weight(self) -> float:
        return 1.0 if len(self.positions) else 0.0

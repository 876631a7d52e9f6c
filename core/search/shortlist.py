"""The entries whose vectors have the largest inner product with a query's, by an exact scan.

Sentences lie far from every frame, so clusters of frames say little about where a sentence's best
frames are, and inverted lists miss many of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch

from crossreel.core.search.segment import Encoded, Segment
from crossreel.core.search.store import Store

_FIRST_SORTED = 64


@dataclass
class Candidate:
    paths: list[str]
    """The files that hold it now. There is at least one."""
    entry: Encoded


class Shortlist:
    """For one search. It passes over, and remembers, what is damaged, missing or changed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.stale: set[str] = set()
        """Missing or changed since the last update."""
        self.missing: set[str] = set()
        """Missing at the last update already."""
        self._opened: dict[tuple[Segment, int], Candidate | None] = {}

    def files(self, kind: str, query: np.ndarray) -> Iterator[Candidate]:
        """By each one's best row, so that a long video counts once."""
        segments, scores = self._scores(kind, query)
        best = [
            np.maximum.reduceat(own, s.offsets[:-1])
            for s, own in zip(segments, scores, strict=True)
        ]
        for tied in _best_first(segments, best):
            tied.sort(key=lambda place: place[0].keys[place[1]])
            yield from filter(None, (self.open(*place) for place in tied))

    def rows(self, kind: str, query: np.ndarray) -> Iterator[tuple[Candidate, int]]:
        for tied in _best_first(*self._scores(kind, query)):
            found = filter(None, (self.open_row(*place) for place in tied))
            yield from sorted(found, key=lambda own: (own[0].paths, own[1]))

    def _scores(self, kind: str, query: np.ndarray) -> tuple[list[Segment], list[np.ndarray]]:
        segments = [s for s in self.store.of_kind(kind) if len(s.vectors)]
        half = torch.from_numpy(query).half()  # PyTorch sums the products in fp32
        scores = [torch.from_numpy(segment.vectors) @ half for segment in segments]
        return segments, [own.float().nan_to_num_(-1e4).numpy() for own in scores]

    def open_row(self, segment: Segment, row: int) -> tuple[Candidate, int] | None:
        position = int(np.searchsorted(segment.offsets, row, side="right")) - 1
        candidate = self.open(segment, position)
        return (candidate, row - int(segment.offsets[position])) if candidate else None

    def open(self, segment: Segment, position: int) -> Candidate | None:
        if (segment, position) not in self._opened:
            holders = self.store.paths.get((segment.kind, segment.keys[position]), [])
            paths = [path for path in holders if self._is_current(path, segment.kind)]
            entry = segment.read(position) if paths else None
            self._opened[segment, position] = Candidate(paths, entry) if entry else None
        return self._opened[segment, position]

    def _is_current(self, path: str, kind: str) -> bool:
        file = self.store.files[path]
        if file.absence == "unlisted":
            return False
        if file.is_at(path) and (kind != "speech" or file.has_same_subtitles(path)):
            return True
        (self.missing if file.absence else self.stale).add(path)
        return False


def _best_first(
    segments: list[Segment], scores: list[np.ndarray]
) -> Iterator[list[tuple[Segment, int]]]:
    """Places, in groups of equal score. Only as many are sorted as are asked for."""
    if not segments:
        return
    every, starts = np.concatenate(scores), [0, *accumulate(map(len, scores))]
    above, count = np.inf, _FIRST_SORTED
    while above > every.min():
        least = torch.from_numpy(every).topk(min(count, len(every))).values[-1].item()
        chosen = np.flatnonzero((every >= least) & (every < above))
        chosen = chosen[np.argsort(-every[chosen])]
        for tied in np.split(chosen, np.flatnonzero(np.diff(every[chosen])) + 1):
            owners = np.searchsorted(starts, tied, side="right") - 1
            yield [(segments[n], int(i) - starts[n]) for n, i in zip(owners, tied, strict=True)]
        above, count = least, 8 * count

"""A split of prepared captions, as clips and the sentences that describe them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.resident import Features
from crossreel.core.formats.annotations import parse_queries
from crossreel.core.models.packing import Rows
from crossreel.core.shards import ShardSet
from crossreel.core.types import frame_range


class CaptionedClips:
    def __init__(self, data: Dataset, split: str, features: ShardSet) -> None:
        self.texts: list[str] = []
        fps = (data.manifest["sampling"] or {"fps": 0})["fps"]
        videos: dict[str, int] = {}
        clips: dict[tuple[int, int, int], int] = {}
        pairs, missed = [], []
        for query in parse_queries(Path(split), data.text(split)):
            ranges = []
            if entry := features.entries.get(query.video):
                frames, windows = (
                    entry.facts["frames"],
                    query.usable_windows(entry.facts["duration"]),
                )
                ranges = [frame_range((a * fps, b * fps), frames) for a, b in windows]
                ranges = ranges if query.windows else [(0, frames)]
            if not ranges:
                missed.append((query.video, *query.windows))
                continue
            video = videos.setdefault(query.video, len(videos))
            pairs += [
                (len(self.texts), clips.setdefault((video, *own), len(clips))) for own in ranges
            ]
            self.texts.append(query.text)
        self.videos = list(videos)
        self.clips = np.array(list(clips), dtype=int).reshape(-1, 3)
        """Each clip's video, first frame, and frame after its last."""
        self.pairs = np.array(pairs, dtype=int).reshape(-1, 2)
        """A caption, and a clip that it describes."""
        self.missed_captions, self.missed_videos = len(missed), len(set(missed))
        distinct: dict[str, int] = {}
        self._wordings = np.array(
            [distinct.setdefault(t.casefold(), len(distinct)) for t in self.texts]
        )

    def frames(self, clips: Sequence[int] | np.ndarray, features: Features) -> list[Rows]:
        chosen = self.clips[clips].tolist()
        arrays: Sequence[Mapping[str, Rows]] = features.read_arrays(
            [self.videos[video] for video, _, _ in chosen]
        )
        return [
            own["embedding"][first:stop]
            for own, (_, first, stop) in zip(arrays, chosen, strict=True)
        ]

    def negatives(self, pairs: np.ndarray) -> np.ndarray:
        """Which of these pairs may count against each other: not those that share frames of one
        video, nor those with the same words."""
        wording = self._wordings[self.pairs[pairs, 0]]
        video, first, stop = self.clips[self.pairs[pairs, 1]].T
        overlap = (video[:, None] == video) & (first[:, None] < stop) & (stop[:, None] > first)
        return ~overlap & (wording[:, None] != wording)

"""A split of prepared captions, as clips and the sentences that describe them."""

from collections.abc import Sequence

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.features import Features
from crossreel.core.models.packing import Rows
from crossreel.core.types import Query, frame_range


class CaptionedClips:
    def __init__(self, data: Dataset, split: str) -> None:
        self.captions: list[Query] = []
        fps = data.fps or 0
        videos: dict[str, int] = {}
        clips: dict[tuple[int, int, int], int] = {}
        pairs, missed = [], []
        for query in data.queries(split):
            if query.absent:
                continue
            ranges = []
            if facts := data.videos.get(query.video):
                frames, windows = facts["frames"], query.usable_windows(facts["duration"])
                ranges = [frame_range((a * fps, b * fps), frames) for a, b in windows]
                ranges = ranges if query.windows else [(0, frames)]
            if not ranges:
                missed.append((query.video, *query.windows))
                continue
            video = videos.setdefault(query.video, len(videos))
            pairs += [
                (len(self.captions), clips.setdefault((video, *own), len(clips))) for own in ranges
            ]
            self.captions.append(query)
        self.texts = [caption.text for caption in self.captions]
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
        names = [self.videos[video] for video, _, _ in chosen]
        arrays = features.read_arrays(names, [slice(first, stop) for _, first, stop in chosen])
        return [own["embedding"] for own in arrays]

    def negatives(self, pairs: np.ndarray) -> np.ndarray:
        """Which of these pairs may count against each other: not those that share frames of one
        video, nor those with the same words."""
        wording = self._wordings[self.pairs[pairs, 0]]
        video, first, stop = self.clips[self.pairs[pairs, 1]].T
        overlap = (video[:, None] == video) & (first[:, None] < stop) & (stop[:, None] > first)
        return ~overlap & (wording[:, None] != wording)

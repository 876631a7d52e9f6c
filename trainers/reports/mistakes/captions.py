"""Where a model that finds clips by their captions goes wrong."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from crossreel.core.data.clips import CaptionedClips
from crossreel.core.data.dataset import Dataset
from crossreel.trainers.reports.findings import Card, Findings, Item
from crossreel.trainers.reports.mistakes import contents, ranking, span
from crossreel.trainers.reports.mistakes.ranking import Answer


class ClipReview:
    def __init__(
        self, data: Dataset, clips: CaptionedClips, scores: Callable[[slice], np.ndarray]
    ) -> None:
        """`scores` gives some captions' scores for all of the clips."""
        self.data, self.clips = data, clips
        self.texts_of: dict[int, list[str]] = defaultdict(list)
        for caption, clip in clips.pairs.tolist():
            self.texts_of[clip].append(clips.texts[caption])
        describes = csr_array((np.ones(len(clips.pairs), bool), tuple(clips.pairs.T)))

        def judge(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            return scores(rows), describes[rows].toarray()

        self.answers = ranking.answers(len(clips.texts), len(clips.clips), judge)

    def _clip(self, number: int) -> list[Any]:
        """Its video, start and end."""
        video, first, stop = self.clips.clips[number].tolist()
        name, fps = self.clips.videos[video], self.data.fps or 1
        return [name, first / fps, min(stop / fps, self.data.videos[name]["duration"])]

    def predictions(self) -> bytes:
        return ranking.json_lines(
            {
                "qid": caption.qid,
                "query": caption.text,
                "vid": caption.video,
                "rank": answer.rank,
                "pred_clips": [
                    [*self._clip(clip), score]
                    for clip, score in zip(answer.found, answer.scores, strict=True)
                ],
            }
            for caption, answer in zip(self.clips.captions, self.answers, strict=True)
        )

    def _kind(self, answer: Answer) -> str:
        caption, first = self.clips.captions[answer.query], answer.found[0]
        if answer.rank != 1 and caption.text.casefold() in map(str.casefold, self.texts_of[first]):
            return "Another clip with the same caption"
        if answer.rank != 1 and self._clip(first)[0] == caption.video:
            return "Another clip of the right video"
        return answer.kind()

    def _card(self, answer: Answer) -> Card:
        caption, (_, *true) = self.clips.captions[answer.query], self._clip(answer.best_right)
        rows = {f"True: {span(true)}": contents(self.data, caption.video, true)}
        if answer.rank != 1:
            video, *found = self._clip(answer.found[0])
            rows[f"Found first: {span(found)}"] = contents(self.data, video, found)
            rows["Its file, and its own caption"] = [
                Item(video),
                Item(self.texts_of[answer.found[0]][0]),
            ]
        return Card(caption.text, caption.video, f"the true clip is at rank {answer.rank}", rows)

    def findings(self) -> Findings:
        explanation = (
            "What each caption found first, and then the mistakes where the wrong clip led the "
            "true one by most, each from another video."
        )
        return Findings(
            ranking.sections(
                "clips found by a sentence",
                explanation,
                self.answers,
                self._kind,
                lambda answer: self.clips.captions[answer.query].video,
                self._card,
            )
        )

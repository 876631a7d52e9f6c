"""Where a moment model goes wrong."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.metrics.evaluate import submission
from crossreel.core.metrics.moments import iou
from crossreel.core.types import Prediction, Query
from crossreel.trainers.reports.findings import Card, Findings, Section, Timeline
from crossreel.trainers.reports.mistakes import RIGHT_SHOWN, WRONG_SHOWN, contents, span, varied

_RIGHT, _ELSEWHERE, _LONG, _SHORT, _SHIFTED, _UNREAD = _KINDS = (
    "Right: an IoU of 0.5 or more",
    "Elsewhere: it touches no true window",
    "Too long: it covers the moment, and more",
    "Too short: it lies within the moment",
    "Shifted: it starts and ends early, or late",
    "No answer: the video could not be read",
)
_NEARLY_ALL = 0.9


def _judge(query: Query, prediction: Prediction) -> tuple[str, float, Sequence[float]]:
    """What became of the first window, its IoU, and the true window nearest to it."""
    if not prediction.windows:
        return _UNREAD, 0.0, query.windows[0]
    start, end, _ = prediction.windows[0]
    ious = iou(np.array([[start, end]], float), np.array(query.windows, float), hull=True)[0]
    true = query.windows[ious.argmax()]
    overlap = min(end, true[1]) - max(start, true[0])
    if ious.max() >= 0.5 or overlap <= 0:
        kind = _RIGHT if overlap > 0 else _ELSEWHERE
    elif overlap >= _NEARLY_ALL * (true[1] - true[0]):
        kind = _LONG
    else:
        kind = _SHORT if overlap >= _NEARLY_ALL * (end - start) else _SHIFTED
    return kind, ious.max(), true


@dataclass
class MomentReview:
    data: Dataset
    queries: Sequence[Query]
    answers: Sequence[Prediction]

    def predictions(self) -> bytes:
        return submission(self.queries, self.answers)

    def findings(self) -> Findings:
        return _findings(self.data, self.queries, self.answers)


def _findings(
    data: Dataset, queries: Sequence[Query], predictions: Sequence[Prediction]
) -> Findings:
    judged = {
        row: _judge(query, predictions[row]) for row, query in enumerate(queries) if query.windows
    }

    def confidence(row: int) -> float:
        return (predictions[row].match or predictions[row].windows[0][2:])[0]

    def card(row: int) -> Card:
        query, prediction, (kind, overlap, true) = queries[row], predictions[row], judged[row]
        found, duration = prediction.windows[0], data.videos[query.video]["duration"]
        return Card(
            query.text,
            query.video,
            f"{kind.partition(':')[0]}, IoU {overlap:.2f}, confidence {confidence(row):.2f}",
            {
                f"{name}: {span(window)}": contents(data, query.video, window)
                for name, window in (("True", true), ("Predicted", found))
            },
            Timeline(duration, query.windows, [found], prediction.saliency),
        )

    def cards(are_right: bool, count: int) -> list[Card]:
        own = (row for row in answered if (judged[row][0] == _RIGHT) == are_right)
        return [card(row) for row in varied(own, lambda row: queries[row].video, count)]

    answered = sorted((r for r in judged if predictions[r].windows), key=confidence, reverse=True)
    counts = Counter(kind for kind, _, _ in judged.values())
    mistakes = Section(
        "Mistakes on val",
        "What became of each query's first window, and then the most confident mistakes, each from "
        "another video. The bars span the whole video. Relevance is the model's, for each 2 s.",
        {kind: counts[kind] for kind in _KINDS if counts[kind]},
        cards(False, WRONG_SHOWN),
    )
    right = Section("The most confident right answers", cards=cards(True, RIGHT_SHOWN))
    return Findings([mistakes, right])

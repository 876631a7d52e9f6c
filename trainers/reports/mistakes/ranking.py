"""What each query of a retrieval model found first, and how far down the right answer was."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from crossreel.core.metrics.retrieval import first_hit_ranks
from crossreel.trainers.reports.findings import Card, Section
from crossreel.trainers.reports.mistakes import RIGHT_SHOWN, WRONG_SHOWN, varied

_LISTED = 10
_SCORES_PER_BLOCK = 1 << 22


@dataclass
class Answer:
    query: int
    found: list[int]
    """The first few items, best first, like the next two."""
    scores: list[float]
    are_right: list[bool]
    rank: int
    """Of the best right item, from 1. 0 if there is none."""
    best_right: int
    lead: float
    """How far the first item is ahead of the best one of the other sort, right or wrong."""

    def kind(self) -> str:
        if not self.rank:
            return "No right answer exists"
        if self.rank == 1:
            return "Right at rank 1"
        return "Near miss: right at ranks 2 to 10" if self.rank <= 10 else "Not in the first 10"


def answers(
    queries: int, gallery: int, judge: Callable[[slice], tuple[np.ndarray, np.ndarray]]
) -> list[Answer]:
    """`judge` gives some queries' scores for the whole gallery, and which items are right."""
    found: list[Answer] = []
    rows = max(1, _SCORES_PER_BLOCK // gallery)
    for start in range(0, queries, rows):
        scores, right = judge(slice(start, min(start + rows, queries)))
        top_scores, top = torch.from_numpy(scores).topk(min(_LISTED, gallery))
        of_right, of_wrong = (np.where(own, scores, scores.min()) for own in (right, ~right))
        ranks = first_hit_ranks(scores, right) * right.any(1)
        columns = (
            np.arange(start, start + len(scores)),
            top,
            top_scores.double().round(decimals=4),
            np.take_along_axis(right, top.numpy(), 1),
            ranks,
            of_right.argmax(1),
            np.abs(of_right.max(1) - of_wrong.max(1)),
        )
        found += map(Answer, *(column.tolist() for column in columns))
    return found


def sections(
    subject: str,
    explanation: str,
    found: Iterable[Answer],
    kind: Callable[[Answer], str],
    source: Callable[[Answer], Hashable],
    card: Callable[[Answer], Card],
) -> list[Section]:
    ordered = sorted(found, key=lambda answer: (not answer.rank, -answer.lead))
    right = [answer for answer in ordered if answer.rank == 1]
    wrong = [answer for answer in ordered if answer.rank != 1]
    counts = Counter(map(kind, right)) | Counter(dict(Counter(map(kind, wrong)).most_common()))
    mistakes = [*map(card, varied(wrong, source, WRONG_SHOWN))]
    return [
        Section(f"Mistakes on val: {subject}", explanation, counts, mistakes),
        Section(
            f"The most confident right answers: {subject}",
            cards=[*map(card, varied(right, source, RIGHT_SHOWN))],
        ),
    ]


def json_lines(lines: Iterable[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(line) + "\n" for line in lines).encode()

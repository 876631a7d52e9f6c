"""Highlight detection by the QVHighlights protocol."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from crossreel.core.metrics.moments import percent
from crossreel.core.types import SALIENCY_CLIP_SECONDS, Query

LEVELS = {"Fair": 2, "Good": 3, "VeryGood": 4}


def highlight_metrics(
    predicted: Sequence[Sequence[float]], queries: Sequence[Query]
) -> dict[str, float]:
    """`predicted` holds a score for each 2-second clip; none at all counts as a miss."""
    groups = defaultdict(list)  # queries of one shape are scored together
    for scores, query in zip(predicted, queries, strict=True):
        rated = query.saliency or {}
        clips = int((query.duration or 0) / SALIENCY_CLIP_SECONDS) or max(rated) + 1
        groups[clips, len(next(iter(rated.values())))].append((scores, rated))

    results = [_score_group(group, *shape) for shape, group in groups.items()]
    hits, precisions = (np.concatenate(parts, 1) for parts in zip(*results, strict=True))
    metrics = {}
    for level, hit, precision in zip(LEVELS, hits, precisions, strict=True):
        metrics[f"HL-min-{level}-mAP"] = percent(precision)
        metrics[f"HL-min-{level}-Hit1"] = percent(hit)
    return metrics


def _score_group(
    group: list[tuple[Sequence[float], dict[int, list[float]]]], clips: int, annotators: int
) -> tuple[np.ndarray, np.ndarray]:
    """Hit@1 and the annotators' mean AP, each [levels, queries]."""
    scores = np.zeros((len(group), clips))
    ratings = np.zeros((len(group), clips + 1, annotators))  # the last clip stands for all beyond
    top = np.full(len(group), clips)
    answered = [(row, *pair) for row, pair in enumerate(group) if len(pair[0])]
    for row, predicted, _ in answered:
        values = np.asarray(predicted)
        scores[row, : len(values)], top[row] = values[:clips], min(values.argmax(), clips)
    rated = [own for *_, own in answered]
    rows = np.repeat(np.array([row for row, *_ in answered], int), [*map(len, rated)])
    given = np.fromiter(chain.from_iterable(chain.from_iterable(map(dict.values, rated))), float)
    ratings[rows, np.fromiter(chain(*rated), int).clip(max=clips)] = given.reshape(-1, annotators)
    ratings[:, clips] = 0
    levels = np.array(list(LEVELS.values()))
    hits = ratings[np.arange(len(group)), top].max(-1) >= levels[:, None]

    order = np.argsort(-scores, axis=1, kind="stable")
    ranked = np.take_along_axis(scores, order, 1)
    ends_tie = np.append(ranked[:, 1:] != ranked[:, :-1], np.ones((len(group), 1), bool), 1).T
    # One pass from the last rank to the first, each step over all levels, annotators and queries.
    by_rank = ratings[np.arange(len(group)), order.T].transpose(0, 2, 1)
    positive = np.ascontiguousarray(by_rank[:, None] >= levels[:, None, None])
    found = positive.sum(0, dtype=np.int32)
    best, total, rises = np.zeros((3, *found.shape))
    holds_positive = np.zeros(found.shape, bool)  # of the tie that `rank` is in
    for rank in reversed(range(clips)):
        np.maximum(best, found * (ends_tie[rank] / (rank + 1)), out=best)
        holds_positive |= positive[rank]
        found -= positive[rank]
        recall_rises = holds_positive & ends_tie[rank - 1]  # `rank` begins its tie
        total += best * recall_rises
        rises += recall_rises
        holds_positive ^= recall_rises
    return hits, (total / np.maximum(rises, 1)).mean(1)

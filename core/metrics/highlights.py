"""Highlight detection by the QVHighlights protocol."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from crossreel.core.data.annotations import SALIENCY_CLIP_SECONDS, Query
from crossreel.core.metrics.moments import percent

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
    for row, (predicted, rated) in enumerate(group):
        if len(predicted):
            values = np.asarray(predicted)
            scores[row, : len(values)], top[row] = values[:clips], min(values.argmax(), clips)
            ratings[row, np.minimum(list(rated), clips)] = list(rated.values())
    ratings[:, clips] = 0
    levels = np.array(list(LEVELS.values()))
    hits = ratings[np.arange(len(group)), top].max(-1) >= levels[:, None]

    order = np.argsort(-scores, axis=1, kind="stable")
    ranked = np.take_along_axis(scores, order, 1)
    ends_tie = np.append(ranked[:, 1:] != ranked[:, :-1], np.ones((len(group), 1), bool), 1).T
    # Clips come first, so that each scan runs over long, contiguous rows.
    by_rank = ratings[np.arange(len(group)), order.T].transpose(0, 2, 1)
    found = (by_rank[:, None] >= levels[:, None, None]).cumsum(0, dtype=np.int32)
    found *= ends_tie[:, None, None]
    precision = found / np.arange(1, clips + 1)[:, None, None, None]
    interpolated = np.maximum.accumulate(precision[::-1], 0)[::-1]
    recall_rises = np.diff(np.maximum.accumulate(found, 0), axis=0, prepend=0) > 0
    average = (interpolated * recall_rises).sum(0) / np.maximum(recall_rises.sum(0), 1)
    return hits, average.mean(1)

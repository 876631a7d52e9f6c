"""The evaluation protocols as per-query loops."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from crossreel.core.metrics.highlights import LEVELS
from crossreel.core.metrics.moments import THRESHOLDS
from crossreel.core.types import Prediction, Query


def _iou(first: Sequence[float], second: Sequence[float]) -> float:
    overlap = max(0.0, min(first[1], second[1]) - max(first[0], second[0]))
    return overlap / ((first[1] - first[0]) + (second[1] - second[0]) - overlap)


def _window_precisions(windows: list[list[float]], truth: Sequence[Sequence[float]]) -> list[float]:
    ranked = sorted(windows[:10], key=lambda window: -window[2])
    overlaps = [[_iou(window, other) for other in truth] for window in ranked]
    averages = []
    for threshold in THRESHOLDS:
        free, hits = list(range(len(truth)))[::-1], np.zeros(len(ranked))
        for rank, row in enumerate(overlaps):
            if free and row[best := max(free, key=row.__getitem__)] >= threshold:
                free.remove(best)
                hits[rank] = 1
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        averages.append(float(np.maximum.accumulate(precision[::-1])[::-1] @ hits) / len(truth))
    return averages


def _clip_precision(scores: np.ndarray, positive: np.ndarray) -> float:
    if not positive.any():
        return 0.0
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=np.inf))
    found = positive[order].cumsum()[ends]
    precision = np.maximum.accumulate((found / (ends + 1))[::-1])[::-1]
    return float(precision[np.diff(found, prepend=0) > 0].mean())


def moment_metrics(queries: Sequence[Query], predictions: Sequence[Prediction]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    buckets = {"full": (0, 1e9), "short": (0, 10), "middle": (10, 30), "long": (30, 1e9)}
    for query, prediction in zip(queries, predictions, strict=True):
        own: dict[str, float] = {}
        best = max(_iou(prediction.windows[0], window) for window in query.windows)
        own |= {f"MR-full-R1@{threshold}": best >= threshold for threshold in (0.5, 0.7)}
        for bucket, (low, high) in buckets.items():
            if truth := [(a, b) for a, b in query.windows if low < b - a <= high]:
                own[f"MR-{bucket}-mAP"] = float(
                    np.mean(_window_precisions(prediction.windows, truth))
                )
        assert query.saliency and query.duration
        ratings = np.zeros((int(query.duration / 2), 3))
        ratings[list(query.saliency)] = list(query.saliency.values())
        scores = np.array([*prediction.saliency, *[0] * len(ratings)][: len(ratings)], float)
        top = int(np.argmax(prediction.saliency))
        for level, least in LEVELS.items():
            own[f"HL-min-{level}-Hit1"] = top < len(ratings) and ratings[top].max() >= least
            own[f"HL-min-{level}-mAP"] = (
                sum(_clip_precision(scores, r >= least) for r in ratings.T) / 3
            )
        for name, value in own.items():
            values.setdefault(name, []).append(value)
    return {name: round(100 * float(np.mean(listed)), 2) for name, listed in values.items()}


def mean_average_precision(
    queries: np.ndarray,
    query_labels: np.ndarray,
    gallery: np.ndarray,
    gallery_labels: np.ndarray,
    k: int | None = None,
) -> float:
    total, held = 0.0, gallery_labels.astype(np.float32)
    for distances, labels in zip(cdist(queries, gallery, "cosine"), query_labels, strict=True):
        ranks = 1 + np.flatnonzero((held @ labels > 0)[np.argsort(distances)[:k]])
        total += (np.arange(1, len(ranks) + 1) / ranks).mean() if len(ranks) else 0.0
    return total / len(queries)

"""Moment retrieval by the QVHighlights and Charades-STA protocols, for all queries at once."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

THRESHOLDS = np.linspace(0.5, 0.95, 10).round(2)
LENGTH_BUCKETS = {"short": (0, 10), "middle": (10, 30), "long": (30, np.inf)}
_WINDOWS_SCORED = 10


def percent(fractions: np.ndarray) -> float:
    return round(100 * float(np.mean(fractions)), 2)


def pad(rows: Sequence[Sequence[Sequence[float]]], width: int) -> np.ndarray:
    """Ragged lists of windows as one array, [queries, windows, width], filled out with NaN."""
    counts = np.array([len(row) for row in rows])
    padded = np.full((len(rows), max(1, counts.max()), width), np.nan)
    flat = np.fromiter(chain.from_iterable(chain.from_iterable(rows)), float).reshape(-1, width)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = flat
    return padded


def iou(first: np.ndarray, second: np.ndarray, hull: bool = False) -> np.ndarray:
    """[..., m, n] from [..., m, 2+] and [..., n, 2+]; 0 for padding.

    The official evaluator takes the union as the hull for R1, and as a sum for mAP. They differ
    in the last bit, which decides cases that lie exactly on a threshold.
    """
    start, end = first[..., :, None, 0], first[..., :, None, 1]
    other_start, other_end = second[..., None, :, 0], second[..., None, :, 1]
    overlap = (np.minimum(end, other_end) - np.maximum(start, other_start)).clip(0)
    if hull:
        union = np.maximum(end, other_end) - np.minimum(start, other_start)
    else:
        union = (end - start) + (other_end - other_start) - overlap
    return np.divide(overlap, union, out=np.zeros_like(overlap), where=union > 0)


def average_precision(ious: np.ndarray, is_truth: np.ndarray) -> np.ndarray:
    """[queries, thresholds], from IoUs [queries, ranked windows, true windows]."""
    queries, ranks, truths = ious.shape
    free = np.repeat(is_truth[:, None], len(THRESHOLDS), 1)
    hits = np.zeros((queries, len(THRESHOLDS), ranks), dtype=bool)
    for rank in range(ranks):
        available = np.where(free, ious[:, None, rank], -1.0)
        best = truths - 1 - available[..., ::-1].argmax(-1, keepdims=True)  # ties go to the last
        hit = np.take_along_axis(available, best, -1) >= THRESHOLDS[:, None]
        free &= ~(hit & (np.arange(truths) == best))
        hits[..., rank] = hit[..., 0]
    precision = hits.cumsum(-1) / np.arange(1, ranks + 1)
    interpolated = np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]
    return (interpolated * hits).sum(-1) / is_truth.sum(-1, keepdims=True)


def moment_metrics(
    predicted: Sequence[Sequence[Sequence[float]]], truth: Sequence[Sequence[Sequence[float]]]
) -> dict[str, float]:
    """`predicted` holds each query's [start, end, score] windows; `truth` its [start, end]s."""
    by_size = defaultdict(list)  # a few queries have dozens of windows, so pad like with like
    for found, own in zip(predicted, truth, strict=True):
        by_size[min(len(own), 2) + (len(own) > 4)].append((found[:_WINDOWS_SCORED], own))
    values = defaultdict(list)
    for group in by_size.values():
        found, own = zip(*group, strict=True)
        for name, part in _by_query(pad(found, 3), pad(own, 2)).items():
            values[name].append(part)
    joined = {name: np.concatenate(parts) for name, parts in values.items()}
    return {name: percent(own) for name, own in joined.items() if len(own)}


def by_query(
    predicted: Sequence[Sequence[Sequence[float]]],
    truth: Sequence[Sequence[Sequence[float]]],
    names: Sequence[str],
) -> dict[str, np.ndarray]:
    """Each query's part, in percent, of the metrics that take all queries."""
    values = _by_query(pad([found[:_WINDOWS_SCORED] for found in predicted], 3), pad(truth, 2))
    return {name: 100 * values[name].reshape(len(truth), -1).mean(1) for name in names}


def _by_query(windows: np.ndarray, truth: np.ndarray) -> dict[str, np.ndarray]:
    best_iou = iou(windows, truth, hull=True).max(-1)
    by_score = np.argsort(-windows[..., 2], axis=1, kind="stable")
    ious = np.take_along_axis(iou(windows, truth), by_score[..., None], 1)
    lengths = truth[..., 1] - truth[..., 0]
    precision = average_precision(ious, ~np.isnan(lengths))

    values = {
        f"MR-full-R{top}@{threshold}": best_iou[:, :top].max(1) >= threshold
        for top in (1, 5)
        for threshold in (0.5, 0.7)
    }
    values = {"MR-full-R1@0.3": best_iou[:, 0] >= 0.3} | values
    values |= {"MR-full-mIoU": best_iou[:, 0], "MR-full-mAP": precision}
    for threshold in (0.5, 0.75):
        values[f"MR-full-mAP@{threshold}"] = precision[:, threshold == THRESHOLDS]
    for bucket, (shortest, longest) in LENGTH_BUCKETS.items():
        inside = (lengths > shortest) & (lengths <= longest)
        kept = inside.any(1)
        values[f"MR-{bucket}-mAP"] = average_precision(ious[kept], inside[kept])
    return values

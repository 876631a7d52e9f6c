"""From the spans' scores to distinct moments in seconds."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import numpy as np

from crossreel.core.metrics.moments import iou
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet.saliency import by_rated_clip
from crossreel.core.models.vmrnet.spans import Outputs
from crossreel.core.types import Prediction, frame_range

_CANDIDATES = 128
_SHARPENING = 1.4
"""The scores were fitted to blurred targets, and the choice by overlap would blur them again."""


def decode(
    outputs: Outputs, videos: Segments, durations: Sequence[float], fps: float, top: int
) -> list[Prediction]:
    """One prediction for each duration; the filler sample after them is ignored."""
    logits, lengths = outputs.logits.mean(0).cpu().numpy(), outputs.lengths.cpu().numpy()
    saliency, match = (own.mean(0).double().sigmoid().cpu().numpy() for own in outputs[2:])
    predictions = []
    for duration, rows in zip(durations, pairwise(videos.offsets.tolist()), strict=False):
        own = slice(*rows)
        found = np.array(list(islice(_distinct(logits[own], lengths[own], fps), top)))
        times = np.where(found[:, :2] < own.stop - own.start, found[:, :2] / fps, duration)
        times = np.minimum(times.round(2), duration)
        scores = np.minimum.accumulate(found[:, 2]).round(6)
        windows = np.column_stack([times, scores])[times[:, 0] < times[:, 1]].tolist()
        clips = by_rated_clip(saliency[own], duration, fps)
        predictions.append(Prediction(windows, clips, best_within(match[own], windows, fps)))
    return predictions


def _distinct(logits: np.ndarray, lengths: np.ndarray, fps: float) -> Iterator[list[float]]:
    """Start, end and score of spans that share no frame. Each is the one that is likeliest to
    overlap the true moment well, which is seldom the likeliest span itself."""
    rows, columns = np.nonzero(np.diff(lengths, prepend=0))
    # Rounded, so that the order of equal spans does not hang on the batch's rounding errors.
    logits = (_SHARPENING * (logits[rows, columns] - logits.max())).astype(float).round(4)
    order, log_sum = np.argsort(-logits, kind="stable"), np.log(np.exp(logits).sum())
    starts, ends = rows[order], (rows + lengths[rows, columns])[order]
    logits, candidates = logits[order] - log_sum, round(_CANDIDATES * np.clip(fps, 1, 4))
    count = candidates
    while len(starts):
        spans = np.column_stack([starts[:count], ends[:count]]).astype(np.float32)
        overlaps = iou(spans, spans)  # most of the credit comes between 0.4 and 0.8
        credit = 0.75 * (2.5 * overlaps - 1).clip(0, 1) + 0.25 * overlaps
        expected = credit @ np.exp(logits[:count] - logits[0])
        start, end = spans[expected.round(4).argmax()].tolist()
        yield [start, end, expected.max() * math.exp(logits[0])]
        apart = (ends <= start) | (starts >= end)
        starts, ends, logits, count = starts[apart], ends[apart], logits[apart], candidates // 3


def best_within(match: np.ndarray, windows: Sequence[Sequence[float]], fps: float) -> list[float]:
    """The best frame of each window. The two seconds next to a better window do not count, since
    they may only be the end of its moment."""
    match, margin, found = match.copy(), math.ceil(2 * fps), []
    for start, end, *_ in windows:
        first, stop = frame_range((start * fps, end * fps), len(match))
        found.append(round(float(match[first:stop].max()), 6))
        for edge in (slice(max(first - margin, 0), first), slice(stop, stop + margin)):
            match[edge] = match.min()
    return found

"""Streams: named sequences of vectors over a video's time, and the one space that they make.

A video's row is its streams' rows end to end. A query lies in the columns of the streams that share
its space, and is zero in the others. So a model takes one inner product, whatever the streams are.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np

from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.types import Arrays

DEFAULT_SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_SHARED_FROM = 5.0
"""Standard deviations above what two unrelated spaces would show."""


@dataclass(frozen=True)
class Stream:
    name: str
    source: Literal["frames", "features", "transcript"]
    fps: float | None
    """None for features that have no times, and so serve only captions of whole videos."""
    width: int | None = None
    """None until an encoder decides it."""
    weight: float | None = None
    """Its share of a query's similarity to a row: 0 in another space, None until measured."""

    def __str__(self) -> str:
        details = [f"{self.width} wide"] * bool(self.width) + [f"{self.fps} fps"] * bool(self.fps)
        return f"{self.name} ({', '.join([self.source, *details])})"

    def is_like(self, other: "Stream") -> bool:
        widths = {self.width, other.width} - {None}
        return (self.source, self.fps) == (other.source, other.fps) and len(widths) <= 1


def read_streams(stored: Mapping[str, Any]) -> list[Stream]:
    """From a data set's manifest or a model's config. Version 1 had one stream."""
    if "streams" in stored:
        return [Stream(**stream) for stream in stored["streams"]]
    if stored["sampling"]:
        return [Stream("frames", "frames", stored["sampling"]["fps"], weight=1.0)]
    return [Stream("embedding", "features", None, weight=0.0)]


def describe(streams: Sequence[Stream]) -> list[dict[str, Any]]:
    return [asdict(stream) for stream in streams]


def line_up(rows: np.ndarray, count: int) -> np.ndarray:
    """Drop the last few rows, or repeat the last one."""
    return rows[np.minimum(np.arange(count), len(rows) - 1)]


def stretch(rows: np.ndarray, count: int) -> np.ndarray:
    """`count` rows over the same time, each the mean of those that it covers."""
    edges = np.arange(count + 1) * len(rows)
    firsts, stops = edges[:-1] // count, -(-edges[1:] // count)
    sums = np.pad(rows, ((1, 0), (0, 0))).cumsum(0, dtype=np.float64)
    return unit_rows(sums[stops] - sums[firsts])


def cue_rows(times: np.ndarray, embeddings: np.ndarray, count: int, fps: float) -> np.ndarray:
    """Each row is the mean of the cues spoken during it, by their time there. Silence is zero."""
    rows = np.zeros((count, embeddings.shape[1]))
    for (start, end), embedding in zip(times * fps, embeddings, strict=True):
        covered = np.arange(max(int(start), 0), min(int(np.ceil(end)), count))
        overlap = np.minimum(covered + 1, end) - np.maximum(covered, start)
        rows[covered] += overlap.clip(0)[:, None] * embedding
    return unit_rows(rows)


def join_video(parts: Sequence[Arrays]) -> Arrays:
    """One video's streams as a unit-length `embedding`, with the frames' `taps` if it has any."""
    if len(parts) == 1:
        return parts[0]
    joined = np.concatenate([part["embedding"] for part in parts], 1, dtype=np.float32)
    return {**parts[0], "embedding": (joined * len(parts) ** -0.5).astype(np.float16)}


def join_query(streams: Sequence[Stream], query: Arrays, spoken: Arrays) -> Arrays:
    """Its inner product with a video's row is the streams' weighted mean cosine. `spoken` is the
    query through the transcript's encoder."""
    if [stream.weight for stream in streams] == [1]:
        return query
    parts = [
        stream.weight * (spoken if stream.source == "transcript" else query)["embedding"]
        if stream.weight
        else np.zeros(stream.width or 0, np.float16)
        for stream in streams
    ]
    return {**query, "embedding": np.concatenate(parts) * len(parts) ** 0.5}


def share_a_space(queries: np.ndarray, moments: np.ndarray) -> bool:
    """Whether queries lie nearer to their own moments than a random rotation would bring them.

    Equal widths prove nothing. Under such a rotation, the trace of the cross-covariance has a mean
    of zero, and a standard deviation of its Frobenius norm over the root of the width.
    """
    if queries.shape != moments.shape:
        return False
    cross = (queries - queries.mean(0)).T @ (moments - moments.mean(0))
    return bool(np.trace(cross) * len(cross) ** 0.5 > _SHARED_FROM * np.linalg.norm(cross))


def weigh(
    streams: Sequence[Stream], samples: Sequence[tuple[np.ndarray, np.ndarray] | None]
) -> list[Stream]:
    """Weights from matching rows of queries and moments, None for a stream in another space.

    Cosines vary several times more in some spaces than in others, so each stream counts by the lead
    of a query's own moment over the variance of the rest, as in linear discriminant analysis.
    """

    def weight(queries: np.ndarray, moments: np.ndarray) -> float:
        cosines = queries @ moments.T
        return max(cosines.diagonal().mean() - cosines.mean(), 1e-6) / (cosines.var() + 1e-6)

    weights = [weight(*sample) if sample else 0.0 for sample in samples]
    return [
        replace(stream, weight=round(float(own / (sum(weights) or 1)), 3))
        for stream, own in zip(streams, weights, strict=True)
    ]

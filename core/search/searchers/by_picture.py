"""The frames that look like a given picture."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.inference.file_features import FileEncoder
from crossreel.core.inference.finder import Finder
from crossreel.core.runtime.errors import UserError, require

_EVEN_ODDS, _SLOPE = 0.87, 32.0  # see benchmarks/accuracy/picture_search.py
_SAME_SCENE = 0.1
"""How far below a moment's best cosine its other frames may be."""


def still_encoder(finder: Finder) -> FileEncoder:
    require(
        finder.encoders.streams[0].source == "frames",
        "This model reads no frames, so it cannot search by a picture. Give a sentence.",
    )
    return FileEncoder(finder.encoder, replace(finder.streams.sampling, fps=None), keep=False)


def encode_picture(finder: Finder, path: Path) -> np.ndarray:
    (features,) = still_encoder(finder).encode([path])
    if isinstance(features, str):
        raise UserError(f"Cannot read the picture {path.name}: {features}. Check the file.")
    return features.arrays["embedding"][0].astype(np.float32)


def picture_match(cosine: float) -> float:
    """The probability that two pictures show the same scene."""
    return float(1 / (1 + np.exp(_SLOPE * (_EVEN_ODDS - cosine))))


def similar_moments(
    frames: np.ndarray, picture: np.ndarray, fps: float, duration: float, top: int
) -> list[tuple[float, float, float]]:
    """(start, end, cosine) around each of the frames that are most like the picture."""
    seen = unit_rows(frames[:, : len(picture)])  # other streams follow the frames' columns
    cosines, moments = seen.astype(np.float32) @ picture, []
    for _ in range(top):
        peak = int(cosines.argmax())
        if (best := float(cosines[peak])) == -np.inf:
            break
        unlike = np.flatnonzero(cosines < best - _SAME_SCENE)
        first = int(unlike[unlike < peak].max(initial=-1)) + 1
        stop = int(unlike[unlike > peak].min(initial=len(cosines)))
        moments.append((round(first / fps, 2), round(min(stop / fps, duration), 2), round(best, 6)))
        cosines[first:stop] = -np.inf
    return moments

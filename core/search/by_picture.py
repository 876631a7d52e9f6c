"""The frames that look like a given picture."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from crossreel.core.inference.file_features import FileEncoder
from crossreel.core.runtime.errors import UserError

_EVEN_ODDS, _SLOPE = 0.8, 30.0
_SAME_SCENE = 0.1
"""How far below a moment's best cosine its other frames may be."""


def still_encoder(files: FileEncoder) -> FileEncoder:
    return FileEncoder(files.encoder, replace(files.sampling, fps=None), keep=False)


def encode_picture(files: FileEncoder, path: Path) -> np.ndarray:
    (features,) = still_encoder(files).encode([path])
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
    cosines, moments = frames.astype(np.float32) @ picture, []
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

"""Between frames and the 2-second clips that the highlight protocol rates at any frame rate."""

import numpy as np

from crossreel.core.types import SALIENCY_CLIP_SECONDS, Query

_TOP_RATING = 4


def by_frame(query: Query, frames: int, duration: float, fps: float) -> np.ndarray:
    """How well each frame shows the query, 0 to 1. Unrated, that is whether it is in a window."""
    centres = np.arange(frames) + 0.5
    saliency = np.zeros(frames, np.float32)
    if query.saliency:
        rated = {clip: sum(row) / (_TOP_RATING * len(row)) for clip, row in query.saliency.items()}
        clips = (centres / fps / SALIENCY_CLIP_SECONDS).astype(int).tolist()
        saliency[:] = np.clip([rated.get(clip, 0.0) for clip in clips], 0, 1)
    else:
        for start, end in query.usable_windows(duration):
            saliency[(centres >= start * fps) & (centres < end * fps)] = 1
    return saliency


def by_rated_clip(saliency: np.ndarray, duration: float, fps: float) -> list[float]:
    """The mean over each clip's frames."""
    clips = max(1, int(duration / SALIENCY_CLIP_SECONDS + 0.25))
    edges = np.minimum(np.arange(clips + 1) * SALIENCY_CLIP_SECONDS * fps, len(saliency))
    running = np.interp(edges, np.arange(len(saliency) + 1), np.append(0, saliency.cumsum()))
    return (np.diff(running) / np.maximum(np.diff(edges), 1e-9)).round(6).tolist()

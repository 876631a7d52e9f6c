"""From per-frame outputs to ranked windows in seconds."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from crossreel.core.metrics.moments import iou
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.paper.heads import SALIENCY, SCORE, Head
from crossreel.core.models.vmrnet.saliency import by_rated_clip
from crossreel.core.types import Prediction

_SHORTEST_CLIPS = 0.1


def soft_nms(
    windows: np.ndarray, scores: np.ndarray, top: int, sigma: float, most_overlap: float
) -> np.ndarray:
    """[samples, top, 3] of start, end and score. Negative scores mark padding, in and out."""
    scores, samples, kept = scores.copy(), np.arange(len(scores)), []
    for _ in range(min(top, scores.shape[1])):
        best = scores.argmax(1)
        kept.append(np.column_stack([windows[samples, best], scores[samples, best]]))
        overlap = iou(windows[samples, best][:, None], windows)[:, 0]
        scores *= np.exp(-(overlap**2) / sigma)
        scores[overlap > most_overlap] = scores[samples, best] = -1
    return np.stack(kept, 1)


def decode(
    head: Head,
    outputs: Tensor,
    videos: Segments,
    durations: Sequence[float],
    fps: float,
    config: ModelConfig,
    top: int,
) -> list[Prediction]:
    """One prediction for each duration; the filler sample after them is ignored."""
    offsets = videos.offsets[: len(durations) + 1].cpu().numpy()
    lengths, rows = np.diff(offsets), offsets[-1]
    is_frame = np.arange(lengths.max()) < lengths[:, None]
    probs = outputs[:rows].double().sigmoid().cpu().numpy()
    windows, scores = np.zeros((*is_frame.shape, 2)), np.full(is_frame.shape, -1.0)
    windows[is_frame] = head.windows(outputs, videos)[:rows].cpu().numpy() / fps
    scores[is_frame] = probs[:, SCORE]
    ends, shortest = np.array(durations)[:, None], _SHORTEST_CLIPS / fps
    windows[..., 0] = windows[..., 0].clip(0, np.maximum(ends - shortest, 0))
    windows[..., 1] = windows[..., 1].clip(windows[..., 0] + shortest, ends)
    ranked = soft_nms(windows, scores, top, config.nms_sigma, config.nms_iou)
    ranked[..., :2] = np.minimum(ranked[..., :2].round(2), ends[..., None])

    predictions = []
    for sample, duration in enumerate(durations):
        saliency = probs[offsets[sample] : offsets[sample + 1], SALIENCY]
        found = ranked[sample][ranked[sample, :, 2] >= 0].round(6)
        predictions.append(Prediction(found.tolist(), by_rated_clip(saliency, duration, fps)))
    return predictions

"""The backbone's own similarity of a sentence to a clip: to its mean, and to its best frame."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.dual_encoding.encoders import Sequences
from crossreel.core.models.hubness import hubness

_KEY_FRAMES = 8


def of_videos(
    frames: Tensor, clips: Sequences, bank: Tensor, hidden: Tensor | None = None,
    pooled: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """[clips, 1 + key frames, width + 1]: the mean, then evenly spread frames, each followed by a
    column that subtracts its hubness. `pooled` is that mean, if the caller has it."""
    pooled = F.normalize(clips.mean(frames)) if pooled is None else pooled
    spread = (torch.arange(_KEY_FRAMES, device=frames.device) + 0.5) / _KEY_FRAMES
    offsets = clips.segments.offsets[:-1]
    chosen = offsets[:-1, None] + (spread * offsets.diff()[:, None]).long()
    views = torch.cat([pooled[:, None], frames[chosen]], 1)
    return torch.cat([views, -hubness(views, bank, hidden)[..., None]], 2)


def of_texts(embeddings: Tensor) -> Tensor:
    """[texts, 1, width + 1]."""
    return F.pad(embeddings.float(), (0, 1), value=1.0)[:, None]


def similarity(queries: Tensor, gallery: Tensor) -> Tensor:
    """Either may be the videos."""
    cosines = torch.einsum("qad,gbd->qgab", queries, gallery).flatten(2)
    return (cosines[..., 0] + cosines[..., 1:].amax(2)) / 2

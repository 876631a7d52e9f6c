"""VMRNet's targets and loss."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.packing import pack
from crossreel.core.models.vmrnet.config import LossConfig
from crossreel.core.models.vmrnet.heads import SALIENCY, Head, Targets
from crossreel.core.models.vmrnet.inputs import Inputs
from crossreel.core.types import SALIENCY_CLIP_SECONDS, Query

_TOP_RATING = 4


def sample_targets(
    head: Head, query: Query, frames: int, duration: float, fps: float
) -> dict[str, np.ndarray]:
    windows = [(start * fps, end * fps) for start, end in query.usable_windows(duration)]
    centres = np.arange(frames) + 0.5
    saliency = np.zeros(frames, np.float32)
    if query.saliency:
        rated = {clip: sum(row) / (_TOP_RATING * len(row)) for clip, row in query.saliency.items()}
        clips = (centres / fps / SALIENCY_CLIP_SECONDS).astype(int).tolist()
        saliency[:] = np.clip([rated.get(clip, 0.0) for clip in clips], 0, 1)
    else:
        for start, end in windows:
            saliency[(centres >= start) & (centres < end)] = 1
    return head.targets(windows, frames) | {"saliency": saliency}


def collate_targets(
    samples: Sequence[dict[str, np.ndarray]], rows: int, per_moment: float, per_frame: float
) -> Targets:
    """`per_moment` and `per_frame` are one over the step's counts, so workers' parts add up."""
    lengths = [len(sample["weight"]) for sample in samples]
    shares = {"per_moment": per_moment, "per_frame": per_frame}
    return {name: pack([sample[name] for sample in samples], rows) for name in samples[0]} | {
        name: pack([np.full(sum(lengths), share, np.float32)], rows)
        for name, share in shares.items()
    }


def losses(
    head: Head,
    final: Tensor,
    aligned: Tensor | None,
    inputs: Inputs,
    targets: Targets,
    weights: LossConfig,
) -> dict[str, Tensor]:
    def terms(outputs: Tensor) -> dict[str, Tensor]:
        by_frame = head.losses(outputs, targets, inputs.videos)
        sums = {name: (loss * targets["per_moment"]).sum() for name, loss in by_frame.items()}
        sums["saliency"] = F.binary_cross_entropy_with_logits(
            outputs[:, SALIENCY], targets["saliency"], targets["per_frame"], reduction="sum"
        )
        return {name: getattr(weights, name) * total for name, total in sums.items()}

    if aligned is None:
        return terms(final)
    return terms(final) | {"alignment": torch.stack([*terms(aligned).values()]).sum()}

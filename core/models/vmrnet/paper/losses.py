"""The paper's targets and loss."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.packing import pack
from crossreel.core.models.vmrnet.config import LossConfig
from crossreel.core.models.vmrnet.inputs import Inputs
from crossreel.core.models.vmrnet.paper.heads import SALIENCY, Head, Targets
from crossreel.core.models.vmrnet.saliency import by_frame
from crossreel.core.types import Query


def sample_targets(
    head: Head, query: Query, frames: int, duration: float, fps: float
) -> dict[str, np.ndarray]:
    windows = [(start * fps, end * fps) for start, end in query.usable_windows(duration)]
    return head.targets(windows, frames) | {"saliency": by_frame(query, frames, duration, fps)}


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
        each = head.losses(outputs, targets, inputs.videos)
        sums = {name: (loss * targets["per_moment"]).sum() for name, loss in each.items()}
        sums["saliency"] = F.binary_cross_entropy_with_logits(
            outputs[:, SALIENCY], targets["saliency"], targets["per_frame"], reduction="sum"
        )
        return {name: getattr(weights, name) * total for name, total in sums.items()}

    if aligned is None:
        return terms(final)
    return terms(final) | {"alignment": torch.stack([*terms(aligned).values()]).sum()}

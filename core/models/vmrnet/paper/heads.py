"""A head turns windows into per-frame targets, scores its outputs against them, and
gives every frame one window. Times here are in clips; frame i stands for [i, i + 1)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.packing import Segments
from crossreel.core.types import Window

Targets = dict[str, Tensor]
SALIENCY, SCORE = 0, 1
"""The first two channels of every head."""


class Head(ABC):
    initial_bias: tuple[float, ...]

    @abstractmethod
    def prior(self, inside: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Outputs from each frame's log-odds of lying in, starting and ending a moment."""

    @abstractmethod
    def targets(self, windows: Sequence[Window], frames: int) -> dict[str, np.ndarray]:
        """Per-frame arrays for one sample. `weight` sums to its number of moments."""

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Targets, videos: Segments) -> dict[str, Tensor]:
        """Per-frame `score`, `extent` and `offset` losses, before division by the moments."""

    @abstractmethod
    def windows(self, outputs: Tensor, videos: Segments) -> Tensor:
        """[frames, 2]: the start and end that each frame proposes."""


class CentreHead(Head):
    """The paper's: a heat map of centres, with a width and an offset at each."""

    WIDTH, OFFSET = 2, 3
    initial_bias = (0.0, -2.19, 0.0, 0.0)

    def prior(self, inside: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        return F.pad(torch.stack([inside, inside], 1), (0, 2))

    def targets(self, windows: Sequence[Window], frames: int) -> dict[str, np.ndarray]:
        heat, width, offset, weight = np.zeros((4, frames), np.float32)
        for start, end in windows:
            centre, extent = (start + end - 1) / 2, end - 1 - start
            cell, radius = int(np.clip(centre, 0, frames - 1)), int(0.2 * max(extent, 0))
            near = np.arange(max(cell - radius, 0), min(cell + radius + 1, frames))
            bell = np.exp(-((near - cell) ** 2) / (2 * (0.2 * (radius + 1)) ** 2))
            heat[near] = np.maximum(heat[near], bell)
            width[cell], offset[cell], weight[cell] = extent, centre - cell, 1
        return {"background": (1 - heat) ** 4, "width": width, "offset": offset, "weight": weight}

    def losses(self, outputs: Tensor, targets: Targets, videos: Segments) -> dict[str, Tensor]:
        logit, weight = outputs[:, SCORE], targets["weight"]
        prob = logit.sigmoid()
        return {
            "score": weight * (1 - prob) ** 2 * F.softplus(-logit)
            + targets["background"] * prob**2 * F.softplus(logit),
            "extent": weight * (outputs[:, self.WIDTH] - targets["width"]).abs(),
            "offset": weight * (outputs[:, self.OFFSET] - targets["offset"]).abs(),
        }

    def windows(self, outputs: Tensor, videos: Segments) -> Tensor:
        centre, half = videos.before + outputs[:, self.OFFSET], outputs[:, self.WIDTH] / 2
        return torch.stack([centre - half, centre + half + 1], 1)

"""The two heads. Each turns windows into per-frame targets, scores its outputs against them, and
gives every frame one window. Times here are in clips; frame i stands for [i, i + 1)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.packing import Segments
from crossreel.core.types import Window, frame_range

Targets = dict[str, Tensor]
SALIENCY, SCORE = 0, 1
"""The first two channels of every head."""


def _iou(first: Tensor, second: Tensor) -> Tensor:
    inner, outer = torch.minimum(first, second), torch.maximum(first, second)
    return ((inner[:, 1] - outer[:, 0]) / (outer[:, 1] - inner[:, 0]).clamp_min(1e-6)).clamp(0, 1)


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


class BoundaryHead(Head):
    """Each frame of a moment picks the moment's first and last frame.

    From frame t, the score of starting at s is START[s] + LEFT[s] + ... + LEFT[t], and ends are
    the mirror image. Running sums give every softmax and best choice in linear time, for moments
    of any length. SCORE estimates the IoU of the window that results.
    """

    START, LEFT, START_SHIFT, END, RIGHT, END_SHIFT = range(2, 8)
    initial_bias = (0.0,) * 8
    _WALL = 1e6
    """The cost of crossing into another sample, which lets one scan serve the whole batch."""

    def prior(self, inside: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        no_shift = torch.zeros_like(inside)
        return torch.stack([inside, inside, starts, inside, no_shift, ends, inside, no_shift], 1)

    def targets(self, windows: Sequence[Window], frames: int) -> dict[str, np.ndarray]:
        back, ahead = np.zeros((2, frames), np.int64)
        weight, window = np.zeros(frames, np.float32), np.zeros((frames, 2), np.float32)
        for start, end in sorted(windows, key=lambda w: w[0] - w[1]):  # the shortest has the say
            inside = np.arange(*frame_range((start, end), frames))
            back[inside], ahead[inside] = inside - inside[0], inside[-1] - inside
            weight[inside], window[inside] = 1 / len(inside), (start, end)
        balance = np.full(frames, len(windows) / max(int((weight > 0).sum()), 1), np.float32)
        return {
            "back": back,
            "ahead": ahead,
            "window": window,
            "weight": weight,
            "balance": balance,
        }

    def _potentials(self, outputs: Tensor, videos: Segments) -> Tensor:
        """[2, frames]: starts in order, and ends in reverse, so that both scans run forwards."""
        edge = torch.stack([outputs[:, self.START], outputs[:, self.END].flip(0)]).double()
        step = torch.stack([outputs[:, self.LEFT], outputs[:, self.RIGHT].flip(0)]).double()
        sample = torch.stack([videos.owner, videos.owner[-1] - videos.owner.flip(0)])
        return edge + step - step.cumsum(1) + self._WALL * sample.double()

    def _window(self, outputs: Tensor, videos: Segments, first: Tensor, last: Tensor) -> Tensor:
        start = videos.before[first] + outputs[:, self.START_SHIFT].gather(0, first)
        end = videos.before[last] + 1 + outputs[:, self.END_SHIFT].gather(0, last)
        return torch.stack([start, end], 1)

    def windows(self, outputs: Tensor, videos: Segments) -> Tensor:
        first, last_reversed = self._potentials(outputs, videos).cummax(1).indices
        return self._window(outputs, videos, first, len(outputs) - 1 - last_reversed.flip(0))

    def losses(self, outputs: Tensor, targets: Targets, videos: Segments) -> dict[str, Tensor]:
        weight, truth = targets["weight"], targets["window"]
        rows = torch.arange(len(outputs), device=outputs.device)
        first, last = rows - targets["back"], rows + targets["ahead"]
        potentials = self._potentials(outputs, videos)
        chosen = potentials.gather(1, torch.stack([first, rows - targets["ahead"].flip(0)]))
        nll = (potentials.logcumsumexp(1) - chosen).float()

        quality = (weight > 0) * _iou(self.windows(outputs.detach(), videos), truth)
        miss = F.binary_cross_entropy_with_logits(outputs[:, SCORE], quality, reduction="none")
        return {
            "score": targets["balance"] * miss,
            "extent": weight * (nll[0] + nll[1].flip(0)),
            "offset": weight * (self._window(outputs, videos, first, last) - truth).abs().sum(1),
        }


HEADS: dict[str, Head] = {"centre": CentreHead(), "boundaries": BoundaryHead()}

"""The three levels of encoding, on packed sequences, so that no padding exists to leak."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from crossreel.core.models.dual_encoding.gru import BiGRU
from crossreel.core.models.packing import Segments, pack
from crossreel.core.world import World


class Sequences(NamedTuple):
    values: Tensor
    segments: Segments
    by_time: Tensor
    """The rows in the order that a GRU takes them: step by step, longest sequence first."""
    by_sample: Tensor
    """The inverse of `by_time`."""
    running: list[int]
    """How many sequences reach each step."""

    @classmethod
    def of(cls, sequences: Sequence[np.ndarray]) -> "Sequences":
        lengths = np.array([len(sequence) for sequence in sequences])
        segments = Segments.of(lengths)
        step = segments.before.numpy()
        by_time = np.lexsort((-lengths[segments.owner.numpy()], step))
        order = torch.from_numpy(by_time)
        return cls(pack(sequences), segments, order, order.argsort(), np.bincount(step).tolist())


class TemporalLevels(nn.Module):
    """Levels two and three: a biGRU's mean, and max-pooled convolutions over its outputs."""

    def __init__(self, inputs: int, gru: int, filters: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.gru = BiGRU(inputs, gru)
        self.sizes, self.filters = list(sizes), filters
        self.taps = nn.Linear(2 * gru, filters * sum(sizes), bias=False)
        self.bias = nn.Parameter(torch.zeros(filters * len(sizes)))
        self.width = 2 * gru + filters * len(sizes)

    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        segments = sequences.segments
        states = self.gru(rows.index_select(0, sequences.by_time), sequences.running)
        states = states.index_select(0, sequences.by_sample)
        taps = self.taps(states).split([size * self.filters for size in self.sizes], 1)
        peaks = [_convolve_and_pool(own.unflatten(1, (-1, self.filters)), segments) for own in taps]
        return torch.cat(
            [segments.mean(states.float()), (torch.cat(peaks, 1) + self.bias).relu()], 1
        )


def _convolve_and_pool(taps: Tensor, segments: Segments) -> Tensor:
    """Add each row's `taps`, [rows, size, filters], into the windows that hold it; take the best.

    A sequence of n rows has n + size - 1 windows, as with zeros on both sides.
    """
    rows, size, filters = taps.shape
    samples = len(segments.offsets) - 1
    first = torch.arange(rows, device=taps.device) + (size - 1) * segments.owner
    windows = (first[:, None] + torch.arange(size, device=taps.device)).flatten()
    sums = taps.new_zeros(rows + (size - 1) * samples, filters, dtype=torch.float32)
    sums = sums.index_add(0, windows, taps.flatten(0, 1).float())
    owner = segments.owner.new_zeros(len(sums))
    owner[windows] = segments.owner[:, None].expand(-1, size).flatten()
    # Only the best window has a gradient, so find it first, and differentiate a plain gather.
    with torch.no_grad():
        index = owner[:, None].expand_as(sums)
        peaks = sums.new_zeros(samples, filters).scatter_reduce_(
            0, index, sums, "amax", include_self=False
        )
        number = torch.arange(1.0, len(sums) + 1, device=sums.device)[:, None]
        at_peak = (sums - peaks[owner]).sign_().add_(1).mul_(number)
        best = torch.zeros_like(peaks).scatter_reduce_(0, index, at_peak, "amax")
    return sums.gather(0, best.nan_to_num_().long().sub_(1).clamp_min_(0))


class GlobalBatchNorm(nn.BatchNorm1d):
    """Statistics over every worker's samples. Rows with no `weight` do not count."""

    def forward(
        self, rows: Tensor, weight: Tensor | None = None, world: World | None = None
    ) -> Tensor:
        """`weight`, [rows, 1], sums to one over all workers."""
        rows = rows.float()
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean, self.running_var
        if self.training and weight is not None and world is not None:
            mean = world.sum((weight * rows).sum(0))
            variance = world.sum((weight * (rows - mean).square()).sum(0))
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(variance.detach(), 0.1)
        return torch.addcmul(self.bias, rows - mean, self.weight * (variance + self.eps).rsqrt())

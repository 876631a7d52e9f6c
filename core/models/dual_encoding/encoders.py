"""The three levels of encoding, on packed sequences, so that no padding lies between them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossreel.core.models.packing import Rows, Segments, bucket, pack, with_filler
from crossreel.core.runtime.world import World
from crossreel.kernels.gru import bidirectional_gru


class Sequences(NamedTuple):
    """One filler sequence follows the real ones, and brings the rows up to a bucket's size."""

    values: Tensor
    segments: Segments
    steps: int
    """At least the longest real sequence's length."""

    @classmethod
    def of(cls, sequences: Sequence[Rows], few_shapes: bool = False) -> "Sequences":
        lengths = with_filler([len(sequence) for sequence in sequences], few_shapes)
        longest = max(lengths[:-1])
        steps = bucket(longest, 1) if few_shapes else longest
        return cls(pack(sequences, sum(lengths)), Segments.of(lengths), steps)

    def mean(self, rows: Tensor) -> Tensor:
        return self.segments.mean(rows)[:-1]


class BiGRU(nn.Module):
    """`torch.nn.GRU`'s parameters, with the two directions stacked."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.drive = nn.Linear(inputs, 2 * 3 * width)
        self.weight = nn.Parameter(torch.empty(2, 3 * width, width))
        self.bias = nn.Parameter(torch.empty(2, 3 * width))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(width**-0.5), width**-0.5)

    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        driven, offsets = self.drive(rows).unflatten(1, (2, -1)), sequences.segments.offsets[:-1]
        states = bidirectional_gru(driven, self.weight, self.bias, offsets, sequences.steps)
        return states.flatten(1)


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
        segments, states = sequences.segments, self.gru(rows, sequences)
        taps = self.taps(states).split([size * self.filters for size in self.sizes], 1)
        peaks = [_convolve_and_pool(own.unflatten(1, (-1, self.filters)), segments) for own in taps]
        return torch.cat([sequences.mean(states), (torch.cat(peaks, 1)[:-1] + self.bias).relu()], 1)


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
        """`weight`, [rows, 1], sums to one over all workers. Default: these rows, evenly."""
        rows = rows.float()
        assert self.running_mean is not None and self.running_var is not None
        mean, variance = self.running_mean, self.running_var
        if self.training:
            world = world or World()
            weight = torch.full_like(rows[:, :1], 1 / len(rows)) if weight is None else weight
            mean = world.sum((weight * rows).sum(0))
            variance = world.sum((weight * (rows - mean).square()).sum(0))
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(variance.detach(), 0.1)
        return torch.addcmul(self.bias, rows - mean, self.weight * (variance + self.eps).rsqrt())

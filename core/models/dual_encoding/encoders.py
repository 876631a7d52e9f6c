"""The three levels of encoding, on packed sequences, so that no padding lies between them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossreel.core.models.packing import Rows, Segments, pack, with_filler
from crossreel.kernels.gru import bidirectional_gru


class Sequences(NamedTuple):
    """One filler sequence follows the real ones, and brings the rows up to a bucket's size."""

    values: Tensor
    segments: Segments

    @classmethod
    def of(cls, sequences: Sequence[Rows], few_shapes: bool = False) -> "Sequences":
        lengths = with_filler([len(sequence) for sequence in sequences], few_shapes)
        return cls(pack(sequences, sum(lengths)), Segments.of(lengths))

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
        states = bidirectional_gru(driven, self.weight, self.bias, offsets)
        return states.flatten(1)


class TemporalLevels(nn.Module):
    """Levels two and three: a biGRU's mean, and max-pooled convolutions over its outputs."""

    window_of_tap: Tensor

    def __init__(self, inputs: int, gru: int, filters: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.gru = BiGRU(inputs, gru)
        self.sizes, self.filters = list(sizes), filters
        self.taps = nn.Linear(2 * gru, filters * sum(sizes), bias=False)
        self.bias = nn.Parameter(torch.zeros(filters * len(sizes)))
        self.width = 2 * gru + filters * len(sizes)
        # Windows are laid out as [position, size]. This is each tap's place from its row's first.
        places = [tap * len(sizes) + n for n, size in enumerate(sizes) for tap in range(size)]
        self.register_buffer("window_of_tap", torch.tensor(places), persistent=False)

    def forward(self, rows: Tensor, sequences: Sequences) -> Tensor:
        states = self.gru(rows, sequences)
        peaks = self._convolve_and_pool(self.taps(states), sequences.segments)
        return torch.cat([sequences.mean(states), (peaks + self.bias).relu()], 1)

    def _convolve_and_pool(self, taps: Tensor, segments: Segments) -> Tensor:
        """Add each row's taps into the windows that hold it, and take each real sequence's best.

        A sequence of n rows has n + size - 1 windows, as with zeros on both sides. All sizes get
        room for the largest one's, so that they share each launch.
        """
        rows, samples, sizes = len(taps), len(segments.offsets) - 1, len(self.sizes)
        spare = max(self.sizes) - 1
        positions = rows + spare * samples
        first = torch.arange(rows, device=taps.device).add_(segments.owner, alpha=spare)
        windows = self.window_of_tap.add(first[:, None], alpha=sizes)
        sums = taps.new_full((positions * sizes, self.filters), -torch.inf, dtype=torch.float32)
        sums.index_fill_(0, windows.flatten(), 0)
        sums = sums.index_add_(0, windows.flatten(), taps.view(-1, self.filters).float())
        sums = sums.view(positions, -1)
        # Only the best window has a gradient, so find it first, and differentiate a plain gather.
        with torch.no_grad():
            owner = segments.owner.new_empty(positions)
            owner[windows // sizes] = segments.owner[:, None]
            index = owner[:, None].expand_as(sums)
            peaks = sums.new_full((samples, sums.shape[1]), -torch.inf)
            peaks.scatter_reduce_(0, index, sums, "amax")
            number = torch.arange(float(positions), device=sums.device)[:, None]
            at_peak = peaks.index_select(0, owner).eq_(sums).mul_(number)
            best = peaks.zero_().scatter_reduce_(0, index, at_peak, "amax")
        return sums.gather(0, best[:-1].long())


class WeightedBatchNorm(nn.BatchNorm1d):
    """Rows with no `weight` do not count."""

    def forward(self, rows: Tensor, weight: Tensor | None = None) -> Tensor:
        """`weight`, [rows, 1], sums to one. Default: even."""
        assert self.running_mean is not None and self.running_var is not None
        if self.training:
            weight = torch.full_like(rows[:, :1], 1 / len(rows)) if weight is None else weight
            mean = (weight * rows).sum(0)
            centred = rows - mean
            variance = (weight * centred.square()).sum(0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(variance.detach(), 0.1)
        else:
            centred, variance = rows - self.running_mean, self.running_var
        return torch.addcmul(self.bias, centred, self.weight * (variance + self.eps).rsqrt())

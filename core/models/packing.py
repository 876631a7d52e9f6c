"""Samples laid end to end, with no padding between them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

Rows: TypeAlias = np.ndarray | Tensor
"""A tensor where features are kept on the device."""


class Segments(NamedTuple):
    """Which sample each packed row belongs to."""

    offsets: Tensor
    """[samples + 1], int32."""
    owner: Tensor
    before: Tensor
    """For each row, how many rows of its sample precede it."""
    after: Tensor

    @classmethod
    def of(cls, lengths: Sequence[int] | np.ndarray) -> "Segments":
        offsets = offsets_of(lengths).numpy()
        owner = np.repeat(np.arange(len(lengths)), lengths)
        rows = np.arange(len(owner))
        parts = offsets, owner, rows - offsets[owner], offsets[owner + 1] - 1 - rows
        return cls(*map(torch.from_numpy, parts))

    def shift(self, values: Tensor, by: int) -> Tensor:
        """Each row's neighbour `by` rows earlier (later, if negative); zero past the ends."""
        inside = self.before >= by if by > 0 else self.after >= -by
        return values.roll(by, 0) * inside[:, None]

    def spread(self, values: Tensor) -> Tensor:
        """Each row's sample's value. Unlike indexing, this has a repeatable gradient on a CPU."""
        return values.index_select(0, self.owner)

    def sum(self, values: Tensor) -> Tensor:
        totals = values.new_zeros(len(self.offsets) - 1, *values.shape[1:])
        return totals.index_add(0, self.owner, values)

    def mean(self, values: Tensor) -> Tensor:
        counts = self.offsets.diff().clamp_min(1)
        return self.sum(values) / counts.view(-1, *[1] * (values.ndim - 1))

    def max(self, values: Tensor) -> Tensor:
        owner = self.owner.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
        peaks = values.new_zeros(len(self.offsets) - 1, *values.shape[1:])
        return peaks.scatter_reduce(0, owner, values, "amax", include_self=False)


def offsets_of(lengths: Sequence[int] | np.ndarray) -> Tensor:
    return torch.from_numpy(np.cumsum([0, *lengths], dtype=np.int32))


def bucket(size: int, per_doubling: int) -> int:
    """Round up to one of a few sizes. Matrix libraries and CUDA graphs prepare each shape once."""
    step = max(8, (1 << max(size - 1, 1).bit_length() - 1) // per_doubling)
    return -(-size // step) * step


def with_filler(lengths: list[int], few_shapes: bool) -> list[int]:
    """Add a sample that brings the total up to a bucket's size. `few_shapes` pads further, so that
    an epoch needs few CUDA graphs."""
    return [*lengths, bucket(sum(lengths) + 1, 4 if few_shapes else 32) - sum(lengths)]


def pack(arrays: Sequence[Rows], rows: int | None = None) -> Tensor:
    """The arrays end to end, then zeros up to `rows`."""
    used, first = sum(map(len, arrays)), arrays[0]
    if isinstance(first, Tensor):
        zeros = first.new_zeros((rows or used) - used, *first.shape[1:])
        return torch.cat([*cast(Sequence[Tensor], arrays), zeros])
    packed = np.empty((rows or used, *first.shape[1:]), first.dtype)
    np.concatenate(arrays, out=packed[:used])
    packed[used:] = 0
    return torch.from_numpy(packed)

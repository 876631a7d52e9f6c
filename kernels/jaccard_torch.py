"""The two sums of the generalised Jaccard similarity on a CPU, in tiles that stay in its cache."""

import torch
from torch import Tensor

_VALUES_PER_THREAD = 1 << 19


def min_sums(first: Tensor, second: Tensor, out: Tensor) -> None:
    pairs = max(1, _VALUES_PER_THREAD * torch.get_num_threads() // first.shape[1])
    rows = min(len(first), 40)
    columns = max(1, pairs // rows)
    tile = first.new_empty(rows, columns, first.shape[1])
    for some, out_rows in zip(first[:, None].split(rows), out.split(rows), strict=True):
        for others, sums in zip(second.split(columns), out_rows.split(columns, 1), strict=True):
            smaller = torch.minimum(some, others, out=tile[: len(some), : len(others)])
            torch.sum(smaller, 2, out=sums)


def step_sums(first: Tensor, second: Tensor, weights: Tensor, out: Tensor) -> None:
    """The step is (1 - sign(a - b)) / 2, and the L1 distance's gradient sums those signs."""
    for some, own, sums in zip(*(rows.split(4) for rows in (first, weights, out)), strict=True):
        signs = torch.ops.aten._cdist_backward(own, some, second, 1.0, own)
        torch.sub(own.sum(1, keepdim=True), signs, out=sums)
    out.mul_(0.5)

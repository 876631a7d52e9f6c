"""The two sums of the generalised Jaccard similarity, in PyTorch."""

import torch
from torch import Tensor

_VALUES_PER_THREAD, _VALUES_ON_A_GPU = 1 << 19, 1 << 26


def min_sums(first: Tensor, second: Tensor, out: Tensor) -> None:
    """A CPU's tiles stay in its cache. A GPU's are large, to save launches."""
    values = _VALUES_PER_THREAD * torch.get_num_threads() if first.is_cpu else _VALUES_ON_A_GPU
    pairs = max(1, values // first.shape[1])
    rows = min(len(first), 40)
    columns = max(1, pairs // rows)
    tile = first.new_empty(rows, columns, first.shape[1])
    for some, out_rows in zip(first[:, None].split(rows), out.split(rows), strict=True):
        for others, sums in zip(second.split(columns), out_rows.split(columns, 1), strict=True):
            smaller = torch.minimum(some, others, out=tile[: len(some), : len(others)])
            torch.sum(smaller, 2, out=sums)


def step_sums(first: Tensor, second: Tensor, weights: Tensor, out: Tensor) -> None:
    """The step is (1 - sign(a - b)) / 2, and the L1 distance's gradient sums those signs."""
    rows = 4 if first.is_cpu else max(1, _VALUES_ON_A_GPU // second.numel())
    for some, own, sums in zip(*(part.split(rows) for part in (first, weights, out)), strict=True):
        signs = torch.ops.aten._cdist_backward(own, some, second, 1.0, own)
        torch.sub(own.sum(1, keepdim=True), signs, out=sums)
    out.mul_(0.5)

"""The generalised Jaccard similarity, Σ min / Σ max, with no rows × columns × width tensor."""

from typing import Any

import torch
from torch import Tensor

from crossreel.kernels.dispatch import Backend, Example, Operation, wide

_TINY = 1e-12


def jaccard(first: Tensor, second: Tensor, backend: Backend | None = None) -> Tensor:
    """[m, n] in float32, from non-negative [m, width] and [n, width]. Two zero rows give 0."""
    if first.shape[1] != second.shape[1]:
        raise ValueError("both sets of rows must have one width")
    first, second = first.to(wide(first.dtype)), second.to(wide(first.dtype))
    return _Jaccard.apply(first, second, backend or JACCARD.backend(first))


def reference(first: Tensor, second: Tensor) -> Tensor:
    """The definition."""
    larger = torch.maximum(first[:, None], second).sum(2)
    return torch.minimum(first[:, None], second).sum(2) / larger.clamp_min(_TINY)


def _example(device: torch.device) -> Example:
    return Example(lambda backend, a, b: jaccard(a, b, backend), reference, [(20, 32), (35, 32)])


JACCARD = Operation("jaccard", _example)


@JACCARD.step
def _min_sums(first: Tensor, second: Tensor) -> list[Tensor]:
    return [first.new_empty(first.shape[0], second.shape[0])]


@JACCARD.step
def _step_sums(first: Tensor, second: Tensor, weights: Tensor) -> list[Tensor]:
    """out[i, k] = Σⱼ weights[i, j] · [first[i, k] < second[j, k]], where a tie counts half."""
    return [first.new_empty(first.shape)]


class _Jaccard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor, backend: Backend) -> Tensor:
        (shared,) = _min_sums[backend](first, second)
        union = (first.sum(1, keepdim=True) + second.sum(1)).sub_(shared).clamp_min_(_TINY)
        out = shared / union
        ctx.save_for_backward(first, second, union, out)
        ctx.backend = backend
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (first, second, union, out), step_sums = ctx.saved_tensors, _step_sums[ctx.backend]
        by_shared = d_out / union
        by_union = by_shared * out  # with its sign left out
        d_shared = by_shared + by_union
        d_first = step_sums(first, second, d_shared)[0] - by_union.sum(1, keepdim=True)
        return d_first, step_sums(second, first, d_shared.T)[0] - by_union.sum(0)[:, None], None

"""The generalised Jaccard similarity, Σ min / Σ max, with no rows × columns × width tensor."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from crossreel.kernels import dispatch, jaccard_torch

_TINY = 1e-12


def jaccard(first: Tensor, second: Tensor) -> Tensor:
    """[m, n] in float32, from non-negative [m, width] and [n, width]. Two zero rows give 0."""
    if first.shape[1] != second.shape[1]:
        raise ValueError("both sets of rows must have one width")
    wide = torch.promote_types(first.dtype, torch.float32)
    first, second = first.to(wide), second.to(wide)
    shared = _min_sums(first, second)
    return shared / (first.sum(1, keepdim=True) + second.sum(1) - shared).clamp_min(_TINY)


def reference(first: Tensor, second: Tensor) -> Tensor:
    """The definition."""
    larger = torch.maximum(first[:, None], second).sum(2)
    return torch.minimum(first[:, None], second).sum(2) / larger.clamp_min(_TINY)


def _backend(tensor: Tensor) -> ModuleType:
    return dispatch.triton_module("jaccard") if dispatch.uses_triton(tensor) else jaccard_torch


@torch.library.custom_op("crossreel::min_sums", mutates_args=())
def _min_sums(first: Tensor, second: Tensor) -> Tensor:
    out = first.new_empty(len(first), len(second))
    _backend(first).min_sums(first, second, out)
    return out


@torch.library.custom_op("crossreel::step_sums", mutates_args=())
def _step_sums(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """out[i, k] = Σⱼ weights[i, j] · [first[i, k] < second[j, k]], where a tie counts half."""
    out = first.new_empty(first.shape)
    _backend(first).step_sums(first, second, weights, out)
    return out


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
    first, second = ctx.saved_tensors
    return _step_sums(first, second, d_out), _step_sums(second, first, d_out.T)


_min_sums.register_fake(lambda first, second: first.new_empty(first.shape[0], second.shape[0]))
_step_sums.register_fake(lambda first, second, weights: first.new_empty(first.shape))
_min_sums.register_autograd(
    _differentiate, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)

"""Autocast's copies of the weights, made together. One by one, they take four launches a layer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import Linear


def linear_layers(model: nn.Module) -> list[nn.Linear]:
    """Those that autocast would cast. Another subclass may compute something else."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
        and type(layer) in (nn.Linear, Linear)
        and layer.weight.dtype == torch.float32
        and "forward" not in vars(layer)
    ]


@contextmanager
def cast_together(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Iterator[None]:
    """In the block, under autocast, the layers use weights that one launch has cast. One more
    casts their gradients back. The results are autocast's own."""
    weights = [own for layer in layers for own in (layer.weight, layer.bias) if own is not None]
    cast = iter(_Cast.apply(dtype, *weights) if weights else ())
    for layer in layers:
        weight, bias = next(cast), None if layer.bias is None else next(cast)
        vars(layer)["forward"] = partial(_linear, layer, weight, bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _linear(layer: nn.Linear, weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    if torch.is_autocast_enabled(input.device.type):
        return F.linear(input, weight, bias)
    return type(layer).forward(layer, input)


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies, trains = _copies(weights, dtype), ctx.needs_input_grad[1:]
        ctx.set_materialize_grads(False)  # an unused weight gets no gradient, and so no decay
        ctx.mark_non_differentiable(*(c for c, own in zip(copies, trains, strict=True) if not own))
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [own for own in gradients if own is not None]
        copies = iter(_copies(present, torch.float32) if present else ())
        return None, *(own if own is None else next(copies) for own in gradients)

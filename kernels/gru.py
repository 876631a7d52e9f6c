"""The recurrence of a bidirectional GRU over packed sequences.

cuDNN wants the lengths on the host, and so cannot be compiled or replayed as a graph. This reads
them on the device. Only the two passes over time are kernels.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from crossreel.kernels import dispatch, gru_torch


def bidirectional_gru(
    driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, steps: int
) -> Tensor:
    """Each row's two states, [rows, 2, width], in float32.

    `driven` is the inputs' part of the gates, [rows, 2, 3 width], in `torch.nn.GRU`'s order.
    `weight`, [2, 3 width, width], and `bias` are the recurrent ones. Sequences lie between the
    int32 `offsets`, and none is longer than `steps`. Rows after the last give zeros.
    """
    if driven.shape[1:] != weight.shape[:2] or weight.shape[:2] != (2, 3 * weight.shape[2]):
        raise ValueError("driven must be [rows, 2, 3 width], and weight [2, 3 width, width]")
    dtype = dispatch.compute_dtype(driven)
    parts = driven.to(dtype), weight.to(dtype), bias.float(), offsets
    return _Recurrence.apply(*(part.contiguous() for part in parts), steps)


def reference(driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, steps: int) -> Tensor:
    """The definition, one row at a time."""
    nothing = driven.new_zeros(weight.shape[2])
    states = [[nothing, nothing] for _ in driven]
    for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
        for side, rows in enumerate([range(start, stop), range(stop - 1, start - 1, -1)]):
            state = nothing
            for row in rows:
                own, echo = driven[row, side].chunk(3), (weight[side] @ state + bias[side]).chunk(3)
                reset, update = (own[0] + echo[0]).sigmoid(), (own[1] + echo[1]).sigmoid()
                state = states[row][side] = (own[2] + reset * echo[2]).tanh().lerp(state, update)
    return torch.stack([torch.stack(pair) for pair in states])


def _backend(tensor: Tensor) -> ModuleType:
    return dispatch.triton_module("gru") if dispatch.uses_triton(tensor) else gru_torch


def _new_outputs(driven: Tensor, weight: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    shape = driven.shape[0], 2, weight.shape[2]
    return (
        driven.new_zeros(shape, dtype=torch.float32),
        driven.new_zeros(5, *shape, dtype=torch.float32),
    )


@torch.library.custom_op("crossreel::gru_states", mutates_args=())
def _states(
    driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, steps: int
) -> tuple[Tensor, Tensor]:
    """The states, then each one's reset, update, candidate, echo and previous state. The echo is
    the previous state's part of the candidate."""
    outputs = _new_outputs(driven, weight)
    _backend(driven).states(driven, weight, bias, offsets, steps, *outputs)
    return outputs


@torch.library.custom_op("crossreel::gru_carry_back", mutates_args=())
def _carry_back(
    d_states: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, offsets: Tensor, steps: int
) -> Tensor:
    """Each state's whole gradient: its own, and what reaches it through the states after it."""
    totals = d_states.clone(memory_format=torch.contiguous_format)
    _backend(totals).carry_back(
        totals, slopes.contiguous(), update.contiguous(), weight, offsets, steps
    )
    return totals


_states.register_fake(_new_outputs)
_carry_back.register_fake(lambda d_states, *unused: d_states.new_empty(d_states.shape))


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, steps: int
    ) -> Tensor:
        states, kept = _states(driven, weight, bias, offsets, steps)
        ctx.save_for_backward(weight, offsets, kept)
        ctx.steps = steps
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        weight, offsets, kept = ctx.saved_tensors
        reset, update, candidate, echo, before = kept.unbind()
        in_sequence = torch.arange(len(d_states), device=offsets.device) < offsets[-1]
        # How each gate's input moves the state does not depend on the gradient.
        by_candidate = torch.ops.aten.tanh_backward(
            in_sequence.float()[:, None, None] - update, candidate
        )
        by_reset = torch.ops.aten.sigmoid_backward(by_candidate * echo, reset)
        by_update = torch.ops.aten.sigmoid_backward(before - candidate, update)
        slopes = torch.stack([by_reset, by_update, by_candidate * reset], 2)
        totals = _carry_back(d_states, slopes, update, weight, offsets, ctx.steps)
        d_echo = slopes.mul_(totals[:, :, None])
        d_bias, d_gates = d_echo.sum(0).flatten(1), d_echo.to(weight.dtype)
        before = before.to(weight.dtype)
        d_weight = torch.stack([d_gates[:, s].flatten(1).T @ before[:, s] for s in range(2)])
        d_gates[:, :, 2] = by_candidate.mul_(totals)
        return d_gates.flatten(2), d_weight, d_bias, None, None

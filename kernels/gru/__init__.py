"""The recurrence of a bidirectional GRU over packed sequences.

cuDNN wants the lengths on the host, and so cannot be compiled or replayed as a graph. This reads
them on the device. Only the two passes over time are kernels.
"""

from typing import Any

import torch
from torch import Tensor

from crossreel.kernels.dispatch import Backend, Example, Operation, compute_dtype


def bidirectional_gru(
    driven: Tensor,
    weight: Tensor,
    bias: Tensor,
    offsets: Tensor,
    backend: Backend | None = None,
) -> Tensor:
    """Each row's two states, [rows, 2, width], in float32.

    `driven` is the inputs' part of the gates, [rows, 2, 3 width], in `torch.nn.GRU`'s order.
    `weight`, [2, 3 width, width], and `bias` are the recurrent ones. Sequences lie between the
    int32 `offsets`. Rows after the last give zeros.
    """
    if driven.shape[1:] != weight.shape[:2] or weight.shape[:2] != (2, 3 * weight.shape[2]):
        raise ValueError("driven must be [rows, 2, 3 width], and weight [2, 3 width, width]")
    dtype = compute_dtype(driven)
    parts = driven.to(dtype), weight.to(dtype), bias.float(), offsets
    backend = backend or GRU.backend(parts[0])
    return _Recurrence.apply(*(part.contiguous() for part in parts), backend)


def reference(driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Tensor:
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


def _example(device: torch.device) -> Example:
    offsets = torch.tensor([0, 1, 6], dtype=torch.int32, device=device)
    return Example(
        lambda backend, x, w, b: bidirectional_gru(x, (w - 0.25) / 2, b, offsets, backend),
        lambda x, w, b: reference(x, (w - 0.25) / 2, b, offsets),
        [(6, 2, 96), (2, 96, 32), (2, 96)],
    )


GRU = Operation("gru", _example)


@GRU.step
def _states(driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> list[Tensor]:
    """The states, then each one's reset, update, candidate, echo and previous state. The echo is
    the previous state's part of the candidate."""
    shape = driven.shape[0], 2, weight.shape[2]
    return [bias.new_zeros(shape), bias.new_zeros(5, *shape)]


@GRU.step
def _carry_back(
    d_states: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, offsets: Tensor
) -> list[Tensor]:
    """Each state's whole gradient: its own, and what reaches it through the states after it."""
    return [d_states.clone(memory_format=torch.contiguous_format)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        driven: Tensor,
        weight: Tensor,
        bias: Tensor,
        offsets: Tensor,
        backend: Backend,
    ) -> Tensor:
        states, kept = _states[backend](driven, weight, bias, offsets)
        ctx.save_for_backward(weight, offsets, kept)
        ctx.backend = backend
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
        totals = _carry_back[ctx.backend](d_states, slopes, update, weight, offsets)[0]
        d_echo = slopes.mul_(totals[:, :, None])
        d_bias, d_gates = d_echo.sum(0).flatten(1), d_echo.to(weight.dtype)
        before = before.to(weight.dtype)
        d_weight = torch.stack([d_gates[:, s].flatten(1).T @ before[:, s] for s in range(2)])
        d_gates[:, :, 2] = by_candidate.mul_(totals)
        return d_gates.flatten(2), d_weight, d_bias, None, None

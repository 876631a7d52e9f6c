"""A bidirectional GRU over packed sequences."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


class BiGRU(nn.GRU):
    """cuDNN on a GPU. On a CPU, PyTorch's backward pass makes a full-size gradient for every step,
    so the recurrence is differentiated here, with one product for all steps' weight gradients."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(inputs, hidden, bidirectional=True)

    def forward(self, rows: Tensor, running: list[int]) -> Tensor:  # type: ignore[override]
        """`rows` are ordered by step; `running` counts the sequences that reach each step."""
        if rows.is_cuda:
            with torch.autocast("cuda", enabled=False):  # it would pick fp16, with no loss scaling
                return super().forward(PackedSequence(rows.float(), torch.tensor(running)))[0].data
        steps = [
            slice(end - count, end) for count, end in zip(running, accumulate(running), strict=True)
        ]
        states = []
        for suffix, order in (("l0", steps), ("l0_reverse", steps[::-1])):
            weight, bias, recurrent, recurrent_bias = (
                getattr(self, f"{name}_{suffix}")
                for name in ("weight_ih", "bias_ih", "weight_hh", "bias_hh")
            )
            driven = nn.functional.linear(rows, weight, bias)
            states.append(
                _Recurrence.apply(driven, recurrent.to(driven.dtype), recurrent_bias, order)
            )
        return torch.cat(states, 1)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, driven: Tensor, weight: Tensor, bias: Tensor, steps: list[slice]
    ) -> Tensor:
        width = weight.shape[1]
        gates = driven.to(bias.dtype, copy=True)  # becomes reset, update and candidate
        states, before, echoes = (gates.new_empty(len(gates), width) for _ in range(3))
        state = gates.new_zeros(max(step.stop - step.start for step in steps), width)
        for step in steps:
            previous, own = state[: step.stop - step.start], gates[step]
            before[step] = previous
            echo = previous.to(weight.dtype) @ weight.T + bias
            echoes[step] = echo[:, 2 * width :]
            reset, update = own[:, : 2 * width].add_(echo[:, : 2 * width]).sigmoid_().chunk(2, 1)
            candidate = own[:, 2 * width :].addcmul_(reset, echoes[step]).tanh_()
            states[step] = torch.lerp(candidate, previous, update, out=previous)
        ctx.save_for_backward(weight, gates, before, echoes)
        ctx.steps, ctx.most = steps, len(state)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        weight, gates, before, echoes = ctx.saved_tensors
        reset, update, candidate = gates.chunk(3, 1)
        # How each gate's input moves the state does not depend on the gradient, so do it at once.
        by_candidate = torch.ops.aten.tanh_backward(1 - update, candidate)
        by_reset = torch.ops.aten.sigmoid_backward(by_candidate * echoes, reset)
        by_update = torch.ops.aten.sigmoid_backward(before - candidate, update)
        d_echo = torch.stack([by_reset, by_update, by_candidate * reset], 1)
        carried = gates.new_zeros(ctx.most, weight.shape[1])
        for step in reversed(ctx.steps):
            d_state = carried[: step.stop - step.start].add_(d_states[step])
            by_candidate[step] *= d_state
            through_gates = d_echo[step].mul_(d_state[:, None]).flatten(1).to(weight.dtype) @ weight
            d_state.mul_(update[step]).add_(through_gates)
        d_bias, narrow = d_echo.sum(0).flatten(), d_echo.to(weight.dtype)
        d_weight = narrow.flatten(1).T @ before.to(weight.dtype)
        narrow[:, 2] = by_candidate
        return narrow.flatten(1), d_weight, d_bias, None

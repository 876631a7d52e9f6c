"""The GRU's two passes over time in Triton, a launch each, with the gates fused into the matmul.

Tensors are viewed as cells, one for each row and direction. A program takes a few sequences in one
direction through all their steps, so programs never wait for each other.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _first_cells(offsets: tl.tensor, sequences: int, ROWS: tl.constexpr) -> tuple:
    """This program's sequences' first cells, the stride to the next, and their lengths."""
    sequence, side = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    start = tl.load(offsets + sequence, sequence < sequences, 0)
    stop = tl.load(offsets + sequence + 1, sequence < sequences, 0)
    return tl.where(side == 0, 2 * start, 2 * stop - 1).to(tl.int64), 2 - 4 * side, stop - start


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> Any:
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")


@triton.jit(do_not_specialize=["sequences", "cells"])
def states_kernel(
    Driven: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Kept: tl.tensor,
    cells: int, offsets: tl.tensor, sequences: int, width: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    first_cell, stride, length = _first_cells(offsets, sequences, ROWS)
    for step in range(tl.max(length)):
        cell, running = first_cell + step * stride, step < length
        previous, has_previous = Out + (cell - stride) * width, step < length * tl.minimum(step, 1)
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            in_width, gate = column < width, 3 * width * tl.program_id(1) + column
            reset = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(Bias + gate, in_width, 0.0)
            update = tl.zeros_like(reset) + tl.load(Bias + gate + width, in_width, 0.0)
            echo = tl.zeros_like(reset) + tl.load(Bias + gate + 2 * width, in_width, 0.0)
            for start in range(0, width, STEP):
                inner = start + tl.arange(0, STEP)
                known = has_previous & (inner[None, :] < width)
                state = tl.load(previous + inner[None, :], known, 0.0)
                weights = Weight + gate * width + inner[:, None]
                real = in_width & (inner[:, None] < width)
                reset = _dot(state, tl.load(weights, real, 0.0), reset)
                update = _dot(state, tl.load(weights + width * width, real, 0.0), update)
                echo = _dot(state, tl.load(weights + 2 * width * width, real, 0.0), echo)
            own, driven = running & in_width, Driven + 3 * width * cell + column
            reset = tl.sigmoid(reset + tl.load(driven, own, 0.0))
            update = tl.sigmoid(update + tl.load(driven + width, own, 0.0))
            pushed = reset * echo + tl.load(driven + 2 * width, own, 0.0)
            candidate = 2 * tl.sigmoid(2 * pushed) - 1
            before = tl.load(previous + column, has_previous & in_width, 0.0)
            place, part = cell * width + column, tl.cast(cells, tl.int64) * width
            tl.store(Out + place, candidate + update * (before - candidate), own)
            tl.store(Kept + place, reset, own)
            tl.store(Kept + part + place, update, own)
            tl.store(Kept + 2 * part + place, candidate, own)
            tl.store(Kept + 3 * part + place, echo, own)
            tl.store(Kept + 4 * part + place, before, own)
        tl.debug_barrier()  # the next step reads what this program's other threads have stored


@triton.jit(do_not_specialize=["sequences"])
def carry_back_kernel(
    Totals: tl.tensor, Slopes: tl.tensor, Update: tl.tensor, Weight: tl.tensor, offsets: tl.tensor,
    sequences: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """From the last step back, add what each cell passes on to the one before it."""
    first_cell, stride, length = _first_cells(offsets, sequences, ROWS)
    steps = tl.max(length)
    for from_end in range(1, steps):
        cell, running = first_cell + (steps - from_end) * stride, steps - from_end < length
        for first in range(0, width, COLUMNS):
            column = first + tl.arange(0, COLUMNS)[None, :]
            own, place = running & (column < width), cell * width + column
            carried = tl.load(Totals + place, own, 0.0) * tl.load(Update + place, own, 0.0)
            for gate in range(3):
                for start in range(0, width, STEP):
                    inner = start + tl.arange(0, STEP)
                    real = running & (inner[None, :] < width)
                    total = tl.load(Totals + cell * width + inner[None, :], real, 0.0)
                    slope = tl.load(Slopes + (3 * cell + gate) * width + inner[None, :], real, 0.0)
                    row = (3 * tl.program_id(1) + gate) * width + inner[:, None]
                    inside = (column < width) & (inner[:, None] < width)
                    weights = tl.load(Weight + row * width + column, inside, 0.0)
                    carried = _dot(total * slope, weights, carried)
            earlier = Totals + place - stride * width
            tl.store(earlier, tl.load(earlier, own, 0.0) + carried, own)
        tl.debug_barrier()


def _launch(kernel: Any, weight: Tensor, offsets: Tensor, *arguments: Tensor | int) -> None:
    """The fewest sequences that `tl.dot` takes, to spread a batch over the most programs. Those
    are still too few to share a multiprocessor, so each may use all the registers."""
    sequences = len(offsets) - 1
    columns, inner = (32, 16) if weight.dtype == torch.float32 else (64, 64)
    kernel[triton.cdiv(sequences, 16), 2](
        *arguments, offsets, sequences, weight.shape[2],
        ROWS=16, COLUMNS=columns, STEP=inner, num_warps=4, num_stages=3, maxnreg=255,
    )  # fmt: skip


def states(
    driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, out: Tensor, kept: Tensor
) -> None:
    _launch(states_kernel, weight, offsets, driven, weight, bias, out, kept, 2 * len(out))


def carry_back(
    d_states: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, offsets: Tensor,
    totals: Tensor,
) -> None:  # fmt: skip
    parts = totals, slopes.contiguous(), update.contiguous(), weight
    _launch(carry_back_kernel, weight, offsets, *parts)

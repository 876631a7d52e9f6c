"""The GRU's two passes over time in Triton: a launch a step, for both directions, with the gates
fused into the matmul. Tensors are viewed as cells, one for each row and direction."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _cells(offsets: tl.tensor, sequences: int, step: int, ROWS: tl.constexpr) -> tuple:
    """This program's sequences' cells at `step`, the stride to the next, and their lengths."""
    sequence, side = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(2)
    start = tl.load(offsets + sequence, sequence < sequences, 0)
    stop = tl.load(offsets + sequence + 1, sequence < sequences, 0)
    stride = 2 - 4 * side
    cell = tl.where(side == 0, 2 * start, 2 * stop - 1).to(tl.int64) + step * stride
    return cell, stride, stop - start


@triton.jit(do_not_specialize=["sequences", "cells", "step"])
def states_kernel(
    Driven: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, offsets: tl.tensor, Out: tl.tensor,
    Kept: tl.tensor, sequences: int, cells: int, width: int, step: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    cell, stride, length = _cells(offsets, sequences, step, ROWS)
    if tl.max(length) <= step:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    running, in_width = step < length, column < width
    previous = Out + (cell - stride) * width
    has_previous = step < length * tl.minimum(step, 1)
    gate = 3 * width * tl.program_id(2) + column
    reset = tl.zeros([ROWS, COLUMNS], tl.float32) + tl.load(Bias + gate, in_width, 0.0)
    update = tl.zeros_like(reset) + tl.load(Bias + gate + width, in_width, 0.0)
    echo = tl.zeros_like(reset) + tl.load(Bias + gate + 2 * width, in_width, 0.0)
    for start in range(0, width, STEP):
        inner = start + tl.arange(0, STEP)
        state = tl.load(previous + inner[None, :], has_previous & (inner[None, :] < width), 0.0)
        state = state.to(Weight.dtype.element_ty)
        weights, real = Weight + gate * width + inner[:, None], in_width & (inner[:, None] < width)
        reset = tl.dot(state, tl.load(weights, real, 0.0), reset, input_precision="tf32x3")
        weights += width * width
        update = tl.dot(state, tl.load(weights, real, 0.0), update, input_precision="tf32x3")
        weights += width * width
        echo = tl.dot(state, tl.load(weights, real, 0.0), echo, input_precision="tf32x3")
    own, driven = running & in_width, Driven + 3 * width * cell + column
    reset = tl.sigmoid(reset + tl.load(driven, own, 0.0))
    update = tl.sigmoid(update + tl.load(driven + width, own, 0.0))
    candidate = 2 * tl.sigmoid(2 * (reset * echo + tl.load(driven + 2 * width, own, 0.0))) - 1
    before = tl.load(previous + column, has_previous & in_width, 0.0)
    place, part = cell * width + column, tl.cast(cells, tl.int64) * width
    tl.store(Out + place, candidate + update * (before - candidate), own)
    tl.store(Kept + place, reset, own)
    tl.store(Kept + part + place, update, own)
    tl.store(Kept + 2 * part + place, candidate, own)
    tl.store(Kept + 3 * part + place, echo, own)
    tl.store(Kept + 4 * part + place, before, own)


@triton.jit(do_not_specialize=["sequences", "step"])
def carry_back_kernel(
    Totals: tl.tensor, Slopes: tl.tensor, Update: tl.tensor, Weight: tl.tensor, offsets: tl.tensor,
    sequences: int, width: int, step: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Add what the cells at `step` pass on to those before them."""
    cell, stride, length = _cells(offsets, sequences, step, ROWS)
    if tl.max(length) <= step:
        return
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    running, in_width = step < length, column < width
    own, place = running & in_width, cell * width + column
    carried = tl.load(Totals + place, own, 0.0) * tl.load(Update + place, own, 0.0)
    for gate in range(3):
        for start in range(0, width, STEP):
            inner = start + tl.arange(0, STEP)
            real = running & (inner[None, :] < width)
            d_echo = tl.load(Totals + cell * width + inner[None, :], real, 0.0)
            d_echo *= tl.load(Slopes + (3 * cell + gate) * width + inner[None, :], real, 0.0)
            row = (3 * tl.program_id(2) + gate) * width + inner[:, None]
            weights = tl.load(
                Weight + row * width + column, in_width & (inner[:, None] < width), 0.0
            )
            carried = tl.dot(d_echo.to(weights.dtype), weights, carried, input_precision="tf32x3")
    earlier = Totals + place - stride * width
    tl.store(earlier, tl.load(earlier, own, 0.0) + carried, own)


def launch_config(dtype: torch.dtype) -> dict[str, int]:
    """A step is small, so narrow tiles spread it over the whole GPU."""
    inner = 32 if dtype.itemsize == 2 else 16
    return {"ROWS": 64, "COLUMNS": 16, "STEP": inner, "num_warps": 4, "num_stages": 3}


def _launcher(kernel: Any, weight: Tensor, offsets: Tensor) -> Callable[..., None]:
    config, sequences, width = launch_config(weight.dtype), len(offsets) - 1, weight.shape[2]
    grid = triton.cdiv(sequences, config["ROWS"]), triton.cdiv(width, config["COLUMNS"]), 2
    return partial(kernel[grid], sequences=sequences, width=width, **config)


def states(
    driven: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor, steps: int, out: Tensor,
    kept: Tensor,
) -> None:  # fmt: skip
    launch = _launcher(states_kernel, weight, offsets)
    for step in range(steps):
        launch(driven, weight, bias, offsets, out, kept, cells=2 * len(out), step=step)


def carry_back(
    d_states: Tensor, slopes: Tensor, update: Tensor, weight: Tensor, offsets: Tensor, steps: int,
    totals: Tensor,
) -> None:  # fmt: skip
    launch = _launcher(carry_back_kernel, weight, offsets)
    slopes, update = slopes.contiguous(), update.contiguous()
    for step in range(steps - 1, 0, -1):
        launch(totals, slopes, update, weight, offsets, step=step)

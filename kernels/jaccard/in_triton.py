"""The two sums of the generalised Jaccard similarity, in Triton.

Neither is a matmul, so tensor cores cannot help. Each program keeps one output tile in registers
and adds one outer minimum, or outer comparison, at a time.
"""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows", "columns"])
def min_sums_kernel(
    A: tl.tensor, B: tl.tensor, Out: tl.tensor, rows: int, columns: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A is [width, rows] and B is [width, columns], so that each step reads adjacent values."""
    row = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a, b = A + row, B + column
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for _ in tl.range(width, loop_unroll_factor=4):
        total += tl.minimum(tl.load(a, row < rows, 0.0), tl.load(b, column < columns, 0.0))
        a, b = a + rows, b + columns
    tl.store(Out + row.to(tl.int64) * columns + column, total, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["rows", "others"])
def step_sums_kernel(
    A: tl.tensor, B: tl.tensor, Weights: tl.tensor, Out: tl.tensor, rows: int, others: int,
    width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A is [rows, width], B is [others, width] and Weights is [others, rows]."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    own, inside = row.to(tl.int64) * width + column, (row < rows) & (column < width)
    a = tl.load(A + own, inside, 0.0)
    b, weights = B + column, Weights + row
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for _ in tl.range(others, loop_unroll_factor=4):
        other = tl.load(b, column < width, 0.0)
        step = tl.where(a < other, 1.0, tl.where(a == other, 0.5, 0.0))
        total += tl.load(weights, row < rows, 0.0) * step
        b, weights = b + width, weights + rows
    tl.store(Out + own, total, inside)


def launch_config(outputs: int) -> dict[str, int]:
    """A training batch gives few outputs, so it takes small tiles to fill the GPU."""
    return {"BLOCK": 64, "num_warps": 4} if outputs >= 1 << 20 else {"BLOCK": 16, "num_warps": 1}


def _tiles(config: dict[str, int], *sizes: int) -> tuple[int, ...]:
    return tuple(triton.cdiv(size, config["BLOCK"]) for size in sizes)


def min_sums(first: Tensor, second: Tensor, out: Tensor) -> None:
    config = launch_config(out.numel())
    min_sums_kernel[_tiles(config, len(second), len(first))](
        first.T.contiguous(), second.T.contiguous(), out, *out.shape, first.shape[1], **config
    )


def step_sums(first: Tensor, second: Tensor, weights: Tensor, out: Tensor) -> None:
    config = launch_config(out.numel())
    step_sums_kernel[_tiles(config, *out.shape)](
        first.contiguous(), second.contiguous(), weights.T.contiguous(), out, *weights.shape,
        out.shape[1], **config,
    )  # fmt: skip

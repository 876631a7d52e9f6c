"""GCN aggregation in Triton. `__init__.py` explains the algebra."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS_PER_SPLIT = 1024


@triton.jit
def _row(base: tl.tensor, width: int, start: int, COLUMNS: tl.constexpr) -> Any:
    """Pointers to this program's row, placed from column `start` on, and which of them exist."""
    columns = tl.arange(0, COLUMNS) - start
    return base + tl.program_id(0).to(tl.int64) * width + columns, (columns >= 0) & (
        columns < width
    )


@triton.jit
def _read(base: tl.tensor, width: int, start: int, COLUMNS: tl.constexpr) -> Any:
    pointers, inside = _row(base, width, start, COLUMNS)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _write(base: tl.tensor, values: tl.tensor, width: int) -> None:
    pointers, inside = _row(base, width, 0, values.shape[0])
    tl.store(pointers, values.to(base.dtype.element_ty), inside)


@triton.jit
def _inverse_length(row: tl.tensor) -> Any:
    return 1 / tl.maximum(tl.sqrt(tl.sum(row * row)), 1e-12)


@triton.jit
def _inverse_or_zero(root: tl.tensor) -> Any:
    return tl.where(root > 0, 1 / tl.maximum(root, 1e-30), 0.0)


@triton.jit
def unit_rows_kernel(
    H: tl.tensor, Y: tl.tensor, P: tl.tensor, h_width: int, labels: int, p_width: int,
    h_share: float, y_share: float, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    h, y = _read(H, h_width, 0, COLUMNS), _read(Y, labels, h_width, COLUMNS)
    _write(P, h * (h_share * _inverse_length(h)) + y * (y_share * _inverse_length(y)), p_width)


@triton.jit
def scale_by_degree_kernel(
    P: tl.tensor, Sums: tl.tensor, Q: tl.tensor, Roots: tl.tensor, p_width: int,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    p = _read(P, p_width, 0, COLUMNS)
    root = tl.sqrt(tl.maximum(tl.sum(p * tl.load(Sums + columns, columns < p_width, 0.0)), 0.0))
    _write(Q, p * _inverse_or_zero(root), p_width)
    tl.store(Roots + tl.program_id(0), root)


@triton.jit
def degree_gradient_kernel(
    Q: tl.tensor, DQ: tl.tensor, Roots: tl.tensor, Pulls: tl.tensor, p_width: int,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    along = tl.sum(_read(Q, p_width, 0, COLUMNS) * _read(DQ, p_width, 0, COLUMNS))
    inverse = _inverse_or_zero(tl.load(Roots + tl.program_id(0)))
    tl.store(Pulls + tl.program_id(0), -0.5 * along * inverse)


@triton.jit
def feature_gradient_kernel(
    H: tl.tensor, DQ: tl.tensor, Roots: tl.tensor, Pulls: tl.tensor, Sums: tl.tensor,
    DSums: tl.tensor, DH: tl.tensor, h_width: int, p_width: int, h_share: float,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, COLUMNS)
    inverse = _inverse_or_zero(tl.load(Roots + tl.program_id(0)))
    pull = tl.load(Pulls + tl.program_id(0)) * tl.load(Sums + columns, columns < h_width, 0.0)
    d_p = (_read(DQ, p_width, 0, COLUMNS) + pull) * inverse
    d_p += tl.load(DSums + columns, columns < h_width, 0.0)
    h = _read(H, h_width, 0, COLUMNS)
    scale = tl.where(tl.sum(h * h) > 0, _inverse_length(h), 0.0)
    unit = h * scale
    _write(DH, (d_p - unit * tl.sum(d_p * unit)) * (h_share * scale), h_width)


@triton.jit
def _tile(base: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int) -> Any:
    pointers = base + rows[:, None].to(tl.int64) * width + columns[None, :]
    return pointers, (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def _load(base: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int) -> Any:
    pointers, inside = _tile(base, rows, height, columns, width)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _load_gated(
    X: tl.tensor, Gate: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int,
    GATED: tl.constexpr,
) -> Any:  # fmt: skip
    """The ReLU's derivative is applied as the gradient is read."""
    values = _load(X, rows, height, columns, width)
    if GATED:
        values = tl.where(_load(Gate, rows, height, columns, width) > 0, values, 0.0).to(
            values.dtype
        )
    return values


@triton.jit
def _store(
    base: tl.tensor, values: tl.tensor, rows: tl.tensor, height: int, columns: tl.tensor, width: int
) -> None:
    pointers, inside = _tile(base, rows, height, columns, width)
    tl.store(pointers, values.to(base.dtype.element_ty), inside)


@triton.jit
def _own_tile(BLOCK: tl.constexpr) -> Any:
    span = tl.arange(0, BLOCK)
    return tl.program_id(0) * BLOCK + span, tl.program_id(1) * BLOCK + span


@triton.jit(do_not_specialize=["nodes"])
def pool_kernel(
    Q: tl.tensor, X: tl.tensor, Gate: tl.tensor, Parts: tl.tensor,
    nodes: int, p_width: int, x_width: int,
    GATED: tl.constexpr, SPLIT: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Qᵀ X over one split of the nodes. The result is too small to fill a GPU without splits."""
    factors, columns = _own_tile(BLOCK)
    start = tl.program_id(2) * SPLIT
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(start, tl.minimum(start + SPLIT, nodes), STEP):
        rows = first + tl.arange(0, STEP)
        q = tl.trans(_load(Q, rows, nodes, factors, p_width))
        x = _load_gated(X, Gate, rows, nodes, columns, x_width, GATED)
        total = tl.dot(q, x, total, input_precision="tf32x3")
    part = Parts + tl.program_id(2).to(tl.int64) * p_width * x_width
    _store(part, total, factors, p_width, columns, x_width)


@triton.jit(do_not_specialize=["nodes"])
def spread_kernel(
    Q: tl.tensor, Pooled: tl.tensor, X: tl.tensor, Gate: tl.tensor, Out: tl.tensor,
    nodes: int, p_width: int, x_width: int,
    GATED: tl.constexpr, RELU: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = _own_tile(BLOCK)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, p_width, STEP):
        factors = first + tl.arange(0, STEP)
        q = _load(Q, rows, nodes, factors, p_width)
        pooled = _load(Pooled, factors, p_width, columns, x_width)
        total = tl.dot(q, pooled, total, input_precision="tf32x3")
    total = 0.5 * (total + _load_gated(X, Gate, rows, nodes, columns, x_width, GATED))
    _store(Out, tl.maximum(total, 0.0) if RELU else total, rows, nodes, columns, x_width)


@triton.jit(do_not_specialize=["nodes"])
def factor_gradient_kernel(
    X: tl.tensor, Pooled: tl.tensor, DOut: tl.tensor, Gate: tl.tensor, DPooled: tl.tensor,
    DQ: tl.tensor, nodes: int, p_width: int, x_width: int,
    GATED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    rows, factors = _own_tile(BLOCK)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, x_width, STEP):
        columns = first + tl.arange(0, STEP)
        d_out = _load_gated(DOut, Gate, rows, nodes, columns, x_width, GATED)
        pooled = tl.trans(_load(Pooled, factors, p_width, columns, x_width))
        total = tl.dot(d_out, pooled, total, input_precision="tf32x3")
        d_pooled = tl.trans(_load(DPooled, factors, p_width, columns, x_width))
        x = _load(X, rows, nodes, columns, x_width)
        total = tl.dot(x, d_pooled, total, input_precision="tf32x3")
    _store(DQ, 0.5 * total, rows, nodes, factors, p_width)


def row_config(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"COLUMNS": columns, "num_warps": min(16, max(2, columns // 256))}


def matmul_config(dtype: torch.dtype, matmuls: int = 1) -> dict[str, int]:
    if dtype.itemsize == 2 and matmuls > 1:
        return {"BLOCK": 64, "STEP": 32, "num_warps": 4, "num_stages": 3}
    if dtype.itemsize == 2:
        return {"BLOCK": 128, "STEP": 32, "num_warps": 8, "num_stages": 3}
    return {"BLOCK": 64, "STEP": 16, "num_warps": 4, "num_stages": 2}


def _grid(config: dict[str, int], *sizes: int) -> tuple[int, ...]:
    return tuple(triton.cdiv(size, config["BLOCK"]) for size in sizes)


def unit_rows(features: Tensor, labels: Tensor, shares: list[float], out: Tensor) -> None:
    widths = features.shape[1], labels.shape[1], out.shape[1]
    unit_rows_kernel[len(out),](features, labels, out, *widths, *shares, **row_config(widths[2]))


def scale_by_degree(unit: Tensor, sums: Tensor, factors: Tensor, roots: Tensor) -> None:
    width = unit.shape[1]
    scale_by_degree_kernel[len(unit),](unit, sums, factors, roots, width, **row_config(width))


def degree_gradient(factors: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor) -> None:
    width = factors.shape[1]
    degree_gradient_kernel[len(roots),](
        factors, d_factors, roots, pulls, width, **row_config(width)
    )


def feature_gradient(
    features: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor, sums: Tensor,
    d_sums: Tensor, share: float, out: Tensor,
) -> None:  # fmt: skip
    feature_gradient_kernel[len(out),](
        features, d_factors, roots, pulls, sums, d_sums, out, out.shape[1], len(sums), share,
        **row_config(out.shape[1]),
    )  # fmt: skip


def pool(factors: Tensor, values: Tensor, gate: Tensor | None, out: Tensor) -> None:
    config, splits = matmul_config(values.dtype), triton.cdiv(len(values), _ROWS_PER_SPLIT)
    parts = values.new_empty(splits, factors.shape[1], values.shape[1], dtype=torch.float32)
    pool_kernel[*_grid(config, *parts.shape[1:]), splits](
        factors, values, values if gate is None else gate, parts, len(values), *parts.shape[1:],
        GATED=gate is not None, SPLIT=_ROWS_PER_SPLIT, **config,
    )  # fmt: skip
    torch.sum(parts, 0, out=out)


def spread(
    factors: Tensor, pooled: Tensor, values: Tensor, gate: Tensor | None, relu: bool, out: Tensor
) -> None:
    config = matmul_config(values.dtype)
    spread_kernel[_grid(config, *out.shape)](
        factors, pooled, values, values if gate is None else gate, out, len(out), *pooled.shape,
        GATED=gate is not None, RELU=relu, **config,
    )  # fmt: skip


def factor_gradient(
    values: Tensor, pooled: Tensor, d_out: Tensor, gate: Tensor | None, d_pooled: Tensor,
    out: Tensor,
) -> None:  # fmt: skip
    config = matmul_config(values.dtype, matmuls=2)
    factor_gradient_kernel[_grid(config, *out.shape)](
        values, pooled, d_out, d_out if gate is None else gate, d_pooled, out, len(out),
        *pooled.shape, GATED=gate is not None, **config,
    )  # fmt: skip

"""GCN aggregation over ICCA's graph, in time and memory linear in the number of nodes.

The adjacency (1 - α) cos(hᵢ, hⱼ) + α cos(yᵢ, yⱼ) is P Pᵀ, where P = [√(1-α) Ĥ, √α Ŷ] and the rows
of Ĥ and Ŷ have unit length. So the degrees are P (Pᵀ 1), and with Q = D^-½ P the normalised
matmul is Q (Qᵀ X). Only the small Pᵀ 1 and Qᵀ X involve other workers' nodes.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.kernels.dispatch import Backend, Example, Operation, compute_dtype, wide

SumOverWorkers = Callable[[Tensor], Tensor]


class Graph:
    """The graph of some nodes' `features` and `labels`, both [nodes, width] and non-negative.

    With `total`, a differentiable sum over the workers, it spans all the workers' nodes. Both
    backends sum the same shapes in the same order, so workers may differ in their backend.
    """

    def __init__(
        self, features: Tensor, labels: Tensor, alpha: float, total: SumOverWorkers | None = None,
        backend: Backend | None = None,
    ) -> None:  # fmt: skip
        self.dtype, self.total = compute_dtype(features), total or _alone
        features, labels = features.to(self.dtype).contiguous(), labels.to(self.dtype).contiguous()
        self.is_fused = (backend or GCN.backend(features)) == "triton"
        # Forming the matrix takes fewer operations while the nodes are fewer than about the width.
        # A GPU is bound by launches at that size, and the fused kernels make the fewest.
        is_small = total is None and len(features) < 0.8 * features.shape[1]
        self.is_dense = is_small and not self.is_fused
        if self.is_dense:
            self.matrix = _dense_matrix(features, labels, alpha)
            return
        factors = _Factors.apply if self.is_fused else _plain_factors
        self.matrix = factors(features, labels, [(1 - alpha) ** 0.5, alpha**0.5], self.total)

    def aggregate(self, values: Tensor, relu: bool = False) -> Tensor:
        """½ (I + D^-½ A D^-½) `values`, then ReLU if asked."""
        values = values.to(self.dtype).contiguous()
        if self.is_dense:
            mixed = self.matrix @ values
        elif self.is_fused:
            return _Aggregate.apply(self.matrix, values, relu, self.total)
        else:
            pooled = self.total((self.matrix.T @ values).to(wide(self.dtype))).to(self.dtype)
            mixed = torch.addmm(values, self.matrix, pooled, beta=0.5, alpha=0.5)
        return mixed.relu() if relu else mixed


def reference(features: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """The definition: the dense matrix that `aggregate` multiplies by."""
    features, labels = F.normalize(features), F.normalize(labels.to(features.dtype))
    adjacency = (1 - alpha) * features @ features.T + alpha * labels @ labels.T
    scale = adjacency.sum(1).clamp_min(1e-12).rsqrt()
    identity = torch.eye(len(features), dtype=adjacency.dtype, device=features.device)
    return 0.5 * (identity + scale[:, None] * adjacency * scale)


def _example(device: torch.device) -> Example:
    labels = (torch.arange(150 * 9, device=device) % 7 < 2).view(150, 9)
    signs = 1 - 2 * (torch.arange(48, device=device) % 2)  # keeps rounding from flipping a ReLU
    return Example(
        lambda backend, h, x: Graph(h, labels, 0.5, None, backend).aggregate(signs * x, relu=True),
        lambda h, x: (reference(h, labels, 0.5) @ (signs * x)).relu(),
        [(150, 64), (150, 48)],
    )


GCN = Operation("gcn", _example)


def _alone(tensor: Tensor) -> Tensor:
    return tensor


def _inverse_root(squares: Tensor) -> Tensor:
    """Zero for an empty node, which then neither gives nor takes a gradient."""
    return (squares > 0) * squares.clamp_min(1e-20).rsqrt()


def _factor_width(features: Tensor, labels: Tensor) -> int:
    width = features.shape[1] + labels.shape[1]
    return width + -width % 16  # aligned rows, for tensor cores


def _plain_factors(
    features: Tensor, labels: Tensor, shares: list[float], total: SumOverWorkers
) -> Tensor:
    dtype, parts = features.dtype, []
    for rows, share in zip((features, labels), shares, strict=True):
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).to(wide(dtype))
        parts.append(rows * (share * _inverse_root(lengths.square())).to(dtype))
    spare = _factor_width(features, labels) - features.shape[1] - labels.shape[1]
    unit = torch.cat([*parts, features.new_zeros(len(features), spare)], 1)
    sums = total(unit.sum(0, dtype=wide(dtype)))
    largest = sums.detach().max().clamp_min(1)  # degrees themselves could overflow half precision
    degrees = (unit @ (sums / largest).to(dtype)).to(sums.dtype) * largest
    return unit * _inverse_root(degrees).to(dtype)[:, None]


class Gram(torch.autograd.Function):
    """X Xᵀ. It is symmetric, so one matmul gives the gradient, where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows @ rows.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.T) @ ctx.saved_tensors[0].to(gradient.dtype)


def _dense_matrix(features: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """½ (I + D^-½ A D^-½) itself. Lengths are read off the Gram matrices' diagonals."""

    def scaled(matrix: Tensor, squares: Tensor) -> Tensor:
        scale = _inverse_root(squares)
        return matrix * (scale[:, None] * scale)

    grams = [gram.to(wide(features.dtype)) for gram in (Gram.apply(features), labels @ labels.T)]
    by_features, by_labels = (scaled(gram, gram.diagonal()) for gram in grams)
    adjacency = by_features.lerp(by_labels, alpha)
    identity = torch.eye(len(adjacency), dtype=adjacency.dtype, device=adjacency.device)
    return scaled(adjacency, adjacency.sum(1)).lerp(identity, 0.5).to(features.dtype)


@GCN.step
def _unit_rows(features: Tensor, labels: Tensor, shares: list[float]) -> list[Tensor]:
    return [features.new_empty(features.shape[0], _factor_width(features, labels))]


@GCN.step
def _scale_by_degree(unit: Tensor, sums: Tensor) -> list[Tensor]:
    """Q, and the roots of the degrees."""
    return [unit.new_empty(unit.shape), sums.new_empty(unit.shape[0])]


@GCN.step
def _degree_gradient(factors: Tensor, d_factors: Tensor, roots: Tensor) -> list[Tensor]:
    """Each degree's gradient, times its root."""
    return [roots.new_empty(roots.shape)]


@GCN.step
def _feature_gradient(
    features: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor, sums: Tensor,
    d_sums: Tensor, share: float,
) -> list[Tensor]:  # fmt: skip
    return [features.new_empty(features.shape)]


@GCN.step
def _pool(factors: Tensor, values: Tensor, gate: Tensor | None) -> list[Tensor]:
    """Qᵀ X. Here and below, X counts as zero where `gate` is not positive."""
    return [values.new_empty(factors.shape[1], values.shape[1], dtype=torch.float32)]


@GCN.step
def _spread(
    factors: Tensor, pooled: Tensor, values: Tensor, gate: Tensor | None, relu: bool
) -> list[Tensor]:
    """½ (X + Q `pooled`)."""
    return [values.new_empty(values.shape)]


@GCN.step
def _factor_gradient(
    values: Tensor, pooled: Tensor, d_out: Tensor, gate: Tensor | None, d_pooled: Tensor
) -> list[Tensor]:
    return [values.new_empty(values.shape[0], pooled.shape[0])]


class _Factors(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, labels: Tensor, shares: list[float], total: SumOverWorkers
    ) -> Tensor:
        (unit,) = _unit_rows["triton"](features, labels, shares)
        sums = total(unit.sum(0, dtype=torch.float32))
        factors, roots = _scale_by_degree["triton"](unit, sums)
        ctx.save_for_backward(features, factors, roots, sums)
        ctx.share, ctx.total = shares[0], total
        return factors

    @staticmethod
    def backward(ctx: Any, d_factors: Tensor) -> tuple[Tensor | None, ...]:
        features, factors, roots, sums = ctx.saved_tensors
        d_factors = d_factors.contiguous()
        (pulls,) = _degree_gradient["triton"](factors, d_factors, roots)
        d_sums = ctx.total((pulls.to(factors.dtype) @ factors).float())
        parts = features, d_factors, roots, pulls, sums, d_sums
        return *_feature_gradient["triton"](*parts, ctx.share), None, None, None


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factors: Tensor, values: Tensor, relu: bool, total: SumOverWorkers
    ) -> Tensor:
        pooled = total(*_pool["triton"](factors, values, None)).to(values.dtype)
        (out,) = _spread["triton"](factors, pooled, values, None, relu)
        ctx.save_for_backward(factors, values, pooled, out if relu else None)
        ctx.total = total
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        factors, values, pooled, gate = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_pooled = ctx.total(*_pool["triton"](factors, d_out, gate)).to(values.dtype)
        (d_factors,) = _factor_gradient["triton"](values, pooled, d_out, gate, d_pooled)
        return d_factors, *_spread["triton"](factors, d_pooled, d_out, gate, False), None, None

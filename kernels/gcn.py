"""GCN aggregation over ICCA's graph, in time and memory linear in the number of nodes.

The adjacency (1 - α) cos(hᵢ, hⱼ) + α cos(yᵢ, yⱼ) is P Pᵀ, where P = [√(1-α) Ĥ, √α Ŷ] and the rows
of Ĥ and Ŷ have unit length. So the degrees are P (Pᵀ 1), and with Q = D^-½ P the normalised
product is Q (Qᵀ X). Only the small Pᵀ 1 and Qᵀ X involve other workers' nodes.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.kernels import dispatch, gcn_torch

SumOverWorkers = Callable[[Tensor], Tensor]


class Graph:
    """The graph of some nodes' `features` and `labels`, both [nodes, width] and non-negative.

    With `total`, which sums a tensor over the workers, it spans all the workers' nodes.
    """

    def __init__(
        self, features: Tensor, labels: Tensor, alpha: float, total: SumOverWorkers | None = None
    ) -> None:
        self.dtype, self.total = dispatch.compute_dtype(features), total
        # Forming the matrix takes fewer operations while the nodes are fewer than about the width.
        self.is_small = total is None and len(features) < 0.8 * features.shape[1]
        features = features.to(self.dtype).contiguous()
        labels = labels.to(self.dtype).contiguous()
        if self.is_small:
            self.matrix = _small_matrix(features, labels, alpha)
        else:
            self.matrix = _Factors.apply(features, labels, [(1 - alpha) ** 0.5, alpha**0.5], total)

    def aggregate(self, values: Tensor, relu: bool = False) -> Tensor:
        """½ (I + D^-½ A D^-½) `values`, then ReLU if asked."""
        values = values.to(self.dtype).contiguous()
        if not self.is_small:
            return _Aggregate.apply(self.matrix, values, relu, self.total)
        mixed = self.matrix @ values
        return mixed.relu() if relu else mixed


def reference(features: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """The definition: the dense matrix that `aggregate` multiplies by."""
    features, labels = F.normalize(features), F.normalize(labels.to(features.dtype))
    adjacency = (1 - alpha) * features @ features.T + alpha * labels @ labels.T
    scale = adjacency.sum(1).clamp_min(1e-12).rsqrt()
    identity = torch.eye(len(features), dtype=adjacency.dtype, device=features.device)
    return 0.5 * (identity + scale[:, None] * adjacency * scale)


def _backend(tensor: Tensor) -> ModuleType:
    return dispatch.triton_module("gcn") if dispatch.uses_triton(tensor) else gcn_torch


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _step(allocate: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a custom op, which torch.compile calls as it is. `allocate` gives its output's shape."""

    def register(function: Callable[..., Any]) -> Any:
        op = torch.library.custom_op(
            f"crossreel::gcn{function.__name__}", function, mutates_args=()
        )
        op.register_fake(allocate)
        return op

    return register


def _new_unit_rows(features: Tensor, labels: Tensor, *unused: Any) -> Tensor:
    width = features.shape[1] + labels.shape[1]
    return features.new_empty(len(features), width + -width % 16)


@_step(_new_unit_rows)
def _unit_rows(features: Tensor, labels: Tensor, shares: list[float]) -> Tensor:
    unit = _new_unit_rows(features, labels)
    _backend(features).unit_rows(features, labels, shares, unit)
    return unit


def _new_factors(unit: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    return unit.new_empty(unit.shape), sums.new_empty(len(unit))


@_step(_new_factors)
def _scale_by_degree(unit: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
    """Q, and the roots of the degrees."""
    outputs = _new_factors(unit, sums)
    _backend(unit).scale_by_degree(unit, sums, *outputs)
    return outputs


def _like_first(first: Tensor, *unused: Any) -> Tensor:
    return first.new_empty(first.shape)


@_step(_like_first)
def _degree_gradient(roots: Tensor, factors: Tensor, d_factors: Tensor) -> Tensor:
    """Each degree's gradient, times its root."""
    pulls = _like_first(roots)
    _backend(roots).degree_gradient(factors, d_factors, roots, pulls)
    return pulls


@_step(_like_first)
def _feature_gradient(
    features: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor, sums: Tensor,
    d_sums: Tensor, share: float,
) -> Tensor:  # fmt: skip
    out = _like_first(features)
    _backend(out).feature_gradient(features, d_factors, roots, pulls, sums, d_sums, share, out)
    return out


@_step(lambda q, x, gate: x.new_empty(q.shape[1], x.shape[1], dtype=_wide(x)))
def _pool(factors: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
    """Qᵀ X. Here and below, X counts as zero where `gate` is not positive."""
    return _backend(values).pool(factors, values, gate)


@_step(_like_first)
def _spread(
    values: Tensor, factors: Tensor, pooled: Tensor, gate: Tensor | None, relu: bool
) -> Tensor:
    """½ (X + Q `pooled`)."""
    out = _like_first(values)
    _backend(out).spread(factors, pooled, values, gate, relu, out)
    return out


@_step(_like_first)
def _factor_gradient(
    factors: Tensor, values: Tensor, pooled: Tensor, d_out: Tensor, gate: Tensor | None,
    d_pooled: Tensor,
) -> Tensor:  # fmt: skip
    out = _like_first(factors)
    _backend(out).factor_gradient(values, pooled, d_out, gate, d_pooled, out)
    return out


def _summed(tensor: Tensor, total: SumOverWorkers | None) -> Tensor:
    return tensor if total is None else total(tensor)


class _Factors(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        labels: Tensor,
        shares: list[float],
        total: SumOverWorkers | None,
    ) -> Tensor:
        unit = _unit_rows(features, labels, shares)
        sums = _summed(unit.sum(0, dtype=_wide(unit)), total)
        factors, roots = _scale_by_degree(unit, sums)
        ctx.save_for_backward(features, factors, roots, sums)
        ctx.share, ctx.total = shares[0], total
        return factors

    @staticmethod
    def backward(ctx: Any, d_factors: Tensor) -> tuple[Tensor | None, ...]:
        features, factors, roots, sums = ctx.saved_tensors
        d_factors = d_factors.contiguous()
        pulls = _degree_gradient(roots, factors, d_factors)
        d_sums = _summed((pulls.to(factors.dtype) @ factors).to(sums.dtype), ctx.total)
        d_features = _feature_gradient(features, d_factors, roots, pulls, sums, d_sums, ctx.share)
        return d_features, None, None, None


class Gram(torch.autograd.Function):
    """X Xᵀ. It is symmetric, so one product gives the gradient, where autograd takes two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows @ rows.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.T) @ ctx.saved_tensors[0].to(gradient.dtype)


def _small_matrix(features: Tensor, labels: Tensor, alpha: float) -> Tensor:
    """½ (I + D^-½ A D^-½) itself. Lengths are read off the products' diagonals."""

    def scaled(matrix: Tensor, squares: Tensor, share: float) -> Tensor:
        scale = (squares > 0) * (squares.clamp_min(1e-20) / share).rsqrt()
        return matrix * (scale[:, None] * scale)

    products = [
        product.to(_wide(features)) for product in (Gram.apply(features), labels @ labels.T)
    ]
    by_features, by_labels = (scaled(product, product.diagonal(), 1) for product in products)
    adjacency = by_features.lerp(by_labels, alpha)
    identity = torch.eye(len(adjacency), dtype=adjacency.dtype, device=adjacency.device)
    return scaled(adjacency, adjacency.sum(1), 0.5).add(identity, alpha=0.5).to(features.dtype)


class _Aggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, factors: Tensor, values: Tensor, relu: bool, total: SumOverWorkers | None
    ) -> Tensor:
        pooled = _summed(_pool(factors, values, None), total).to(values.dtype)
        out = _spread(values, factors, pooled, None, relu)
        ctx.save_for_backward(factors, values, pooled, out if relu else None)
        ctx.total = total
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        factors, values, pooled, gate = ctx.saved_tensors
        d_out = d_out.contiguous()
        d_pooled = _summed(_pool(factors, d_out, gate), ctx.total).to(values.dtype)
        d_factors = _factor_gradient(factors, values, pooled, d_out, gate, d_pooled)
        return d_factors, _spread(d_out, factors, d_pooled, gate, False), None, None

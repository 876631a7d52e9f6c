"""The steps of GCN aggregation in PyTorch, for CPUs. `gcn.py` explains the algebra."""

import torch
from torch import Tensor


def _inverse_or_zero(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.reciprocal(), 0)


def _inverse_lengths(rows: Tensor) -> Tensor:
    return _inverse_or_zero(torch.linalg.vector_norm(rows, dim=1, keepdim=True))


def _gated(values: Tensor, gate: Tensor | None) -> Tensor:
    return values if gate is None else torch.ops.aten.threshold_backward(values, gate, 0)


def unit_rows(features: Tensor, labels: Tensor, shares: list[float], out: Tensor) -> None:
    start = 0
    for rows, share in zip((features, labels), shares, strict=True):
        torch.mul(rows, share * _inverse_lengths(rows), out=out[:, start : start + rows.shape[1]])
        start += rows.shape[1]
    out[:, start:] = 0


def scale_by_degree(unit: Tensor, sums: Tensor, factors: Tensor, roots: Tensor) -> None:
    largest = sums.max().clamp_min(1)  # degrees themselves could overflow half precision
    roots.copy_(unit @ (sums / largest).to(unit.dtype)).mul_(largest).clamp_min_(0).sqrt_()
    torch.mul(unit, _inverse_or_zero(roots)[:, None].to(unit.dtype), out=factors)


def degree_gradient(factors: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor) -> None:
    along = torch.linalg.vecdot(factors, d_factors)
    torch.mul(along, -0.5 * _inverse_or_zero(roots), out=pulls)


def feature_gradient(
    features: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor, sums: Tensor,
    d_sums: Tensor, share: float, out: Tensor,
) -> None:  # fmt: skip
    width, inverse, dtype = features.shape[1], _inverse_or_zero(roots), features.dtype
    # The pulls through the degrees are two outer products, which one small matrix product adds.
    by_row = torch.stack([pulls * inverse, torch.ones_like(pulls)], 1).to(dtype)
    d_unit = d_factors[:, :width] * inverse[:, None].to(dtype)
    d_unit.addmm_(by_row, torch.stack([sums, d_sums])[:, :width].to(dtype))
    scale = _inverse_lengths(features)
    unit = features * scale
    d_unit.addcmul_(unit, torch.linalg.vecdot(d_unit, unit)[:, None], value=-1)
    torch.mul(d_unit, share * scale, out=out)


def pool(factors: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
    return (factors.T @ _gated(values, gate)).to(torch.promote_types(values.dtype, torch.float32))


def spread(
    factors: Tensor, pooled: Tensor, values: Tensor, gate: Tensor | None, relu: bool, out: Tensor
) -> None:
    torch.addmm(_gated(values, gate), factors, pooled, beta=0.5, alpha=0.5, out=out)
    if relu:
        out.relu_()


def factor_gradient(
    values: Tensor,
    pooled: Tensor,
    d_out: Tensor,
    gate: Tensor | None,
    d_pooled: Tensor,
    out: Tensor,
) -> None:
    torch.mm(_gated(d_out, gate), pooled.T, out=out)
    out.addmm_(values, d_pooled.T, beta=0.5, alpha=0.5)

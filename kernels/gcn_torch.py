"""The steps of GCN aggregation in PyTorch, for CPUs. `gcn.py` explains the algebra."""

import torch
from torch import Tensor


def _inverse_or_zero(values: Tensor) -> Tensor:
    return torch.where(values > 0, values.reciprocal(), 0)


def _inverse_lengths(rows: Tensor) -> Tensor:
    wide = torch.promote_types(rows.dtype, torch.float32)
    return _inverse_or_zero(torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=wide))


def _gated(values: Tensor, gate: Tensor | None) -> Tensor:
    return values if gate is None else torch.ops.aten.threshold_backward(values, gate, 0)


def unit_rows(features: Tensor, labels: Tensor, shares: list[float], out: Tensor) -> None:
    start = 0
    for rows, share in zip((features, labels), shares, strict=True):
        torch.mul(rows, share * _inverse_lengths(rows), out=out[:, start : start + rows.shape[1]])
        start += rows.shape[1]
    out[:, start:] = 0


def scale_by_degree(unit: Tensor, sums: Tensor, factors: Tensor, roots: Tensor) -> None:
    unit = unit.to(sums.dtype)
    torch.sqrt((unit @ sums).clamp_min_(0), out=roots)
    torch.mul(unit, _inverse_or_zero(roots)[:, None], out=factors)


def degree_gradient(factors: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor) -> None:
    along = (factors * d_factors).sum(1, dtype=roots.dtype)
    torch.mul(along, -0.5 * _inverse_or_zero(roots), out=pulls)


def feature_gradient(
    features: Tensor, d_factors: Tensor, roots: Tensor, pulls: Tensor, sums: Tensor,
    d_sums: Tensor, share: float, out: Tensor,
) -> None:  # fmt: skip
    width, inverse = features.shape[1], _inverse_or_zero(roots)
    d_unit = torch.addcmul(d_sums[:width], d_factors[:, :width], inverse[:, None])
    d_unit.addr_(pulls * inverse, sums[:width])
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

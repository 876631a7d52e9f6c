"""What each of the GCN's Triton steps computes, for the pretend GPU."""

import torch
import torch.nn.functional as F

__all__ = [
    "degree_gradient", "factor_gradient", "feature_gradient", "pool", "scale_by_degree", "spread",
    "unit_rows",
]  # fmt: skip


def _inverse(values):
    return torch.where(values > 0, 1 / values, 0)[:, None]


def _gated(values, gate):
    return (values if gate is None else values * (gate > 0)).float()


def unit_rows(features, labels, shares, out):
    parts = shares[0] * F.normalize(features.float()), shares[1] * F.normalize(labels.float())
    out.zero_()[:, : features.shape[1] + labels.shape[1]] = torch.cat(parts, 1)


def scale_by_degree(unit, sums, factors, roots):
    roots.copy_((unit.float() @ sums).sqrt())
    factors.copy_(unit * _inverse(roots))


def degree_gradient(factors, d_factors, roots, pulls):
    pulls.copy_(-0.5 * (factors.float() * d_factors * _inverse(roots)).sum(1))


def feature_gradient(features, d_factors, roots, pulls, sums, d_sums, share, out):
    d_unit = ((d_factors + pulls[:, None] * sums) * _inverse(roots) + d_sums)[:, : out.shape[1]]
    unit, scale = F.normalize(features.float()), _inverse(features.float().norm(dim=1))
    out.copy_(share * scale * (d_unit - unit * (d_unit * unit).sum(1, keepdim=True)))


def pool(factors, values, gate, out):
    out.copy_(factors.float().T @ _gated(values, gate))


def spread(factors, pooled, values, gate, relu, out):
    mixed = 0.5 * (_gated(values, gate) + factors.float() @ pooled.float())
    out.copy_(mixed.relu() if relu else mixed)


def factor_gradient(values, pooled, d_out, gate, d_pooled, out):
    out.copy_(0.5 * (_gated(d_out, gate) @ pooled.float().T + values.float() @ d_pooled.float().T))

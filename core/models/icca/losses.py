"""ICCA's losses. Each worker gives its part of the loss of the whole step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.icca.config import LossConfig
from crossreel.core.models.icca.model import ICCA, MODALITIES, Batch
from crossreel.core.world import World
from crossreel.kernels.dispatch import compute_dtype


def _lengths(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32).clamp_min(1e-6)


def _cosine(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1, dtype=torch.float32) / (_lengths(first) * _lengths(second))[
        ..., 0
    ]


def consistency(unit: Tensor, batch: Batch, world: World) -> Tensor:
    """The mean over all image-text pairs of (cosine - rᵢ rⱼ [they share a label])².

    Expanded, its three terms need only sums over samples and over label sets, so no matrix of
    pairs is formed and workers exchange nothing that grows with the batch.
    """
    weight, sets = batch.weight[:, None], batch.label_sets
    agreement = (1 + (unit[0] * unit[1]).sum(1, keepdim=True).detach()) / 2
    spread = world.sum(_Gram.apply(unit * weight.sqrt()).float())
    by_set = unit.new_zeros(2, len(sets), unit.shape[2])
    by_set = world.sum(by_set.index_add(1, batch.set_of, unit * (weight * agreement)))
    mass = world.sum(sets.new_zeros(len(sets), 1).index_add(0, batch.set_of, weight * agreement**2))
    related = (sets @ sets.T > 0).float()
    crossed = (by_set[0] * (related @ by_set[1])).sum()
    return (
        (spread[0] * spread[1]).sum() - 2 * crossed + (mass * related * mass.T).sum()
    ) / world.size


class _Gram(torch.autograd.Function):
    """XᵀX for each of two matrices, where the result's gradient is symmetric: one product back."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        rows = rows.to(compute_dtype(rows))
        ctx.save_for_backward(rows)
        return torch.stack([side.T @ side for side in rows])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (rows,) = ctx.saved_tensors
        return torch.stack([side @ (2 * part) for side, part in zip(rows, gradient, strict=True)])


def matching(common: Tensor, unit: Tensor, sets: Tensor, batch: Batch) -> Tensor:
    """The sum over the step's samples is one over its label sets, weighted by their counts."""
    anchors = (sets / _lengths(sets)).T
    with torch.no_grad():
        joint = common[0] + common[1]
        attention = (
            ((joint / _lengths(joint)) @ anchors).float() + batch.set_counts.log()
        ).softmax(1)
    return (attention * ((unit[0] - unit[1]) @ anchors).float().square()).sum(1)


def teacher_losses(
    model: ICCA, batch: Batch, weights: LossConfig, world: World
) -> dict[str, Tensor]:
    before, after, sets, common = model.teacher(*model.features(batch), batch, world)
    unit = common / _lengths(common)
    classify = model.teacher.classifier
    logits = torch.cat([classify(after), classify(sets)[batch.set_of][None]]).float()
    labels, chances = batch.label_sets[batch.set_of].expand_as(logits), logits.sigmoid()
    by_sample = {
        "sea": (1 - _cosine(after, before)).sum(0),
        "cla": F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum((0, 2)),
        "cal": (chances[:2] - chances[2]).abs().sum((0, 2)),
        "mat": matching(common, unit, sets, batch),
    }
    terms = {name: (loss * batch.weight).sum() for name, loss in by_sample.items()}
    terms["con"] = consistency(unit, batch, world)
    # A term with no weight stays in the graph, since ZeRO needs a gradient for every parameter.
    return {name: getattr(weights, name) * term for name, term in terms.items()}


def student_losses(model: ICCA, batch: Batch, world: World) -> dict[str, Tensor]:
    student, features = model.student, model.features(batch)
    with torch.no_grad():
        targets = model.teacher(*features, batch, world).common
    outputs = [student.sides[m](own) for m, own in zip(MODALITIES, features, strict=True)]
    common, logits = (torch.stack(parts) for parts in zip(*outputs, strict=True))
    by_sample = {"align": 1 - _cosine(common, targets.float())}
    if student.config.label_share:
        labels = batch.label_sets[batch.set_of].expand_as(logits)
        if student.widths.one_label_each:
            by_sample["labels"] = -(logits.log_softmax(2) * labels).sum(2)
        else:
            by_sample["labels"] = F.binary_cross_entropy_with_logits(
                logits, labels, reduction="none"
            ).sum(2)
    return {name: (loss * batch.weight).sum() for name, loss in by_sample.items()}

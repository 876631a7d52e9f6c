"""ICCA's losses. Each worker gives its part of the loss of the whole step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.icca.config import LossConfig
from crossreel.core.models.icca.model import ICCA, MODALITIES, Batch
from crossreel.core.runtime.world import World
from crossreel.kernels.gcn import Gram

Sides = tuple[Tensor, ...]
"""Images, then texts."""


class _Unit(torch.autograd.Function):
    """Rows scaled to unit length, in their own precision and in half of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = torch.where(lengths > 0, 1 / lengths, 0)
        unit = rows * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        unit, scale = ctx.saved_tensors
        along = (gradient * unit).sum(-1, keepdim=True)
        return torch.addcmul(gradient, unit, along, value=-1).mul_(scale)


def _one_minus_cosine(first: Tensor, second: Tensor) -> Tensor:
    return 1 - (_Unit.apply(first) * _Unit.apply(second)).sum(-1).float()


def consistency(unit: Sides, batch: Batch, world: World) -> Tensor:
    """The mean over all image-text pairs of (cosine - rᵢ rⱼ [they share a label])².

    Expanded, its three terms need only sums over samples and over label sets, so no matrix of
    pairs is formed and workers exchange nothing that grows with the batch. For one worker with no
    more samples than channels, that matrix is the cheaper way.
    """
    weight, sets = batch.weight[:, None], batch.label_sets
    agreement = (1 + (unit[0] * unit[1]).sum(1, keepdim=True).detach().float()) / 2
    if world.size == 1 and len(weight) <= unit[0].shape[1]:
        labels = sets[batch.set_of]
        wanted = (labels @ labels.T).clamp_max(1) * agreement * agreement.T
        return F.mse_loss(unit[0] @ unit[1].T, wanted)
    # The weight is applied to the sums, so that the rows stay in their own precision.
    spread = [world.sum(Gram.apply(side.T).float() * weight[0]) for side in unit]
    nothing = sets.new_zeros(len(sets), unit[0].shape[1])
    by_set = [
        world.sum(nothing.index_add(0, batch.set_of, side * (weight * agreement))) for side in unit
    ]
    mass = world.sum(sets.new_zeros(len(sets), 1).index_add(0, batch.set_of, weight * agreement**2))
    related = (sets @ sets.T > 0).float()
    crossed = (by_set[0] * (related @ by_set[1])).sum()
    return (
        (spread[0] * spread[1]).sum() - 2 * crossed + (mass * related * mass.T).sum()
    ) / world.size


def matching(common: Tensor, unit: Sides, sets: Tensor, batch: Batch) -> Tensor:
    """The sum over the step's samples is one over its label sets, weighted by their counts."""
    anchors = _Unit.apply(sets).T
    with torch.no_grad():
        attention = (
            (_Unit.apply(common[0] + common[1]) @ anchors).float() + batch.set_counts.log()
        ).softmax(1)
    return (attention * ((unit[0] - unit[1]) @ anchors).float().square()).sum(1)


def teacher_losses(
    model: ICCA, batch: Batch, weights: LossConfig, world: World
) -> dict[str, Tensor]:
    before, after, sets, common = model.teacher(*model.features(batch), batch, world)
    unit = _Unit.apply(common).unbind()
    classify = model.teacher.classifier
    logits = torch.cat(
        [classify(after), classify(sets).index_select(0, batch.set_of)[None]]
    ).float()
    labels, probs = batch.label_sets[batch.set_of].expand_as(logits), logits.sigmoid()
    by_sample = {
        "sea": _one_minus_cosine(after, before).sum(0),
        "cla": F.binary_cross_entropy_with_logits(logits, labels, reduction="none").sum((0, 2)),
        "cal": (probs[:2] - probs[2]).abs().sum((0, 2)),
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
    by_sample = {"align": _one_minus_cosine(common, targets)}
    if student.config.label_share:
        labels = batch.label_sets[batch.set_of].expand_as(logits)
        if student.widths.one_label_each:
            by_sample["labels"] = -(logits.log_softmax(2) * labels).sum(2)
        else:
            by_sample["labels"] = F.binary_cross_entropy_with_logits(
                logits, labels, reduction="none"
            ).sum(2)
    return {name: (loss * batch.weight).sum() for name, loss in by_sample.items()}

"""ICCA's losses. Each worker gives its part of the loss of the whole step.

Tensors of both modalities are [2, samples, width]: images, then texts.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.blocks import unit
from crossreel.core.models.icca.config import LossConfig
from crossreel.core.models.icca.model import ICCA, Batch, from_all_workers
from crossreel.core.models.icca.student import MODALITIES
from crossreel.core.runtime.compute.world import World
from crossreel.kernels.gcn import Gram

_LARGEST_LOG_SCALE = 4.6  # of 100


def _one_minus_cosine(first: Tensor, second: Tensor) -> Tensor:
    return 1 - (unit(first) * unit(second)).sum(-1, dtype=torch.float32)


def consistency(images: Tensor, texts: Tensor, batch: Batch, world: World) -> Tensor:
    """The mean over all image-text pairs of (cosine - rᵢ rⱼ [they share a label])².

    Expanded, its three terms need only sums over samples and over label sets, so no matrix of
    pairs is formed and workers exchange nothing that grows with the batch. With no more samples
    than channels, that matrix is the cheaper way.
    """
    weight, sets, width = batch.weight[:, None], batch.label_sets, images.shape[1]
    agreement = (1 + (images * texts).detach().sum(1, keepdim=True, dtype=torch.float32)) / 2
    if len(batch.slot_bias) <= width:
        theirs = agreement
        if world.size > 1:
            gathered = from_all_workers(
                torch.cat([texts, agreement.to(texts.dtype)], 1), batch, world
            )
            texts, theirs = gathered.split(width, 1)
        wanted = (batch.labels @ batch.slot_labels.T).clamp_max(1) * agreement * theirs.detach().T
        return F.mse_loss(images @ texts.T, wanted, reduction="sum") * batch.weight[0].square()
    # A last column of the agreement itself gives the third term's sums.
    weighted = torch.cat([images, texts, agreement], 1) * (weight * agreement)
    by_set = weighted.new_zeros(len(sets), weighted.shape[1]).index_add(0, batch.set_of, weighted)
    # The weight is applied to the sums, so that the rows stay in their own precision.
    spreads = torch.stack([Gram.apply(images.T), Gram.apply(texts.T)]).float() * weight[0]
    spreads, by_set = world.sum_each(spreads, by_set, used_alike=True)
    by_image, by_text, mass = by_set.split(width, 1)
    related, spread = (sets @ sets.T > 0).float(), spreads.unbind()
    crossed = (by_image * (related @ by_text)).sum()
    constant = (mass.detach() * related * mass.detach().T).sum()
    return ((spread[0] * spread[1]).sum() - 2 * crossed + constant) / world.size


def matching(common: Tensor, gaps: Tensor, sets: Tensor, batch: Batch) -> Tensor:
    """The sum over the step's samples is one over its label sets, weighted by their counts."""
    anchors = unit(sets).T
    with torch.no_grad():
        attention = (unit(common[0] + common[1]) @ anchors + batch.log_set_counts).softmax(1)
    return (attention * (gaps @ anchors).square()).sum(1)


def teacher_losses(
    model: ICCA, batch: Batch, weights: LossConfig, world: World
) -> dict[str, Tensor]:
    before, after, sets, common = model.teacher(*model.features(batch), batch, world)
    images, texts = unit(common).unbind()
    nodes = torch.cat([after, sets.index_select(0, batch.set_of)[None]])
    logits = model.teacher.classifier(nodes).float()
    of_samples, of_sets = logits.sigmoid().split(2)
    by_sample = {
        "sea": _one_minus_cosine(after, before).sum(0),
        "cla": F.binary_cross_entropy_with_logits(
            logits, batch.labels.expand_as(logits), reduction="none"
        ).sum((0, 2)),
        "cal": (of_samples - of_sets).abs().sum((0, 2)),
        "mat": matching(common, images - texts, sets, batch),
    }
    sums = (torch.stack(list(by_sample.values())) * batch.label_weight).sum(1)
    terms = dict(zip(by_sample, sums.unbind(), strict=True))
    terms["con"] = consistency(images, texts, batch, world)
    # A term with no weight stays in the graph, since ZeRO needs a gradient for every parameter.
    return {name: getattr(weights, name) * term for name, term in terms.items()}


def contrast(paired: Tensor, log_scale: Tensor, batch: Batch, world: World) -> Tensor:
    """Each image's nll of its own text among all workers' texts, and the reverse."""
    sides = unit(paired)
    everyones = from_all_workers(sides.flip(0).transpose(0, 1).flatten(1), batch, world)
    others = everyones.unflatten(1, (2, -1)).permute(1, 2, 0)
    with torch.autocast(paired.device.type, enabled=False):  # the scale magnifies any rounding
        scale = log_scale.clamp_max(_LARGEST_LOG_SCALE).exp()
        logits = torch.baddbmm(batch.slot_bias, sides * scale, others)
    nll = F.cross_entropy(logits.flatten(0, 1), batch.slot.repeat(2), reduction="none")
    return nll.unflatten(0, (2, -1))


def student_losses(model: ICCA, batch: Batch, world: World) -> dict[str, Tensor]:
    student, features = model.student, model.features(batch)
    outputs = [student.sides[m](own) for m, own in zip(MODALITIES, features, strict=True)]
    raw = None
    if student.widths.aligned:
        raw = torch.stack([batch.images.float(), batch.texts.float()])
    paired, common, logits = student.parts(torch.stack(outputs), raw)
    terms = {}
    if paired.shape[2]:
        terms["pairs"] = contrast(paired, student.log_scale, batch, world) * batch.weight
    if common.shape[2]:
        with torch.no_grad():
            targets = model.teacher(*features, batch, world).common
        terms["align"] = _one_minus_cosine(common, targets) * batch.label_weight
    if logits.shape[2]:
        labels = batch.labels.expand_as(logits)
        if student.widths.one_label_each:
            nll = -logits.log_softmax(2) * labels
        else:
            nll = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        terms["labels"] = nll.sum(2) * batch.label_weight
    return {name: term.sum() for name, term in terms.items()}

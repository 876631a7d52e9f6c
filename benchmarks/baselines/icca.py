"""ICCA's teacher as its equations read: a dense graph, and a matrix for each pairwise loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.icca.config import LossConfig
from crossreel.core.models.icca.model import ICCA, Batch
from crossreel.kernels import gcn


def teach(model: ICCA, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Nodes before and after the GCN, each sample's label-set node, and the common forms."""
    teacher, count = model.teacher, len(batch.images)
    images, texts = model.features(batch)
    sets, labels = batch.label_sets, batch.label_sets[batch.set_of]
    encoded_sets = teacher.embed_labels(sets @ (teacher.label_weights * teacher.label_vectors))
    encoded_sets = encoded_sets * sets.any(1, keepdim=True)
    nodes = torch.cat([teacher.embed_image(images), teacher.embed_text(texts), encoded_sets]).relu()
    matrix = gcn.reference(nodes, torch.cat([labels, labels, sets]), teacher.config.alpha)
    after = teacher.widen(matrix @ (matrix @ teacher.narrow(nodes)).relu()).relu()
    image, text, anchors = after[:count], after[count : 2 * count], after[2 * count :][batch.set_of]
    for_image, for_text = teacher.gates_from_labels(anchors).sigmoid().chunk(2, 1)
    common_image = image * (teacher.gate_from_text(text).sigmoid() + for_image)
    common_text = text * (teacher.gate_from_image(image).sigmoid() + for_text)
    return nodes[: 2 * count], after[: 2 * count], anchors, torch.stack([common_image, common_text])


def teacher_losses(model: ICCA, batch: Batch, weights: LossConfig) -> dict[str, Tensor]:
    before, after, anchors, common = teach(model, batch)
    labels, count = batch.label_sets[batch.set_of], len(anchors)
    logits = model.teacher.classifier(torch.cat([after, anchors])).float().unflatten(0, (3, -1))
    probs, (image, text), toward = (
        logits.sigmoid(),
        F.normalize(common, dim=2),
        F.normalize(anchors).T,
    )
    agreement = (1 + (image * text).sum(1).detach()) / 2
    wanted = agreement[:, None] * agreement * (labels @ labels.T > 0)
    attention = (F.normalize(common.sum(0)) @ toward).float().softmax(1).detach()
    terms = {
        "sea": (1 - F.cosine_similarity(after, before)).sum() / count,
        "cla": F.binary_cross_entropy_with_logits(logits, labels.expand_as(logits), reduction="sum")
        / count,
        "cal": (probs[:2] - probs[2]).abs().sum() / count,
        "mat": (attention * ((image - text) @ toward).square()).sum() / count,
        "con": (image @ text.T - wanted).square().mean(),
    }
    return {name: getattr(weights, name) * term for name, term in terms.items()}


def student_losses(model: ICCA, batch: Batch) -> dict[str, Tensor]:
    with torch.no_grad():
        targets = teach(model, batch)[3]
    sides = zip(model.student.sides.values(), model.features(batch), strict=True)
    common = torch.stack([side(features) for side, features in sides])
    return {"align": (1 - F.cosine_similarity(common, targets, dim=2)).sum(0).mean()}

"""Dual Encoding's losses, over the whole step's samples."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.dual_encoding.encoders import Sequences
from crossreel.core.models.dual_encoding.model import DualEncoder, Encoded, similarities, with_probs
from crossreel.core.runtime.world import World

_NEVER = -1e4


class Batch(NamedTuple):
    """Every worker has equally many slots; `weight` is zero in those that only fill up."""

    videos: Sequences
    texts: Sequences
    text_embeddings: Tensor | None
    concept_targets: Tensor
    weight: Tensor
    """[slots, 1]: one over the step's samples."""
    own_captions: Tensor
    """[slots, bank]: the bank's captions of each video."""
    fitted: Tensor
    """[all slots]: the real samples that the two spaces learn from."""
    held_out: Tensor
    """[all slots]: the real samples kept from the spaces, which teach the mix."""
    negatives: Tensor
    """[all slots, all slots]: whether a caption may count as wrong for a video."""


def triplet(scores: Tensor, negatives: Tensor, margin: float) -> Tensor:
    """For each sample, the hinge on its hardest negative video plus that on its hardest caption."""
    wrong, right = scores.masked_fill(~negatives, _NEVER), scores.diagonal()
    return (margin + wrong.amax(1) - right).relu() + (margin + wrong.amax(0) - right).relu()


def losses(model: DualEncoder, batch: Batch, world: World) -> dict[str, Tensor]:
    config = model.config
    videos = model.encode_videos(batch.videos, batch.weight, world, batch.own_captions)
    texts = model.encode_texts(batch.texts, batch.text_embeddings, batch.weight, world)
    gallery = Encoded(*map(world.concatenate, with_probs(videos)))
    # Each worker scores its own captions; all then hold the whole matrix, and a share of its loss.
    scores = world.concatenate(torch.stack(similarities(with_probs(texts), gallery), 1))
    fitted = batch.fitted / batch.fitted.sum().clamp_min(1)
    among_fitted = batch.negatives & batch.fitted & batch.fitted[:, None]

    terms = {}
    for index, space in ((1, "latent"), (2, "concepts")):
        if config.spaces in ("hybrid", space):
            terms[space] = (
                fitted * triplet(scores[:, index], among_fitted, config.margin)
            ).sum() / world.size
    if config.spaces != "latent":
        logits = torch.stack([videos.concepts, texts.concepts])
        wrong = F.binary_cross_entropy_with_logits(
            logits, batch.concept_targets.expand_as(logits), reduction="none"
        )
        terms["labels"] = (wrong.mean(2).sum(0) * fitted.view(world.size, -1)[world.rank]).sum()
    if config.alignment:
        logits = (scores.detach() * model.mix()[:, None]).sum(1)
        rivals = (batch.negatives & batch.held_out).logical_or(
            torch.eye(len(logits), device=logits.device)
        )
        nll = -logits.masked_fill(~rivals, _NEVER).log_softmax(1).diagonal()
        terms["mix"] = (nll * batch.held_out).sum() / batch.held_out.sum().clamp_min(1) / world.size
    return terms

"""Dual Encoding's losses, over the whole step's samples."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.dual_encoding.encoders import Sequences
from crossreel.core.models.dual_encoding.model import DualEncoder, Encoded, similarities, with_probs
from crossreel.core.runtime.compute.world import World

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
    """For each sample, the hinge on its hardest negative video plus that on its hardest caption.
    `scores` is [..., texts, videos]."""
    wrong, right = torch.where(negatives, scores, _NEVER), scores.diagonal(0, -2, -1)
    hardest = torch.stack([wrong.amax(-1), wrong.amax(-2)])
    return (margin + hardest - right).relu().sum(0)


def losses(model: DualEncoder, batch: Batch, world: World) -> dict[str, Tensor]:
    config, slots = model.config, len(batch.weight)
    own = slice(world.rank * slots, (world.rank + 1) * slots)
    aligned_videos, videos = model.project_videos(batch.videos, batch.own_captions)
    aligned_texts, texts = model.project_texts(batch.texts, batch.text_embeddings)
    # One exchange gives each worker the gallery, and the rows for both sides' batch statistics.
    aligned_videos, videos, texts, weight = world.concatenate_each(
        aligned_videos, videos, texts, batch.weight
    )
    # The backbone's similarity only teaches the mix, which takes it as given.
    gallery = Encoded(aligned_videos.detach(), *model.video_spaces(videos, weight.detach()))
    latent, concepts = model.text_spaces(texts, weight.detach())
    queries = Encoded(aligned_texts.detach(), latent[own], concepts[own])
    # Each worker scores its own captions; all then hold the whole matrix, and a share of its loss.
    scores = torch.stack(similarities(with_probs(queries), with_probs(gallery)), 1)
    scores = world.concatenate(scores)
    fitted = batch.fitted / batch.fitted.sum().clamp_min(1)
    among_fitted = batch.negatives & batch.fitted & batch.fitted[:, None]

    hinges = triplet(scores[:, 1:].transpose(0, 1), among_fitted, config.margin)
    by_space = zip(("latent", "concepts"), (hinges * (fitted / world.size)).sum(1), strict=True)
    terms = {space: term for space, term in by_space if config.spaces in ("hybrid", space)}
    if config.spaces != "latent":
        logits = torch.stack([gallery.concepts[own], queries.concepts])
        wrong = F.binary_cross_entropy_with_logits(
            logits, batch.concept_targets.expand_as(logits), reduction="none"
        )
        terms["labels"] = (wrong.mean(2) * fitted[own]).sum()
    if config.alignment:
        logits = (scores.detach() * model.mix()[:, None]).sum(1)
        rivals = (batch.negatives & batch.held_out).logical_or(
            torch.eye(len(logits), device=logits.device)
        )
        nll = -torch.where(rivals, logits, _NEVER).log_softmax(1).diagonal()
        terms["mix"] = (
            nll * (batch.held_out / (world.size * batch.held_out.sum()).clamp_min(1))
        ).sum()
    return terms

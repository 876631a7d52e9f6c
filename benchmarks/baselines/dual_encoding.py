"""Dual Encoding on padded batches, with PyTorch's GRU and convolutions and a broadcast Jaccard."""

import copy
from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import rnn

from crossreel.core.models.dual_encoding.encoders import BiGRU, Sequences, TemporalLevels
from crossreel.core.models.dual_encoding.losses import Batch, triplet
from crossreel.core.models.dual_encoding.model import DualEncoder, Spaces
from crossreel.kernels import jaccard

Module = TypeVar("Module", bound=nn.Module)


class Padded(NamedTuple):
    values: Tensor
    lengths: list[int]


def pad(sequences: Sequences) -> Padded:
    lengths = sequences.segments.offsets.diff().tolist()
    real = list(sequences.values.split(lengths))[:-1]
    return Padded(rnn.pad_sequence(real, batch_first=True), lengths[:-1])


def pytorchs_gru(ours: BiGRU) -> nn.GRU:
    gru = nn.GRU(ours.drive.in_features, ours.weight.shape[2], bidirectional=True)
    stacked = {
        "weight_ih": ours.drive.weight.chunk(2),
        "bias_ih": ours.drive.bias.chunk(2),
        "weight_hh": ours.weight.unbind(),
        "bias_hh": ours.bias.unbind(),
    }
    gru.load_state_dict(
        {
            f"{name}_l0{suffix}": side
            for name, sides in stacked.items()
            for suffix, side in zip(("", "_reverse"), sides, strict=True)
        }
    )
    return gru.to(ours.weight.device)


def with_pytorchs_gru(model: Module) -> Module:
    """A copy of the model, with the same weights."""
    plain = copy.deepcopy(model)
    for levels in [module for module in plain.modules() if isinstance(module, TemporalLevels)]:
        levels.add_module("gru", pytorchs_gru(levels.gru))
    return plain


def temporal_levels(levels: TemporalLevels, rows: Tensor, lengths: list[int]) -> Tensor:
    packed = rnn.pack_padded_sequence(rows, lengths, batch_first=True, enforce_sorted=False)
    states = rnn.pad_packed_sequence(levels.gru(packed)[0], batch_first=True)[0]
    counts = torch.tensor(lengths, device=rows.device)[:, None]
    weights = levels.taps.weight.split([size * levels.filters for size in levels.sizes])
    pooled = [states.float().sum(1) / counts]
    for size, weight, bias in zip(
        levels.sizes, weights, levels.bias.split(levels.filters), strict=True
    ):
        kernel = weight.unflatten(0, (size, -1)).flip(0).permute(1, 2, 0)
        windows = F.conv1d(states.mT, kernel, bias, padding=size - 1).relu()
        is_real = torch.arange(windows.shape[2], device=rows.device) < counts + size - 1
        pooled.append((windows * is_real[:, None]).amax(2))
    return torch.cat(pooled, 1)


def _spaces(spaces: Spaces, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
    projected = spaces.project(F.dropout(torch.cat(levels, 1), spaces.dropout.p)).float()
    normed = F.batch_norm(
        projected, None, None, spaces.norm.weight, spaces.norm.bias, training=True
    )
    latent, logits = normed.split(spaces.sizes, 1)
    return F.normalize(latent), logits


def losses(model: DualEncoder, videos: Padded, texts: Padded, batch: Batch) -> dict[str, Tensor]:
    frames, scale = F.normalize(videos.values.float(), dim=2), model.lexicon.frame_width**0.5
    temporal = temporal_levels(model.video_levels, scale * frames, videos.lengths)
    video, video_logits = _spaces(
        model.video_spaces, [scale * F.normalize(frames.sum(1)), temporal]
    )
    ids = texts.values
    bags = frames.new_zeros(len(ids), len(model.lexicon.words) + 1)
    bags.scatter_add_(1, ids, bags.new_ones(ids.shape))
    temporal = temporal_levels(model.text_levels, model.word_vectors(ids), texts.lengths)
    text, text_logits = _spaces(model.text_spaces, [bags[:, 1:], temporal])
    concepts = jaccard.reference(text_logits.sigmoid(), video_logits.sigmoid())
    logits = torch.stack([video_logits, text_logits])
    return {
        "latent": triplet((text @ video.T).float(), batch.negatives, model.config.margin).mean(),
        "concepts": triplet(concepts, batch.negatives, model.config.margin).mean(),
        "labels": 2
        * F.binary_cross_entropy_with_logits(logits, batch.concept_targets.expand_as(logits)),
    }

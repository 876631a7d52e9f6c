"""Two multi-level encoders, their latent and concept spaces, and the score."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models import words
from crossreel.core.models.base import Model
from crossreel.core.models.blocks import Dropout, unit
from crossreel.core.models.dual_encoding import alignment
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.dual_encoding.encoders import (
    Sequences,
    TemporalLevels,
    WeightedBatchNorm,
)
from crossreel.core.models.held_out import TRUST_SPEED
from crossreel.core.models.packing import Rows, pack
from crossreel.core.runtime import settings
from crossreel.kernels.jaccard import jaccard

MAX_WORDS = 64
# The logit that a unit of each similarity starts with: the backbone's, latent, concepts.
_INITIAL_MIX = (80.0, 1.0, 1.0)


class Encoded(NamedTuple):
    """A part that the model lacks has no columns."""

    aligned: Tensor
    latent: Tensor
    concepts: Tensor


class Packer:
    """Makes the encoders' inputs."""

    def __init__(self, config: ModelConfig, lexicon: Lexicon, few_shapes: bool = False) -> None:
        self._most, self._few_shapes = config.max_frames, few_shapes
        self._word_ids = {word: id_ for id_, word in enumerate(lexicon.words, 1)}  # 0 is unknown

    def videos(self, videos: Sequence[Rows]) -> Sequences:
        spread = (np.arange(self._most) + 0.5) / self._most
        return Sequences.of(
            [v if len(v) <= self._most else v[(spread * len(v)).astype(int)] for v in videos],
            self._few_shapes,
        )

    def texts(self, texts: Sequence[str]) -> Sequences:
        ids = ([self._word_ids.get(word, 0) for word in words.split_words(text)] for text in texts)
        return Sequences.of([np.array(own[:MAX_WORDS] or [0]) for own in ids], self._few_shapes)


class Spaces(nn.Module):
    def __init__(self, inputs: int, config: ModelConfig, concepts: int) -> None:
        super().__init__()
        self.sizes = [
            config.latent * (config.spaces != "concepts"),
            concepts * (config.spaces != "latent"),
        ]
        self.dropout = Dropout(config.dropout)
        self.project = nn.Linear(inputs, sum(self.sizes), bias=False)
        self.norm = WeightedBatchNorm(sum(self.sizes))

    def projected(self, levels: list[Tensor]) -> Tensor:
        return self.project(self.dropout(torch.cat(levels, 1))).float()

    def forward(self, projected: Tensor, weight: Tensor | None = None) -> list[Tensor]:
        """The latent vector, and the concepts' logits. In training, pass all workers' rows."""
        latent, logits = self.norm(projected, weight).split(self.sizes, 1)
        return [unit(latent), logits]


class Inputs(NamedTuple):
    videos: Sequences
    texts: Sequences
    text_embeddings: Tensor | None


class DualEncoder(Model):
    kind = "dual_encoding"
    bank: Tensor
    initial_mix: Tensor

    def __init__(self, config: ModelConfig, lexicon: Lexicon) -> None:
        super().__init__()
        self.config, self.lexicon, self.packer = config, lexicon, Packer(config, lexicon)
        width, concepts = lexicon.frame_width, len(lexicon.concepts)
        self.video_levels = TemporalLevels(width, config.gru, config.filters, (2, 3, 4, 5))
        self.video_spaces = Spaces(width + self.video_levels.width, config, concepts)
        self.word_vectors = nn.Embedding(len(lexicon.words) + 1, config.word_width)
        nn.init.uniform_(self.word_vectors.weight, -0.5, 0.5)
        self.text_levels = TemporalLevels(config.word_width, config.gru, config.filters, (2, 3, 4))
        text_width = len(lexicon.words) + self.text_levels.width + width * config.alignment
        self.text_spaces = Spaces(text_width, config, concepts)
        if config.alignment:
            self.register_buffer("bank", torch.zeros(lexicon.bank, width))
            self.register_buffer("initial_mix", torch.tensor(_INITIAL_MIX), persistent=False)
            self.mix_shift = nn.Parameter(torch.zeros(3))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(settings.from_dict(ModelConfig, config["model"]), Lexicon(**config["lexicon"]))

    def collate(
        self, videos: Sequence[Rows], texts: Sequence[str], embeddings: Sequence[Rows] = ()
    ) -> Inputs:
        """Each video is [frames, width]. With `alignment`, each text needs its embedding too."""
        packed = pack([own[None] for own in embeddings]) if len(embeddings) else None
        return Inputs(self.packer.videos(videos), self.packer.texts(texts), packed)

    def forward(self, inputs: Inputs) -> Tensor:
        """Scores, [texts, videos]."""
        texts = self.encode_texts(inputs.texts, inputs.text_embeddings)
        return self.score(with_probs(texts), with_probs(self.encode_videos(inputs.videos)))

    def encode_videos(self, videos: Sequences) -> Encoded:
        """`concepts` holds logits; see `with_probs`."""
        aligned, projected = self.project_videos(videos)
        return Encoded(aligned, *self.video_spaces(projected))

    def encode_texts(self, texts: Sequences, embeddings: Tensor | None) -> Encoded:
        """`embeddings` are the backbone's, which only `alignment` needs."""
        aligned, projected = self.project_texts(texts, embeddings)
        return Encoded(aligned, *self.text_spaces(projected))

    def project_videos(
        self, videos: Sequences, own_captions: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """All of `encode_videos` that needs no other sample: `aligned`, and the spaces' input."""
        frames, scale = F.normalize(videos.values.float()), self.lexicon.frame_width**0.5
        pooled = F.normalize(videos.mean(frames))
        levels = [scale * pooled, self.video_levels(scale * frames, videos)]
        aligned = pooled[:, :0]
        if self.config.alignment:
            hidden = None if own_captions is None else own_captions[:, None]
            aligned = alignment.of_videos(frames, videos, self.bank, hidden, pooled)
        return aligned, self.video_spaces.projected(levels)

    def project_texts(self, texts: Sequences, embeddings: Tensor | None) -> tuple[Tensor, Tensor]:
        ids, owner = texts.values, texts.segments.owner
        shape = len(texts.segments.offsets) - 1, len(self.lexicon.words) + 1
        ones = torch.ones_like(ids, dtype=torch.float32)
        bags = ones.new_zeros(shape[0] * shape[1]).index_add(0, owner * shape[1] + ids, ones)
        bags = bags.view(shape)[:-1]
        levels, aligned = (
            [bags[:, 1:], self.text_levels(self.word_vectors(ids), texts)],
            bags[:, :0],
        )
        if self.config.alignment:
            assert embeddings is not None
            levels.append(embeddings.float() * self.lexicon.frame_width**0.5)
            aligned = alignment.of_texts(embeddings)
        return aligned, self.text_spaces.projected(levels)

    def mix(self) -> Tensor:
        """With `alignment`, each similarity's weight in the score."""
        return self.initial_mix * (TRUST_SPEED * self.mix_shift).exp()

    def score(self, texts: Encoded, videos: Encoded) -> Tensor:
        """[texts, videos]. A row depends on no other row."""
        aligned, latent, concepts = similarities(texts, videos)
        if self.config.alignment:
            mix = self.mix()
            return aligned + (mix[1] * latent + mix[2] * concepts) / mix[0]
        share = {"hybrid": self.config.latent_share, "latent": 1.0, "concepts": 0.0}[
            self.config.spaces
        ]
        return share * _to_unit_range(latent) + (1 - share) * _to_unit_range(concepts)

    def flops(self, frames: int, words: int, samples: int) -> float:
        def weights(module: nn.Module) -> int:
            return sum(weight.numel() for weight in module.parameters() if weight.ndim > 1)

        per_sample = weights(self.video_spaces) + weights(self.text_spaces)
        return 6.0 * (
            frames * weights(self.video_levels)
            + words * weights(self.text_levels)
            + samples * per_sample
        )


def with_probs(encoded: Encoded) -> Encoded:
    return encoded._replace(concepts=encoded.concepts.sigmoid())


def similarities(texts: Encoded, videos: Encoded) -> tuple[Tensor, Tensor, Tensor]:
    """In the backbone's space, the latent one and that of concepts; zeros where absent."""
    with torch.autocast(texts.latent.device.type, enabled=False):  # ranks need the precision
        latent = texts.latent @ videos.latent.T
        is_aligned = texts.aligned.shape[1] > 0
        aligned = alignment.similarity(texts.aligned, videos.aligned) if is_aligned else 0 * latent
    has_concepts = texts.concepts.shape[1] > 0
    return aligned, latent, jaccard(texts.concepts, videos.concepts) if has_concepts else 0 * latent


def _to_unit_range(scores: Tensor) -> Tensor:
    lowest, highest = scores.aminmax(dim=1, keepdim=True)
    return (scores - lowest) / (highest - lowest).clamp_min(1e-12)

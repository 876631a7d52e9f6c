"""Dual Encoding's settings."""

from dataclasses import dataclass
from typing import Literal

from crossreel.core.runtime.errors import require


@dataclass
class ModelConfig:
    """The network. configs/ holds the paper's values.

    Args:
        spaces: The learned spaces to train and to score by.
        alignment: Also score by the backbone's own similarity, and learn the mix. Ready features
            have no text tower, so they train without it.
        gru: The GRU's width, in each direction.
        filters: Convolution filters of each size.
        word_width: The width of a word vector.
        latent: The latent space's width.
        concepts: The most concepts to mine from the captions.
        fewest_uses: Rarer words are left out of the vocabulary.
        max_frames: Longer videos are sampled evenly.
        dropout: Before each space.
        margin: Of the triplet losses.
        latent_share: Without alignment, the latent space's share of the score.
    """

    spaces: Literal["hybrid", "latent", "concepts"] = "hybrid"
    alignment: bool = True
    gru: int = 256
    filters: int = 256
    word_width: int = 300
    latent: int = 512
    concepts: int = 512
    fewest_uses: int = 2
    max_frames: int = 64
    dropout: float = 0.2
    margin: float = 0.2
    latent_share: float = 0.6

    def __post_init__(self) -> None:
        sizes = (
            self.gru,
            self.filters,
            self.word_width,
            self.latent,
            self.concepts,
            self.max_frames,
        )
        require(min(sizes) >= 1, "The model's widths and max_frames must be at least 1.")
        require(
            0 <= self.dropout < 1 and 0 <= self.latent_share <= 1,
            "model.dropout and model.latent_share must be from 0 to 1.",
        )


@dataclass
class Lexicon:
    """What the data decides."""

    frame_width: int
    words: list[str]
    concepts: list[str]
    bank: int
    """Training captions kept to tell what a video would match anyway."""

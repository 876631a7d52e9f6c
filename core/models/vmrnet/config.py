"""VMRNet's settings."""

from dataclasses import dataclass
from typing import Literal

from crossreel.core.runtime.errors import require
from crossreel.kernels.prompt_attention import MAX_HEAD_WIDTH


@dataclass
class ModelConfig:
    """The network. configs/ holds the paper's values.

    Args:
        vtemo_layers: Layers of the temporal side branch, 0 to 3. They take the last tapped layers.
        prompt: What VTEMo's frames attend to besides frames: the query's mean token, all of its
            tokens, or nothing.
        vtemo_width: VTEMo's width.
        width: The width of fusion, encoder and decoder.
        heads: Attention heads.
        decoder_layers: Decoder blocks.
        dropout: After each attention and feed-forward.
        video_dropout: On the frame features.
        text_dropout: On the token features.
        context: Frames that attend to each other. Longer videos are attended to in even chunks.
        head: centre is the paper's. boundaries lets every frame of a moment find its two ends.
        alignment: Start from the backbone's own text-frame similarity, and learn corrections.
        motion: Add the change between neighbouring frames, and a pyramid of convolutions.
        gating: Scale the frames' channels by the query, before any attention.
        unfrozen_layers: Top layers of the image tower to train. Implies streaming.
        nms_sigma: Soft-NMS multiplies a score by exp(-IoU² / sigma).
        nms_iou: A window that overlaps a better one by more than this is dropped.
    """

    vtemo_layers: int = 1
    prompt: Literal["mean", "tokens", "none"] = "mean"
    vtemo_width: int = 512
    width: int = 256
    heads: int = 8
    decoder_layers: int = 3
    dropout: float = 0.1
    video_dropout: float = 0.5
    text_dropout: float = 0.3
    context: int = 256
    head: Literal["boundaries", "centre"] = "boundaries"
    alignment: bool = True
    motion: bool = True
    gating: bool = True
    unfrozen_layers: int = 0
    nms_sigma: float = 0.5
    nms_iou: float = 0.7

    def __post_init__(self) -> None:
        require(0 <= self.vtemo_layers <= 3, "model.vtemo_layers must be from 0 to 3.")
        require(
            min(self.heads, self.context, self.decoder_layers, self.nms_sigma) > 0,
            "model.heads, context, decoder_layers and nms_sigma must be above 0.",
        )
        require(self.unfrozen_layers >= 0, "model.unfrozen_layers cannot be negative.")
        for width in (self.width, self.vtemo_width):
            require(
                width % (2 * self.heads) == 0 and 0 < width <= MAX_HEAD_WIDTH * self.heads,
                f"A width of {width} must give each of the {self.heads} heads an even number of "
                f"channels, at most {MAX_HEAD_WIDTH}. Change it or model.heads.",
            )
        rates = (self.dropout, self.video_dropout, self.text_dropout)
        require(all(0 <= rate < 1 for rate in rates), "A dropout rate must be from 0 to under 1.")


@dataclass
class LossConfig:
    """Weights of the loss terms.

    Args:
        score: Whether a frame is a moment's centre, or with the boundaries head lies inside one.
        extent: The centre head's width, or the boundaries head's choice of first and last frame.
        offset: The position within a clip.
        saliency: How well each frame shows the query.
    """

    score: float = 2.0
    extent: float = 1.0
    offset: float = 0.5
    saliency: float = 3.0

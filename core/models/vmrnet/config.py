"""VMRNet's settings."""

from dataclasses import dataclass
from typing import Literal

from crossreel.core.runtime.errors import require
from crossreel.core.runtime.settings import added
from crossreel.kernels.prompt_attention import MAX_HEAD_WIDTH

PAPER_WIDTH = 256


@dataclass
class ModelConfig:
    """The network. configs/ holds the paper's values.

    Args:
        head: spans is the default network, which scores whole spans. centre is the paper's
            network. boundaries is the paper's network with version 1's head.
        vtemo_layers: Layers of the temporal side branch, 0 to 3. They take the last tapped layers.
        prompt: What VTEMo's frames attend to besides frames: the query's mean token, all of its
            tokens, or nothing.
        width: Of each member; by default 32 to 128, by the number of training queries. In the
            paper's network, of fusion, encoder and decoder; by default 256.
        members: Small networks that are trained side by side, and averaged.
        dropout: After each layer.
        video_dropout: On the frame features.
        text_dropout: On the query's features.
        context: Frames that attend to each other. Longer videos are attended to in even chunks.
        unfrozen_layers: Top layers of the image tower to train. Implies streaming.
        vtemo_width: VTEMo's width in the paper's network.
        heads: Attention heads in the paper's network.
        decoder_layers: Decoder blocks in the paper's network.
        nms_sigma: In the paper's network, soft-NMS multiplies a score by exp(-IoU² / sigma).
        nms_iou: In the paper's network, a window that overlaps a better one by more is dropped.
        alignment: Version 1's: start from the backbone's text-frame similarity.
        motion: Version 1's: add the change between frames, and a pyramid of convolutions.
        gating: Version 1's: scale the frames' channels by the query.
    """

    head: Literal["spans", "centre", "boundaries"] = "spans"
    vtemo_layers: int = 1
    prompt: Literal["mean", "tokens", "none"] = "mean"
    width: int | None = None
    members: int = added(4, before=1)
    dropout: float = 0.2
    video_dropout: float = 0.5
    text_dropout: float = 0.5
    context: int = 256
    unfrozen_layers: int = 0
    vtemo_width: int = 512
    heads: int = 8
    decoder_layers: int = 3
    nms_sigma: float = 0.5
    nms_iou: float = 0.7
    alignment: bool = False
    motion: bool = False
    gating: bool = False

    @property
    def has_version_1_parts(self) -> bool:
        return self.alignment or self.motion or self.gating

    def __post_init__(self) -> None:
        require(0 <= self.vtemo_layers <= 3, "model.vtemo_layers must be from 0 to 3.")
        require(
            min(self.members, self.heads, self.context, self.decoder_layers, self.nms_sigma) > 0,
            "model.members, heads, context, decoder_layers and nms_sigma must be above 0.",
        )
        require(self.unfrozen_layers >= 0, "model.unfrozen_layers cannot be negative.")
        if self.head == "spans":
            require(
                not self.has_version_1_parts,
                "model.alignment, motion and gating are parts of version 1's network. Drop them, "
                "or add model.head boundaries.",
            )
            require(
                self.width is None or 0 < self.width <= MAX_HEAD_WIDTH,
                f"model.width must be from 1 to {MAX_HEAD_WIDTH}. For more, raise model.members.",
            )
        else:
            self.width = PAPER_WIDTH if self.width is None else self.width
        for width in () if self.head == "spans" else (self.width or 0, self.vtemo_width):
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
        extent: The choice of span. In the paper's network, a moment's width.
        match: Whether the moment is in the video at all.
        saliency: How well each frame shows the query.
        score: In the paper's network, whether a frame is a moment's centre.
        offset: In the paper's network, the centre's position within a clip.
    """

    score: float = 2.0
    extent: float = 1.0
    offset: float = 0.5
    saliency: float = 3.0
    match: float = added(1.0, before=0.0)

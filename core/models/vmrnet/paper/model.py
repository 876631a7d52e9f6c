"""The paper's network: VTEMo, fusion, encoder, decoder and head."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossreel.core.models import blocks
from crossreel.core.models.blocks import Block, Dropout, Prompt
from crossreel.core.models.moments import Example, Scales, Widths
from crossreel.core.models.vmrnet.base import Network
from crossreel.core.models.vmrnet.config import PAPER_WIDTH, LossConfig, ModelConfig
from crossreel.core.models.vmrnet.inputs import Inputs
from crossreel.core.models.vmrnet.paper import losses
from crossreel.core.models.vmrnet.paper.decode import decode
from crossreel.core.models.vmrnet.paper.heads import CentreHead, Head, Targets
from crossreel.core.types import Prediction


class VTEMoLayer(nn.Module):
    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__()
        width = config.vtemo_width
        self.project = nn.Linear(widths.tap or widths.embedding, width)
        self.attention = blocks.Attention(width, config.heads, config.dropout)
        self.norm = nn.LayerNorm(width)
        self.feed_forward = blocks.feed_forward(width, config.dropout)

    def forward(
        self, tap: Tensor, below: Tensor | None, positions: Tensor, offsets: Tensor, prompt: Prompt
    ) -> Tensor:
        frames = self.project(tap) if below is None else self.project(tap) + below
        placed = frames + positions.to(frames.dtype)
        frames = self.norm(frames + self.attention(placed, offsets, (placed, frames), prompt))
        return frames + self.feed_forward(frames)


class VTEMo(nn.Module):
    """The side branch that adds time to the image tower's layers, guided by the query."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__()
        self.config = config
        prompted = config.prompt != "none"
        self.project_prompt = nn.Linear(widths.token, config.vtemo_width) if prompted else None
        self.layers = nn.ModuleList(VTEMoLayer(config, widths) for _ in range(config.vtemo_layers))
        width = config.width or PAPER_WIDTH
        self.out = nn.Sequential(nn.Linear(config.vtemo_width, width), nn.LayerNorm(width))

    def forward(self, taps: Tensor, inputs: Inputs) -> Tensor:
        prompt, offsets = None, inputs.chunks.offsets
        if self.project_prompt is not None and self.config.prompt == "tokens":
            prompt = Prompt(self.project_prompt(inputs.tokens.float()), inputs.words.offsets)
        elif self.project_prompt is not None:
            one_each = torch.arange(len(offsets), dtype=torch.int32, device=offsets.device)
            prompt = Prompt(self.project_prompt(inputs.mean_tokens), one_each)
        positions = blocks.sinusoids(inputs.chunks.before, self.config.vtemo_width)
        frames = None
        for number, layer in enumerate(self.layers, -len(self.layers)):
            frames = layer(taps[:, number], frames, positions, offsets, prompt)
        return self.out(frames)


class Outputs(NamedTuple):
    """[frames, channels of the head]."""

    final: Tensor
    aligned: Tensor | None
    """From version 1's alignment cues alone, which have a loss of their own."""


class PaperNet(Network):
    def __init__(self, config: ModelConfig, widths: Widths, head: Head | None = None) -> None:
        super().__init__(config, widths)
        self.head = head or CentreHead()
        self.width = width = config.width or PAPER_WIDTH

        def block() -> Block:
            return Block(width, config.heads, config.dropout)

        self.vtemo = VTEMo(config, widths) if config.vtemo_layers else None
        fused = widths.embedding + (width if self.vtemo else 0)
        self.embed_frames = self._embed(fused, config.video_dropout)
        self.embed_tokens = self._embed(widths.token, config.text_dropout)
        self.fusion, self.encoder = block(), block()
        self.decoder = nn.ModuleList(block() for _ in range(config.decoder_layers))
        self.memory_norm, self.final_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.out = nn.Linear(width, len(self.head.initial_bias))
        self.out.bias.data = torch.tensor(self.head.initial_bias)

    def _embed(self, inputs: int, dropout: float) -> nn.Module:
        layers = nn.Linear(inputs, self.width), nn.LayerNorm(self.width)
        return nn.Sequential(Dropout(dropout), *layers)

    def targets(self, inputs: Inputs, examples: Sequence[Example], scales: Scales) -> Targets:
        samples = [losses.sample_targets(self.head, *example) for example in examples]
        rows = len(inputs.videos.owner)
        return losses.collate_targets(samples, rows, scales.per_moment, scales.per_frame)

    def losses(self, inputs: Inputs, targets: Targets, weights: LossConfig) -> dict[str, Tensor]:
        final, aligned = self(inputs)
        return losses.losses(self.head, final, aligned, inputs, targets, weights)

    def decode(
        self, outputs: Outputs, inputs: Inputs, durations: Sequence[float], fps: float, top: int
    ) -> list[Prediction]:
        return decode(self.head, outputs.final, inputs.videos, durations, fps, self.config, top)

    def forward(self, inputs: Inputs) -> Outputs:
        embedding, taps = self.features(inputs.frames)
        return Outputs(self._attend(self._join(embedding, taps, inputs), inputs), None)

    def _join(self, embedding: Tensor, taps: Tensor | None, inputs: Inputs) -> Tensor:
        spatial = embedding * self.widths.embedding**0.5  # unit variance, as VTEMo's output has
        if taps is None:  # VTEMo reads the streams
            taps = spatial[:, None].expand(-1, self.config.vtemo_layers, -1)
        parts = [spatial] if self.vtemo is None else [spatial, self.vtemo(taps, inputs)]
        return self.embed_frames(torch.cat(parts, 1)).float()

    def _after_encoder(self, frames: Tensor, inputs: Inputs) -> Tensor:
        return frames

    def _attend(self, frames: Tensor, inputs: Inputs) -> Tensor:
        offsets = inputs.chunks.offsets
        query = Prompt(self.embed_tokens(inputs.tokens.float()), inputs.words.offsets)
        positions = blocks.sinusoids(inputs.chunks.before, self.width)

        fused = self.fusion(frames, positions, offsets)
        frames = self._after_encoder(self.encoder(fused, positions, offsets, prompt=query), inputs)
        memory = self.memory_norm(fused)
        placed_memory, memory = map(blocks.for_matmul, (memory + positions, memory))
        for block in self.decoder:
            frames = block(frames, positions, offsets, memory=(placed_memory, memory))
        with torch.autocast(frames.device.type, enabled=False):  # bf16 cannot hold a long width
            return self.out(self.final_norm(frames))

    def flops(self, frames: Tensor) -> float:
        """Forward and backward, for videos of these lengths. The few query tokens are left out."""
        config = self.config
        per_frame = sum(
            weight.numel()
            for name, weight in self.named_parameters()
            if weight.ndim == 2
            and not name.startswith(("vision", "embed_tokens", "gate", "vtemo.project_prompt"))
            and not name.startswith(("encoder.attention.key", "encoder.attention.value"))
        )
        attended = (
            config.vtemo_layers * config.vtemo_width + (1 + config.decoder_layers) * self.width
        )
        pairs = (frames * frames.clamp_max(config.context)).sum()
        return float(6 * per_frame * frames.sum() + 12 * attended * pairs)

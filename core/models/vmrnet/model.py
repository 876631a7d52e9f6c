"""The network: VTEMo, fusion, encoder, decoder and head, over the backbone's alignment."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from crossreel.core.models import blocks
from crossreel.core.models.blocks import Block, Dropout, Prompt
from crossreel.core.models.held_out import TRUST_SPEED, is_held_out
from crossreel.core.models.moments import Example, MomentModel, Pair, Scales, Widths
from crossreel.core.models.vmrnet import alignment, losses
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.decode import decode
from crossreel.core.models.vmrnet.heads import HEADS, Targets
from crossreel.core.models.vmrnet.inputs import Inputs, collate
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
        self.out = nn.Sequential(
            nn.Linear(config.vtemo_width, config.width), nn.LayerNorm(config.width)
        )

    def forward(self, taps: Tensor, inputs: Inputs) -> Tensor:
        prompt, offsets = None, inputs.chunks.offsets
        if self.project_prompt is not None and self.config.prompt == "tokens":
            prompt = Prompt(self.project_prompt(inputs.tokens.float()), inputs.token_offsets)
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
    """From the alignment cues alone, which have a loss of their own."""


class VMRNet(MomentModel):
    """With `alignment`, the paper's network learns a correction to what the cues predict, and
    held-out videos teach how far to trust that correction."""

    kind, config_type = "vmrnet", ModelConfig
    frames_per_pass: int | None = 64
    """How many frames the image tower takes at a time; None for all."""

    def __init__(
        self, config: ModelConfig, widths: Widths, vision: nn.Module | None = None
    ) -> None:
        super().__init__(config, widths)
        self.vision = vision
        self.head = HEADS[config.head]
        width, channels = config.width, len(self.head.initial_bias)

        def block() -> Block:
            return Block(width, config.heads, config.dropout)

        def embed(inputs: int, dropout: float) -> nn.Module:
            return nn.Sequential(Dropout(dropout), nn.Linear(inputs, width), nn.LayerNorm(width))

        self.vtemo = VTEMo(config, widths) if config.vtemo_layers else None
        fused = widths.embedding + (width if self.vtemo else 0)
        self.embed_frames = embed(fused, config.video_dropout)
        self.embed_tokens = embed(widths.token, config.text_dropout)
        self.fusion, self.encoder = block(), block()
        self.decoder = nn.ModuleList(block() for _ in range(config.decoder_layers))
        self.memory_norm, self.final_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.out = nn.Linear(width, channels)
        if config.motion:
            self.embed_change = embed(widths.embedding, config.video_dropout)
            self.convolutions = blocks.TemporalConvolutions(width, (1, 2, 4, 8, 16), config.dropout)
        if config.gating:
            self.gate = embed(widths.token, config.text_dropout)
        if config.alignment:
            self.alignment = alignment.Alignment(
                widths.bank, widths.embedding, self.head, config.dropout
            )
            self.embed_cues = nn.Linear(alignment.WIDTH, width)
            self.trust = nn.Parameter(torch.zeros(channels))
            blocks.zeroed(self.out)
        first = self.alignment.out if config.alignment else self.out
        first.bias.data = torch.tensor(self.head.initial_bias)

    @property
    def taps_read(self) -> int:
        return self.config.vtemo_layers

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Inputs:
        return collate(pairs, self.config, few_shapes)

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
        return decode(outputs.final, inputs.videos, durations, fps, self.config, top)

    def forward(self, inputs: Inputs) -> Outputs:
        embedding, taps = self._features(inputs.frames)
        if not self.config.alignment:
            return Outputs(self._read(embedding, taps, inputs, None), None)
        hidden, aligned = self.alignment(embedding, inputs)
        correction = self._read(embedding, taps, inputs, self.embed_cues(hidden.detach()))
        trust = (TRUST_SPEED * self.trust).sigmoid()
        if self.training:
            held_out = is_held_out(inputs.video_numbers)[inputs.videos.owner, None]
            correction = torch.where(held_out, trust * correction.detach(), correction)
        else:
            correction = trust * correction
        return Outputs(aligned.detach() + correction, aligned)

    def _features(self, frames: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        if "pixels" in frames:
            return self._from_pixels(frames)
        embedding = frames["embedding"].float()
        if "taps" in frames:
            return embedding, frames["taps"].float()
        standardised = embedding[:, None] * self.widths.embedding**0.5  # VTEMo reads the streams
        return embedding, standardised.expand(-1, self.config.vtemo_layers, -1)

    # The tower's packed weights cannot be traced. Unlike the public name, this imports nothing.
    @torch._disable_dynamo
    def _from_pixels(self, frames: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        assert self.vision is not None
        passes = frames["pixels"].split(self.frames_per_pass or len(frames["pixels"]))
        parts = zip(*map(self.vision, passes), strict=True)
        embedding, taps = (torch.cat(part).index_select(0, frames["source"]) for part in parts)
        return embedding, taps

    def _read(self, embedding: Tensor, taps: Tensor, inputs: Inputs, cues: Tensor | None) -> Tensor:
        """The paper's network."""
        offsets, videos = inputs.chunks.offsets, inputs.videos
        spatial = embedding * self.widths.embedding**0.5  # unit variance, as VTEMo's output has
        parts = [spatial] if self.vtemo is None else [spatial, self.vtemo(taps, inputs)]
        frames = self.embed_frames(torch.cat(parts, 1)).float()
        if self.config.motion:
            change = videos.shift(spatial, -1) - videos.shift(spatial, 1)
            interior = (videos.before > 0) & (videos.after > 0)
            frames = frames + self.embed_change(change * interior[:, None])
        if self.config.gating:
            frames = frames * inputs.chunks.spread(1 + self.gate(inputs.mean_tokens))
        if cues is not None:
            frames = frames + cues
        query = Prompt(self.embed_tokens(inputs.tokens.float()), inputs.token_offsets)
        positions = blocks.sinusoids(inputs.chunks.before, self.config.width)

        fused = self.fusion(frames, positions, offsets)
        frames = self.encoder(fused, positions, offsets, prompt=query)
        if self.config.motion:
            frames = self.convolutions(frames, videos)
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
            config.vtemo_layers * config.vtemo_width + (1 + config.decoder_layers) * config.width
        )
        pairs = (frames * frames.clamp_max(config.context)).sum()
        return float(6 * per_frame * frames.sum() + 12 * attended * pairs)

"""The default network: a few small members, each of which learns to correct the zero-shot rule."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import Dropout, Linear, Prompt
from crossreel.core.models.moments import Example, Scales, Widths
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet import cues, hits, spans
from crossreel.core.models.vmrnet.base import Network
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.inputs import Inputs
from crossreel.core.models.vmrnet.paper.model import PaperNet
from crossreel.core.models.vmrnet.paper.version_1 import Version1
from crossreel.core.models.vmrnet.zero_shot import rule
from crossreel.core.runtime import settings
from crossreel.core.types import Prediction
from crossreel.kernels.prompt_attention import prompt_attention

_DILATIONS = (1, 2, 4, 8)
_VTEMO_AFTER = 2


class MemberLinear(nn.Module):
    """Each member's own layer, on [members, rows, width], in one matmul."""

    def __init__(self, members: int, inputs: int, outputs: int, scale: float = 1.0) -> None:
        super().__init__()
        bound = scale / inputs**0.5
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, rows, self.weight)


def _by_member(rows: Tensor, members: int) -> Tensor:
    return rows.unflatten(1, (members, -1)).transpose(0, 1)


def _normed(hidden: Tensor) -> Tensor:
    return F.layer_norm(hidden, hidden.shape[-1:])


def _changes(frames: Tensor, videos: Segments) -> Tensor:
    """How each frame differs from its video's mean, at one scale for every video and stream."""
    centred = cues.centre(frames, videos)
    sizes = videos.mean(centred.detach().norm(dim=1)) + 0.01
    return centred * videos.spread(8 / sizes)[:, None]


class VTEMoLayer(nn.Module):
    """Frames, with one of the image tower's layers added, attend to each other and to the query.
    Each member is one head."""

    def __init__(self, config: ModelConfig, widths: Widths, width: int) -> None:
        super().__init__()
        self.members, wide = config.members, config.members * width
        self.project_tap = Linear(widths.tap, wide, bias=False) if widths.tap else None
        self.project_prompt = None if config.prompt == "none" else Linear(widths.token, 2 * wide)
        self.query_key_value = MemberLinear(config.members, width, 3 * width)
        self.out = MemberLinear(config.members, width, width, scale=0.3)

    def forward(
        self, hidden: Tensor, tap: Tensor | None, shown: Tensor, offsets: Tensor, prompt: Prompt
    ) -> Tensor:
        if self.project_tap is not None:
            hidden = hidden + 0.2 * shown * _by_member(self.project_tap(tap), self.members)
        query, key, value = self.query_key_value(_normed(hidden)).transpose(0, 1).chunk(3, 2)
        prompts = None
        if self.project_prompt is not None:
            prompts = (
                self.project_prompt(prompt.tokens).unflatten(1, (2, self.members, -1)).unbind(1)
            )
        attended = prompt_attention(query, offsets, (key, value), prompt.offsets, prompts)
        return self.out(attended.transpose(0, 1))


class VMRNet(Network):
    kind = "vmrnet"
    decoy_every = spans.DECOY_EVERY
    bank: Tensor
    mean_query: Tensor
    mean_token: Tensor
    reaches: Tensor

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths)
        members, width = config.members, config.width or 32
        query_width = widths.embedding if widths.common else widths.token
        self.register_buffer("bank", torch.zeros(max(widths.common, 1), widths.embedding))
        self.register_buffer("mean_query", torch.zeros(widths.embedding))
        self.register_buffer("mean_token", torch.zeros(widths.token))
        reaches = torch.tensor(_DILATIONS)[:, None] * torch.tensor([-1, 0, 1])
        self.register_buffer("reaches", cues.frames_a_second(widths.fps) * reaches, False)

        self.embed_cues = Linear(cues.WIDTH, members * width, bias=False)
        self.embed_frames = Linear(widths.embedding, members * width, bias=False)
        self.embed_query = Linear(query_width, 2 * members * width)
        self.convolutions = nn.ModuleList(
            MemberLinear(members, 3 * width, width) for _ in _DILATIONS
        )
        self.vtemo = nn.ModuleList(
            VTEMoLayer(config, widths, width) for _ in range(config.vtemo_layers)
        )
        self.out = MemberLinear(members, width, len(spans.Votes._fields), scale=0)
        self.dropout = Dropout(config.dropout)
        self.drop_video, self.drop_text = (
            Dropout(config.video_dropout),
            Dropout(config.text_dropout),
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Any:
        return build(settings.from_dict(ModelConfig, config["model"]), Widths(**config["widths"]))

    def forward(self, inputs: Inputs) -> spans.Outputs:
        embedding, taps = self.features(inputs.frames)
        found = cues.read(embedding, inputs.texts, inputs.videos, self.bank, self.widths.fps)
        hidden = self._read(embedding, taps, found.stacked(), inputs)
        with torch.autocast(hidden.device.type, enabled=False):
            votes = spans.Votes(*rule(found) + self.out(hidden).permute(2, 0, 1))
        votes = votes._replace(inside=0.2 * votes.inside)  # a sum would learn too fast
        return spans.score(votes, inputs.videos, inputs.span_lengths, self.widths.fps)

    def _read(self, embedding: Tensor, taps: Tensor | None, cued: Tensor, inputs: Inputs) -> Tensor:
        videos, chunks, members = inputs.videos, inputs.chunks, self.config.members
        words = F.normalize(inputs.mean_tokens - self.mean_token)
        if self.widths.common:
            query, samples = F.normalize(inputs.texts - self.mean_query), videos
        else:
            query, samples = words, chunks
        gate, bias = samples.spread(self.embed_query(self.drop_text(8 * query))).chunk(2, 1)
        # What frames show is soon memorised. So a member is often given none of it for a whole
        # sample, and must learn from the cues too.
        shown = embedding.new_ones(len(videos.offsets) - 1, members)
        shown = videos.spread(self.drop_video(shown) if self.widths.common else shown).T[..., None]
        content = self.embed_frames(self.drop_video(_changes(embedding, videos))) * gate
        hidden = _by_member(self.embed_cues(cued).float().add(bias, alpha=0.5), members)
        hidden = hidden.addcmul(self.dropout(_by_member(content, members)), shown, value=0.5)

        reaches = self.reaches[:, None]
        exists = (reaches >= -videos.before[:, None]) & (reaches <= videos.after[:, None])
        rows = torch.arange(len(embedding), device=words.device)[:, None] + reaches * exists
        for number, convolution in enumerate(self.convolutions):
            if number == _VTEMO_AFTER:
                hidden = self._attend(hidden, taps, shown, words, inputs)
            neighbours = _normed(hidden).index_select(1, rows[number].flatten())
            neighbours = neighbours * exists[number].view(-1, 1)
            mixed = convolution(neighbours.view(members, len(embedding), -1))
            hidden = hidden + self.dropout(F.gelu(mixed))
        return hidden

    def _attend(
        self, hidden: Tensor, taps: Tensor | None, shown: Tensor, words: Tensor, inputs: Inputs
    ) -> Tensor:
        offsets = inputs.chunks.offsets
        prompt = Prompt(words, torch.arange(len(offsets), dtype=torch.int32, device=words.device))
        if self.config.prompt == "tokens":
            prompt = Prompt(F.normalize(inputs.tokens - self.mean_token), inputs.words.offsets)
        prompt = prompt._replace(tokens=self.drop_text(4 * prompt.tokens))
        for number, layer in enumerate(self.vtemo, -len(self.vtemo)):
            tap = (
                None if taps is None else self.drop_video(_changes(taps[:, number], inputs.videos))
            )
            hidden = hidden + self.dropout(layer(hidden, tap, shown, offsets, prompt))
        return hidden

    def targets(self, inputs: Inputs, examples: Sequence[Example], scales: Scales) -> spans.Targets:
        return spans.targets(inputs.videos, examples, scales)

    def losses(
        self, inputs: Inputs, targets: spans.Targets, weights: LossConfig
    ) -> dict[str, Tensor]:
        return spans.losses(self(inputs), inputs.videos, targets, weights)

    def decode(
        self,
        outputs: spans.Outputs,
        inputs: Inputs,
        durations: Sequence[float],
        fps: float,
        top: int,
    ) -> list[Prediction]:
        return hits.decode(outputs, inputs.videos, durations, fps, top)

    def flops(self, frames: Tensor) -> float:
        """Forward and backward, with the decoys. The queries' own layers are left out."""
        per_frame = sum(
            weight.numel()
            for name, weight in self.named_parameters()
            if name.endswith("weight")
            and not any(part in name for part in ("vision", "embed_query", "project_prompt"))
        )
        attended = self.config.vtemo_layers * self.embed_cues.out_features
        pairs = (frames * frames.clamp_max(self.config.context)).sum()
        own = (6 * per_frame + 2 * self.bank.numel()) * frames.sum() + 12 * attended * pairs
        return float(own) * (1 + 1 / self.decoy_every)


def build(config: ModelConfig, widths: Widths) -> Network:
    if config.head == "spans":
        return VMRNet(config, widths)
    is_plain = config.head == "centre" and not config.has_version_1_parts
    return (PaperNet if is_plain else Version1)(config, widths)

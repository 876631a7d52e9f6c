"""A model of one's own: Moment-DETR, after Lei, Berg and Bansal (NeurIPS 2021).

    python examples/moment_detr.py --data DATA --run RUN
    ray job submit -- python examples/moment_detr.py --data DATA --run RUN --workers 2
    crossreel evaluate --data DATA --model RUN --plugin examples/moment_detr.py
    crossreel find VIDEO QUERY --model RUN --plugin examples/moment_detr.py

A transformer encodes the clips and the query's tokens together. A decoder turns each of ten learned
slots into a window and a score, and the slots are matched one to one with the true windows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import crossreel
from crossreel import Example, Pair, Prediction, Scales, Widths


@dataclass
class ModelConfig:
    width: int = 256
    heads: int = 8
    layers: int = 2
    slots: int = 10
    dropout: float = 0.1
    input_dropout: float = 0.5


@dataclass
class LossConfig:
    l1: float = 10.0
    iou: float = 1.0
    foreground: float = 4.0
    background_share: float = 0.1
    saliency: float = 1.0
    margin: float = 0.2


class Inputs(NamedTuple):
    clips: Tensor
    tokens: Tensor
    is_clip: Tensor
    is_token: Tensor


class Outputs(NamedTuple):
    windows: Tensor
    """[decoder layers, samples, slots, 2]: centre and width, as fractions of the video."""
    logits: Tensor
    saliency: Tensor


class Targets(NamedTuple):
    windows: list[Tensor]
    inside: Tensor
    scales: Scales


def to_edges(windows: Tensor) -> Tensor:
    centre, width = windows.unbind(-1)
    return torch.stack([centre - width / 2, centre + width / 2], -1)


def generalised_iou(first: Tensor, second: Tensor) -> Tensor:
    """On a line, the generalised IoU is the signed overlap over the hull."""
    first, second = to_edges(first), to_edges(second)
    lower, upper = torch.minimum(first, second), torch.maximum(first, second)
    return (lower[..., 1] - upper[..., 0]) / (upper[..., 1] - lower[..., 0]).clamp_min(1e-6)


def padded(arrays: Sequence[np.ndarray | Tensor]) -> tuple[Tensor, Tensor]:
    rows = pad_sequence(
        [(torch.tensor(a) if isinstance(a, np.ndarray) else a).float() for a in arrays], True
    )
    return rows, torch.arange(rows.shape[1]) < torch.tensor([*map(len, arrays)])[:, None]


class MomentDETR(crossreel.MomentModel):
    kind, config_type = "moment_detr", ModelConfig

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths)
        width = config.width

        def projection(inputs: int) -> nn.Module:
            first, second = (
                [nn.LayerNorm(size), nn.Dropout(config.input_dropout), nn.Linear(size, width)]
                for size in (inputs, width)
            )
            return nn.Sequential(*first, nn.ReLU(), *second)

        def layers(kind: type[nn.Module]) -> nn.ModuleList:
            sizes = width, config.heads, 4 * width, config.dropout
            return nn.ModuleList(kind(*sizes, batch_first=True) for _ in range(config.layers))

        self.project_clips = projection(widths.embedding + 2)
        self.project_tokens = projection(widths.token)
        self.encoder, self.decoder = (
            layers(nn.TransformerEncoderLayer),
            layers(nn.TransformerDecoderLayer),
        )
        self.slots = nn.Parameter(torch.randn(config.slots, width))
        self.window = nn.Sequential(
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, 2),
        )
        self.foreground, self.saliency = nn.Linear(width, 1), nn.Linear(width, 1)

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Inputs:
        clips, is_clip = padded([pair.video["embedding"] for pair in pairs])
        tokens, is_token = padded([pair.text["tokens"] for pair in pairs])
        return Inputs(clips, tokens, is_clip, is_token)

    def forward(self, inputs: Inputs) -> Outputs:
        clips, tokens, is_clip, is_token = inputs
        counts = is_clip.sum(1, keepdim=True)
        ends = is_clip.cumsum(1) / counts
        clips = self.project_clips(torch.cat([clips, torch.stack([ends - 1 / counts, ends], 2)], 2))
        rates = 10_000 ** -torch.linspace(0, 1, self.config.width // 2, device=ends.device)
        angles = 2 * torch.pi * ends[..., None] * rates
        positions = F.pad(torch.cat([angles.sin(), angles.cos()], 2), (0, 0, 0, tokens.shape[1]))
        memory = torch.cat([clips, self.project_tokens(tokens)], 1)
        padding = ~torch.cat([is_clip, is_token], 1)
        for layer in self.encoder:
            memory = layer(memory + positions, src_key_padding_mask=padding)
        slots, states = self.slots.expand(len(memory), -1, -1), []
        for layer in self.decoder:
            slots = layer(slots, memory + positions, memory_key_padding_mask=padding)
            states.append(slots)
        decoded = torch.stack(states)
        return Outputs(
            self.window(decoded).float().sigmoid(),
            self.foreground(decoded)[..., 0].float(),
            self.saliency(memory[:, : clips.shape[1]])[..., 0].float(),
        )

    def targets(self, inputs: Inputs, examples: Sequence[Example], scales: Scales) -> Targets:
        windows, inside = [], torch.zeros(inputs.is_clip.shape)
        for row, (query, frames, duration, fps) in enumerate(examples):
            start, end = torch.tensor(query.usable_windows(duration)).view(-1, 2).T.float()
            windows.append(torch.stack([(start + end) / 2, end - start], 1) / duration)
            times = (torch.arange(frames)[:, None] + 0.5) / fps
            inside[row, :frames] = ((times >= start) & (times < end)).any(1)
        return Targets(windows, inside, scales)

    def losses(self, inputs: Inputs, targets: Targets, weights: LossConfig) -> dict[str, Tensor]:
        windows, logits, saliency = self(inputs)
        is_matched, matched = torch.zeros_like(logits), torch.zeros_like(windows)
        for sample, truth in enumerate(targets.windows):
            found = windows[:, sample, :, None].detach()
            costs = weights.l1 * (found - truth).abs().sum(3) - weights.iou * generalised_iou(
                found, truth
            )
            costs -= weights.foreground * logits[:, sample, :, None].detach().sigmoid()
            for layer, cost in enumerate(costs.cpu()):  # every decoder layer is supervised
                slots, columns = linear_sum_assignment(cost.nan_to_num())
                is_matched[layer, sample, slots], matched[layer, sample, slots] = 1, truth[columns]
        share = weights.background_share + (1 - weights.background_share) * is_matched
        nll = F.binary_cross_entropy_with_logits(logits, is_matched, share, reduction="none")
        # A clip inside a moment should outscore one outside it.
        pairs = targets.inside[:, :, None] * (inputs.is_clip * (1 - targets.inside))[:, None]
        hinge = (weights.margin + saliency[:, None] - saliency[:, :, None]).relu()
        ranking = (pairs * hinge).sum((1, 2)) / pairs.sum((1, 2)).clamp_min(1)
        per_query, per_moment, _ = targets.scales
        return {
            "l1": weights.l1 * per_moment * (is_matched * (windows - matched).abs().mean(3)).sum(),
            "iou": weights.iou
            * per_moment
            * (is_matched * (1 - generalised_iou(windows, matched))).sum(),
            "foreground": weights.foreground * per_query * nll.mean(2).sum(),
            "saliency": weights.saliency * per_query * ranking.sum(),
        }

    def decode(
        self, outputs: Outputs, inputs: Inputs, durations: Sequence[float], fps: float, top: int
    ) -> list[Prediction]:
        probs, order = outputs.logits[-1].sigmoid().sort(descending=True)
        edges = to_edges(outputs.windows[-1]).clamp(0, 1).take_along_dim(order[..., None], 1)
        predictions = []
        for sample, duration in enumerate(durations):
            windows = torch.cat([edges[sample] * duration, probs[sample, :, None]], 1)[:top]
            saliency = outputs.saliency[sample, inputs.is_clip[sample]].sigmoid().cpu().numpy()
            rated = np.interp(
                np.arange(1, max(duration, 2), 2) * fps - 0.5, range(len(saliency)), saliency
            )
            found = windows.double().round(decimals=4).tolist()
            predictions.append(Prediction(found, rated.tolist(), [prob for *_, prob in found]))
        return predictions


@dataclass
class Config(crossreel.MomentConfig):
    """Train Moment-DETR."""

    epochs: int | None = 200
    optimizer: crossreel.OptimizerConfig = field(
        default_factory=lambda: crossreel.OptimizerConfig(lr=1e-4, clip=0.1, schedule="constant")
    )
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)


class MomentDETRTask(crossreel.MomentTask[Config]):
    name, config_type, model_type = "moment_detr", Config, MomentDETR


if __name__ == "__main__":
    crossreel.run_trainer(MomentDETRTask)

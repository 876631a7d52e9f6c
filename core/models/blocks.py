"""Layers that the models share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.packing import Segments
from crossreel.core.runtime.compute.hardware import has_onednn_matmul
from crossreel.kernels.dispatch import compute_dtype
from crossreel.kernels.prompt_attention import prompt_attention


class Dropout(nn.Dropout):
    """On a CPU, PyTorch draws one number for each element, which takes a third of a step. This
    cuts each 64-bit draw in four."""

    def forward(self, values: Tensor) -> Tensor:
        if values.is_cuda or not self.training or not self.p or torch.compiler.is_compiling():
            return super().forward(values)
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        probs = draws.view(torch.int16)[: values.numel()].view(values.shape)
        # Arithmetic on integers is vectorised, where comparing to make booleans is not.
        threshold = min(round(self.p * 2**16) - 2**15, 2**15 - 1)
        kept = probs.clamp_(threshold - 1, threshold).sub_(threshold - 1)
        return values * kept.to(values.dtype).mul_(1 / (1 - self.p))


class Linear(nn.Linear):
    """Takes oneDNN's matmul for CPU inference, where the rows repay reordering the weights."""

    def forward(self, rows: Tensor) -> Tensor:
        infers = rows.is_cpu and not torch.is_grad_enabled() and not self.training
        if (
            infers
            and len(rows) >= 64
            and rows.dtype == self.weight.dtype
            and has_onednn_matmul(rows.dtype)
        ):
            return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")
        return super().forward(rows)


def for_matmul(rows: Tensor) -> Tensor:
    """Autocast would cast rows, and their gradient, once for each layer that reads them."""
    return rows.to(compute_dtype(rows))


class _Unit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = lengths.reciprocal_().nan_to_num_(torch.nan, 0)
        scaled = rows * scale
        ctx.save_for_backward(scaled, scale)
        return scaled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        scaled, scale = ctx.saved_tensors
        along = (gradient * scaled).sum(-1, keepdim=True)
        return torch.addcmul(gradient, scaled, along, value=-1).mul_(scale)


def unit(rows: Tensor) -> Tensor:
    """Rows scaled to unit length, in their own precision and in half of `F.normalize`'s passes."""
    return _Unit.apply(rows)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    rates = 1000.0 ** -torch.linspace(0, 1, width // 2, device=positions.device)
    angles = positions[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)


class Prompt(NamedTuple):
    tokens: Tensor
    offsets: Tensor


class Attention(nn.Module):
    """Frames attend to frames, to a prompt, or to both. Positions go to queries and keys only."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (Linear(width, width) for _ in range(4))
        self.key.bias = None  # type: ignore[assignment]  # softmax cancels it
        self.dropout = Dropout(dropout)

    def forward(
        self,
        placed: Tensor,
        offsets: Tensor,
        frames: tuple[Tensor, Tensor] | None,
        prompt: Prompt | None = None,
    ) -> Tensor:
        """`placed` has its positions added. `frames` is given with them, then without."""

        def split(rows: Tensor) -> Tensor:
            return rows.unflatten(1, (self.heads, -1))

        def keys_and_values(for_keys: Tensor, for_values: Tensor) -> tuple[Tensor, Tensor]:
            return split(self.key(for_keys)), split(self.value(for_values))

        attended = prompt_attention(
            split(self.query(placed)),
            offsets,
            None if frames is None else keys_and_values(*frames),
            None if prompt is None else prompt.offsets,
            None if prompt is None else keys_and_values(prompt.tokens, prompt.tokens),
        )
        return self.dropout(self.out(attended.flatten(1)))


def feed_forward(width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(
        Linear(width, 4 * width), nn.GELU(), Linear(4 * width, width), Dropout(dropout)
    )


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, unless given a `memory` or a `prompt`."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.feed_forward = feed_forward(width, dropout)

    def forward(
        self,
        frames: Tensor,
        positions: Tensor,
        offsets: Tensor,
        memory: tuple[Tensor, Tensor] | None = None,
        prompt: Prompt | None = None,
    ) -> Tensor:
        normed = self.attention_norm(frames)
        placed = for_matmul(normed + positions)
        if memory is None and prompt is None:
            memory = placed, normed
        frames = frames + self.attention(placed, offsets, memory, prompt)
        return frames + self.feed_forward(self.feed_forward_norm(frames))


class TemporalConvolutions(nn.Module):
    """Residual, dilated convolutions of three taps, which stop at each sample's ends."""

    def __init__(self, width: int, dilations: tuple[int, ...], dropout: float) -> None:
        super().__init__()
        self.dilations = dilations
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in dilations)
        self.mixers = nn.ModuleList(Linear(3 * width, width) for _ in dilations)
        self.dropout = Dropout(dropout)

    def forward(self, frames: Tensor, videos: Segments) -> Tensor:
        for by, norm, mixer in zip(self.dilations, self.norms, self.mixers, strict=True):
            active = F.gelu(norm(frames))
            taps = [videos.shift(active, by), active, videos.shift(active, -by)]
            frames = frames + self.dropout(mixer(torch.cat(taps, 1)))
        return frames


def zeroed(layer: nn.Linear) -> nn.Linear:
    """A layer that starts by adding nothing."""
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer

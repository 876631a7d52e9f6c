"""The paper's VMRNet on padded batches, with scaled_dot_product_attention. It borrows our model's
weights and loss terms, so that the two can be compared."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from crossreel.core.models import blocks
from crossreel.core.models.vmrnet.config import LossConfig
from crossreel.core.models.vmrnet.paper.heads import SALIENCY
from crossreel.core.models.vmrnet.paper.model import PaperNet


def collate(samples: Sequence[Mapping[str, np.ndarray]]) -> dict[str, Tensor]:
    """Each sample has `embedding`, `tap`, `tokens` and its targets."""
    batch = {
        name: pad_sequence([torch.tensor(sample[name]) for sample in samples], batch_first=True)
        for name in samples[0]
    }
    for name, mask in (("embedding", "is_frame"), ("tokens", "is_token")):
        lengths = torch.tensor([len(sample[name]) for sample in samples])
        batch[mask] = torch.arange(batch[name].shape[1]) < lengths[:, None]
    return batch


def _attend(
    layer: blocks.Attention, queries: Tensor, keys: Tensor, values: Tensor, is_key: Tensor
) -> Tensor:
    parts = [layer.query(queries), layer.key(keys), layer.value(values)]
    parts = [part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in parts]
    if not queries.is_cuda:  # where SDPA is several times slower in bf16
        parts = [part.float() for part in parts]
    with torch.autocast(queries.device.type, enabled=False):
        attended = F.scaled_dot_product_attention(
            parts[0], parts[1], parts[2], is_key[:, None, None]
        )
    return layer.dropout(layer.out(attended.transpose(1, 2).flatten(2)))


class PaddedVMRNet(nn.Module):
    def __init__(self, model: PaperNet) -> None:
        super().__init__()
        self.net: Any = copy.deepcopy(model)
        for module in self.net.modules():
            if isinstance(module, blocks.Dropout):
                module.__class__ = nn.Dropout  # type: ignore[assignment]

    def _block(
        self,
        block: blocks.Block,
        frames: Tensor,
        positions: Tensor,
        is_key: Tensor,
        *memory: Tensor,
    ) -> Tensor:
        normed = block.attention_norm(frames)
        placed = normed + positions
        keys, values = memory or (placed, normed)
        frames = frames + _attend(block.attention, placed, keys, values, is_key)
        return frames + block.feed_forward(block.feed_forward_norm(frames))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        net, (layer,) = self.net, self.net.vtemo.layers
        is_frame, is_token, tokens = batch["is_frame"], batch["is_token"], batch["tokens"].float()
        steps = torch.arange(is_frame.shape[1], device=tokens.device)
        prompt = net.vtemo.project_prompt(tokens.sum(1) / is_token.sum(1, keepdim=True))[:, None]
        frames = layer.project(batch["tap"].float())
        placed = frames + blocks.sinusoids(steps, frames.shape[2]).to(frames.dtype)
        keys, values = (torch.cat([prompt, rows], 1) for rows in (placed, frames))
        frames = layer.norm(
            frames
            + _attend(layer.attention, placed, keys, values, F.pad(is_frame, (1, 0), value=True))
        )
        temporal = net.vtemo.out(frames + layer.feed_forward(frames))

        spatial = batch["embedding"].float() * net.widths.embedding**0.5
        frames, tokens = (
            net.embed_frames(torch.cat([spatial, temporal], 2)).float(),
            net.embed_tokens(tokens),
        )
        positions = blocks.sinusoids(steps, frames.shape[2])
        fused = self._block(net.fusion, frames, positions, is_frame)
        frames = self._block(net.encoder, fused, positions, is_token, tokens, tokens)
        memory = net.memory_norm(fused)
        placed = memory + positions
        for block in net.decoder:
            frames = self._block(block, frames, positions, is_frame, placed, memory)
        return net.out(net.final_norm(frames)).float()

    def losses(self, batch: Mapping[str, Tensor], weights: LossConfig) -> dict[str, Tensor]:
        outputs = self(batch).flatten(0, 1)
        targets = {name: values.flatten() for name, values in batch.items() if values.ndim == 2}
        by_frame = self.net.head.losses(outputs, targets, None)
        terms = {name: loss.sum() / targets["weight"].sum() for name, loss in by_frame.items()}
        share = targets["is_frame"] / targets["is_frame"].sum()
        terms["saliency"] = F.binary_cross_entropy_with_logits(
            outputs[:, SALIENCY], targets["saliency"], share, reduction="sum"
        )
        return {name: getattr(weights, name) * term for name, term in terms.items()}

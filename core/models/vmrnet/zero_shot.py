"""Moments from the streams' own similarity to the query, with no training."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossreel.core.models.moments import MomentModel, Pair, Widths
from crossreel.core.models.vmrnet import cues, hits, spans
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.inputs import Inputs, collate
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.types import Prediction


def rule(found: cues.Cues) -> Tensor:
    """The frames' votes, as [votes, 1, frames]. docs/models.md says how the weights were chosen."""
    nothing = torch.zeros_like(found.fit)
    votes = spans.Votes(
        start=1.4 * found.cut_before,
        end=1.4 * found.cut_after,
        inside=nothing,
        contrast=0.45 * found.lead,
        level=0.9 * found.look,
        size=nothing - 0.65,
        size_squared=nothing - 0.75,
        seconds=nothing,
        seconds_squared=nothing,
        saliency=found.lead + found.look - 2,
        match=1.6 * found.fit - 5.6,
    )
    return torch.stack(votes)[:, None]


class ZeroShot(MomentModel):
    bank: Tensor

    def __init__(self, bank: Tensor, fps: float = 0.5) -> None:
        """`bank` holds the embeddings of some sentences."""
        widths = Widths(bank.shape[1], 0, 0, 0, len(bank), fps)
        super().__init__(ModelConfig(vtemo_layers=0), widths)
        self.register_buffer("bank", bank)

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Inputs:
        return collate(pairs, self.config, few_shapes)

    def forward(self, inputs: Inputs) -> spans.Outputs:
        embedding, fps = inputs.frames["embedding"].float(), self.widths.fps
        found = cues.read(embedding, inputs.texts, inputs.videos, self.bank, fps)
        return spans.score(spans.Votes(*rule(found)), inputs.videos, inputs.span_lengths, fps)

    def match_of(self, pair: Pair, windows: Sequence[Sequence[float]]) -> list[float]:
        """For the windows that another model found."""
        outputs = self(move(self.collate([pair]), self.bank.device))
        match = outputs.match[0, : len(pair)].sigmoid().cpu().numpy()
        return hits.best_within(match, windows, self.widths.fps)

    def decode(
        self,
        outputs: spans.Outputs,
        inputs: Inputs,
        durations: Sequence[float],
        fps: float,
        top: int,
    ) -> list[Prediction]:
        return hits.decode(outputs, inputs.videos, durations, fps, top)

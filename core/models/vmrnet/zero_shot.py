"""Moments from the streams' own similarity to the query, with no training."""

from collections.abc import Sequence

from torch import Tensor

from crossreel.core.models.moments import MomentModel, Pair, Widths
from crossreel.core.models.vmrnet import alignment
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.decode import decode
from crossreel.core.models.vmrnet.heads import HEADS
from crossreel.core.models.vmrnet.inputs import Inputs, collate
from crossreel.core.types import Prediction


class ZeroShot(MomentModel):
    bank: Tensor

    def __init__(self, bank: Tensor) -> None:
        """`bank` holds the embeddings of some sentences."""
        widths = Widths(bank.shape[1], 0, 0, len(bank))
        super().__init__(ModelConfig(vtemo_layers=0, head="boundaries"), widths)
        self.register_buffer("bank", bank)

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Inputs:
        return collate(pairs, self.config, few_shapes)

    def forward(self, inputs: Inputs) -> Tensor:
        cues = alignment.cues(inputs.frames["embedding"].float(), inputs, self.bank)
        return alignment.prior(cues, HEADS[self.config.head])

    def decode(
        self, outputs: Tensor, inputs: Inputs, durations: Sequence[float], fps: float, top: int
    ) -> list[Prediction]:
        return decode(outputs, inputs.videos, durations, fps, self.config, top)

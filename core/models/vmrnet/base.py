"""What the default network and the paper's share: their batches, and where frames come from."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from crossreel.core.models.moments import MomentModel, Pair, Widths
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.inputs import Inputs, collate


class Network(MomentModel):
    kind, config_type = "vmrnet", ModelConfig
    config: ModelConfig
    frames_per_pass: int | None = 64
    """How many frames the image tower takes at a time; None for all."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths)
        self.vision: nn.Module | None = None

    @property
    def taps_read(self) -> int:
        return self.config.vtemo_layers

    def collate(self, pairs: Sequence[Pair], few_shapes: bool = False) -> Inputs:
        # Learned scores run wild on spans far longer than any that training showed.
        return collate(pairs, self.config, few_shapes, self.widths.longest)

    def features(self, frames: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """The embeddings, and the taps if a backbone made them."""
        if "pixels" in frames:
            return self._from_pixels(frames)
        return frames["embedding"].float(), frames["taps"].float() if "taps" in frames else None

    # The tower's packed weights cannot be traced. Unlike the public name, this imports nothing.
    @torch._disable_dynamo
    def _from_pixels(self, frames: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        assert self.vision is not None
        passes = frames["pixels"].split(self.frames_per_pass or len(frames["pixels"]))
        parts = zip(*map(self.vision, passes), strict=True)
        embedding, taps = (torch.cat(part).index_select(0, frames["source"]) for part in parts)
        return embedding, taps

"""Windows for (video, query) pairs, from a trained VMRNet or from the backbone alone.

Validation, `predict` and `find` all come through here, so they give the same answers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from crossreel.core.models.vmrnet import alignment
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.decode import decode
from crossreel.core.models.vmrnet.heads import HEADS
from crossreel.core.models.vmrnet.inputs import Pair, collate
from crossreel.core.models.vmrnet.model import VMRNet
from crossreel.core.runtime.transfer import move
from crossreel.core.types import Prediction

_FRAMES_PER_BATCH = {"cpu": 2048, "cuda": 16384}
_ZERO_SHOT = ModelConfig(vtemo_layers=0, head="boundaries")


@dataclass
class MomentPredictor:
    model: VMRNet | Tensor
    """A network, which runs in fp32 so that a result does not depend on its batch. Or, for
    zero-shot, a bank of sentence embeddings."""
    fps: float
    device: torch.device

    @property
    def network(self) -> VMRNet | None:
        return self.model if isinstance(self.model, VMRNet) else None

    def predict(self, pairs: Iterable[tuple[Pair, float]], top: int = 10) -> Iterator[Prediction]:
        """Each pair comes with its video's duration."""
        batch: list[tuple[Pair, float]] = []
        frames = 0
        for item in pairs:
            if batch and frames + len(item[0]) > _FRAMES_PER_BATCH[self.device.type]:
                yield from self._predict_batch(batch, top)
                batch, frames = [], 0
            batch.append(item)
            frames += len(item[0])
        if batch:
            yield from self._predict_batch(batch, top)

    @torch.no_grad()
    def _predict_batch(self, batch: list[tuple[Pair, float]], top: int) -> list[Prediction]:
        pairs, durations = zip(*batch, strict=True)
        config = _ZERO_SHOT if self.network is None else self.network.config
        inputs = move(collate(pairs, config), self.device)
        if isinstance(self.model, Tensor):
            cues = alignment.cues(inputs.frames["embedding"].float(), inputs, self.model)
            outputs = alignment.prior(cues, HEADS[config.head])
        else:
            outputs = self.model(inputs).final
        return decode(outputs, inputs.videos, durations, self.fps, config, top)

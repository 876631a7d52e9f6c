"""Windows for (video, query) pairs, from a trained VMRNet or from the backbone alone.

Validation, `predict` and `find` all come through here, so they give the same answers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from crossreel.core.metrics.evaluate import Prediction
from crossreel.core.models.packing import move
from crossreel.core.models.vmrnet import alignment
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.decode import decode
from crossreel.core.models.vmrnet.heads import BoundaryHead
from crossreel.core.models.vmrnet.inputs import Inputs, Pair, collate
from crossreel.core.models.vmrnet.model import VMRNet

_FRAMES_PER_BATCH = {"cpu": 2048, "cuda": 16384}
_ZERO_SHOT = ModelConfig(vtemo_layers=0, head="boundaries")


@dataclass
class MomentPredictor:
    model: VMRNet | None
    """None for zero-shot. It runs in fp32, so that a result does not depend on its batch."""
    fps: float
    device: torch.device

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
        config = self.model.config if self.model else _ZERO_SHOT
        inputs = move(collate(pairs, config), self.device)
        outputs = self.model(inputs).final if self.model else _zero_shot(inputs)
        return decode(outputs, inputs.videos, durations, self.fps, config, top)


def _zero_shot(inputs: Inputs) -> Tensor:
    """What an untrained boundaries head gives: around each frame, the run with the largest sum of
    similarity above a threshold."""
    texts = inputs.texts.float()[inputs.videos.owner]
    similarity = (inputs.frames["embedding"].float() * texts).sum(1)
    prior = alignment.prior(alignment.relative(similarity, inputs.videos))
    return prior[:, None] * prior.new_tensor(BoundaryHead.prior_gain)

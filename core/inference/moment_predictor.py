"""Windows for (video, query) pairs, from a trained model or zero-shot.

Validation, `predict` and `find` all come through here, so they give the same answers.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from crossreel.core.models.moments import MomentModel, Pair
from crossreel.core.models.vmrnet.zero_shot import ZeroShot
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.types import Prediction

_FRAMES_PER_BATCH = {"cpu": 2048, "cuda": 16384}


@dataclass
class MomentPredictor:
    model: MomentModel
    """It runs in fp32, so that a result does not depend on its batch."""
    fps: float
    device: torch.device
    zero_shot: Callable[[], ZeroShot] | None = None
    """Gives the `match` of a model that has none. Without it, that model's score stands in."""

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
        inputs = move(self.model.collate(pairs), self.device)
        predictions = self.model.decode(self.model(inputs), inputs, durations, self.fps, top)
        for pair, found in zip(pairs, predictions, strict=True):
            if found.match:
                continue
            if self.zero_shot and pair.text["embedding"].any():
                found.match = self.zero_shot().match_of(pair, found.windows)
            else:
                found.match = [min(max(score, 0.0), 1.0) for *_, score in found.windows]
        return predictions

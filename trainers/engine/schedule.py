"""The learning rate, as a function of where training stands, so that it needs no saved state."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from crossreel.trainers.engine.config import OptimizerConfig

_WARM_UP_FRACTION = 0.05
_BACKBONE_WARM_UP_FRACTION = 0.1
_PATIENCE = 3


class Rates(NamedTuple):
    head: float
    backbone: float


def rates(config: OptimizerConfig, step: int, steps: int, scores: Sequence[float]) -> Rates:
    head = learning_rate(config, step, steps, scores)
    if config.backbone_lr is None:
        return Rates(head, head)
    # A new head's first gradients are noise, which pretrained layers must not follow.
    warm_up = min(1.0, (step + 1) / (_BACKBONE_WARM_UP_FRACTION * steps))
    return Rates(head, head / config.lr * config.backbone_lr * warm_up)


def learning_rate(config: OptimizerConfig, step: int, steps: int, scores: Sequence[float]) -> float:
    """`scores` holds the validation score of each finished epoch."""
    if config.schedule == "cosine":
        warm_up = min(1.0, (step + 1) / (_WARM_UP_FRACTION * steps))
        return config.lr * warm_up * (1 + math.cos(math.pi * step / steps)) / 2
    rate = config.lr
    if config.schedule == "plateau":
        best, stalled = -math.inf, 0
        for score in scores:
            best, stalled = max(best, score), 0 if score > best else stalled + 1
            rate *= 0.99 * (0.5 if stalled and stalled % _PATIENCE == 0 else 1.0)
    return rate

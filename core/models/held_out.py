"""Training videos that are kept from a network, and teach only how far to trust it.

On few labels a large network memorises, and does harm on new videos. On many it is better than
the backbone's own alignment. These videos tell the two cases apart, without using the val split.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

Numbers = TypeVar("Numbers", np.ndarray, Tensor)
_EVERY = 12
TRUST_SPEED = 100.0
"""Adam moves a parameter by about the learning rate a step. Scaled so, trust settles in dozens."""


def is_held_out(video_numbers: Numbers) -> Numbers:
    return video_numbers % _EVERY == 1

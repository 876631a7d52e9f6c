"""What a search returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from crossreel.core.inference.finder import Moment
from crossreel.core.search.store import Segment

Nearest = Callable[[str, np.ndarray, int], list[tuple[Segment, str, int]]]
"""(kind, query vector, count) to the best rows, each as a segment, a file and a row of that."""
_CONCEPTS_SHOWN = 4


@dataclass(frozen=True)
class VideoHit(Moment):
    concepts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImageHit:
    image: str
    score: float
    concepts: list[str]


@dataclass(frozen=True)
class TextHit:
    text: str
    file: str
    score: float
    concepts: list[str]


def shared_concepts(first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> list[str]:
    """The concepts that both sides are surest of."""
    both = np.minimum(first, second)
    strongest = np.argsort(-both)[:_CONCEPTS_SHOWN]
    return [names[column] for column in strongest if both[column] >= 0.5 * both[strongest[0]]]

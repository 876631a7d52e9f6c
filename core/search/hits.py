"""What a search returns, and how its rankings become one list."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from crossreel.core.inference.finder import Moment
from crossreel.core.models.moments import PROBABLE
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.search.query import Query

Item = TypeVar("Item")
_CONCEPTS_SHOWN = 4
_MOST_OVERLAP = 0.5
"""Of the shorter of two distinct moments."""


@dataclass(frozen=True)
class VideoHit(Moment):
    concepts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ImageHit:
    image: str
    score: float
    concepts: list[str]
    match: float
    source: str = "picture"


@dataclass(frozen=True)
class TextHit:
    text: str
    file: str
    score: float
    concepts: list[str]
    match: float
    source: str = "text"


def file_of(hit: Any) -> str:
    return getattr(hit, "video", None) or getattr(hit, "image", None) or hit.file


def shared_concepts(first: np.ndarray, second: np.ndarray, names: Sequence[str]) -> list[str]:
    """The concepts that both sides are surest of."""
    both = np.minimum(first, second)
    strongest = np.argsort(-both)[:_CONCEPTS_SHOWN]
    return [names[column] for column in strongest if both[column] >= 0.5 * both[strongest[0]]]


def ranking(
    query: Query,
    candidates: Iterable[Item],
    hits_of: Callable[[list[Item]], Iterable[Any]],
    shortlisted: int,
) -> list[Any]:
    """Distinct hits of the first candidates, by score. For `query.all`, more candidates are taken
    until a whole shortlist of them holds no probable hit."""
    hits = []
    for group in batched(candidates, max(shortlisted, query.top)):
        found = [hit for hit in hits_of(group) if not query.all or hit.match >= PROBABLE]
        hits += found
        if not (query.all and found):
            break
    hits.sort(key=lambda hit: (-hit.score, file_of(hit)))
    return _with_falling_matches(list(_distinct(hits, lambda *_: True)))


def merged(query: Query, rankings: Iterable[list[Any]]) -> list[Any]:
    """Scores of different rankings do not compare, but matches do."""

    def are_rivals(hit: Moment, earlier: Moment) -> bool:
        """What is probably both seen and said is listed as both."""
        return hit.source != earlier.source and hit.match < PROBABLE

    hits = _distinct(heapq.merge(*rankings, key=lambda hit: -hit.match), are_rivals)
    return list(islice(hits, None if query.all else query.top))


def _distinct(hits: Iterable[Any], are_rivals: Callable[[Moment, Moment], bool]) -> Iterator[Any]:
    """Less each moment that repeats an earlier rival."""
    kept: dict[str, list[Moment]] = defaultdict(list)
    for hit in hits:
        if isinstance(hit, Moment):
            if any(_repeats(hit, own) and are_rivals(hit, own) for own in kept[hit.video]):
                continue
            kept[hit.video].append(hit)
        yield hit


def _repeats(first: Moment, second: Moment) -> bool:
    shared = min(first.end, second.end) - max(first.start, second.start)
    return shared >= _MOST_OVERLAP * min(first.end - first.start, second.end - second.start)


def _with_falling_matches(hits: list[Any]) -> list[Any]:
    """One model may rank the hits and another give their matches. Where the two disagree, the
    hits share their mean match (isotonic regression), which keeps it calibrated."""
    pools: list[tuple[float, int]] = []
    for hit in hits:
        total, count = hit.match, 1
        while pools and pools[-1][0] / pools[-1][1] < total / count:
            before = pools.pop()
            total, count = total + before[0], count + before[1]
        pools.append((total, count))
    matches = (round(total / count, 6) for total, count in pools for _ in range(count))
    return [replace(hit, match=match) for hit, match in zip(hits, matches, strict=True)]

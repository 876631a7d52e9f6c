"""How likely a line is to say what was asked: by its meaning, and by its very words."""

import math
import re
from functools import cached_property

import numpy as np

from crossreel.core.search.speech.lines import words_of

# A logistic regression on `Wording.features`: see benchmarks/accuracy/speech_search.py.
WEIGHTS, BIAS = np.array([19.3, 1.0, 3.3, -12.2]), -6.4
_QUOTE_LOGIT, _NAME_LOGIT = 4.0, 1.0
_MOST_SCENE_LIKENESS = 0.12
_NEIGHBOURS = 10
"""On each side."""
_SHORTEST_QUOTE = 4
"""Letters. Every talk says "the"."""


def in_context(embeddings: np.ndarray) -> np.ndarray:
    """The vectors of a video's lines, in order, for a query's embedding followed by a 1.

    A query often names the topic, which the line that it means leaves to its neighbours. So each
    line gains their mean, and loses its own likeness to it: a line that only states the topic
    would otherwise answer every query.
    """
    own, rows = embeddings.astype(np.float64), np.arange(len(embeddings))
    sums = np.pad(own.cumsum(0), ((1, 0), (0, 0)))
    first, stop = (rows - _NEIGHBOURS).clip(0), (rows + _NEIGHBOURS + 1).clip(max=len(own))
    context = (sums[stop] - sums[first] - own) / (stop - first - 1).clip(_NEIGHBOURS / 2)[:, None]
    return np.column_stack([own + context, -(own * context).sum(1)]).astype(np.float16)


def spelled(text: str) -> str:
    """A form in which a quote is a substring."""
    return f" {' '.join(words_of(text)).casefold()} "


def _weight(word: str) -> float:
    """In any language, long words are the rare ones. Numbers and ideographs are dense."""
    if any(map(str.isdigit, word)) or ord(word[0]) >= 0x3040:
        return 2.0 * len(word)
    return max(len(word) - 2, 0.5)


def _names(text: str) -> set[str]:
    """Numbers, and capitalised words that do not start a sentence."""
    has_case = any(word.islower() for word in text.split())
    return {
        word.casefold()
        for sentence in re.split(r"[.!?:]\s|[\"“]", text)
        for position, word in enumerate(words_of(sentence))
        if (len(word) > 1 and any(map(str.isdigit, word)))
        or (has_case and position and len(word) > 2 and word[0].isupper())
    }


class Wording:
    """A query's words. `scene_likeness` is its mean cosine with everyday descriptions of video:
    one that reads like those probably asks for what is seen."""

    def __init__(self, query: str, scene_likeness: float) -> None:
        self._scene_likeness = min(max(scene_likeness, 0), _MOST_SCENE_LIKENESS)
        self.phrase, self._names = spelled(query), _names(query)
        self.weights = {word: _weight(word) for word in self.phrase.split()}

    @cached_property
    def _is_quotable(self) -> bool:
        phrase = self.phrase.strip()
        return len(phrase) >= _SHORTEST_QUOTE or not (phrase.isascii() and phrase.isalpha())

    def features(self, line: str, similarity: float) -> list[float]:
        """The similarity, the share of the query's words that are said, whether one of its names
        or numbers is among those, and its likeness to a scene's description."""
        shared = self.weights.keys() & spelled(line).split()
        said = sum(self.weights[word] for word in shared) / (sum(self.weights.values()) or 1)
        return [similarity, said, float(bool(shared & self._names)), self._scene_likeness]

    def logit(self, line: str, similarity: float) -> float:
        logit = float(WEIGHTS @ self.features(line, similarity)) + BIAS
        said, is_name = spelled(line), self.phrase.strip() in _names(line)
        if self.weights and self.phrase in said and (self._is_quotable or is_name):
            return max(logit, 0) + _QUOTE_LOGIT + similarity
        rare = [f" {name} " for name in self._names if len(name) > 2]
        if rare and all(name in said for name in rare):
            return max(logit, _NAME_LOGIT + similarity)
        return logit


def sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2

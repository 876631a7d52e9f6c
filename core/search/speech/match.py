"""How likely a line is to say what was asked: by its meaning, and by its very words."""

import math
import re
from functools import cached_property

import numpy as np

from crossreel.core.search.speech.lines import words_of

# A logistic regression on `Wording.features`: see benchmarks/accuracy/speech_search.py.
WEIGHTS, BIAS = np.array([24.8, 0.6, 3.0]), -10.6
_QUOTE_LOGIT = 4.0
_SHORTEST_QUOTE = 4
"""Letters. Every talk says "the"."""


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
    """A query's words."""

    def __init__(self, query: str) -> None:
        self.phrase, self._names = spelled(query), _names(query)
        self.weights = {word: _weight(word) for word in self.phrase.split()}

    @cached_property
    def _is_quotable(self) -> bool:
        phrase = self.phrase.strip()
        return len(phrase) >= _SHORTEST_QUOTE or not (phrase.isascii() and phrase.isalpha())

    def features(self, line: str, cosine: float) -> list[float]:
        """The cosine, the share of the query's words that are said, and whether one of its
        names or numbers is among those."""
        shared = self.weights.keys() & spelled(line).split()
        said = sum(self.weights[word] for word in shared) / (sum(self.weights.values()) or 1)
        return [cosine, said, float(bool(shared & self._names))]

    def logit(self, line: str, cosine: float) -> float:
        logit = float(WEIGHTS @ self.features(line, cosine)) + BIAS
        if self.weights and self.phrase in spelled(line):
            is_name = self.phrase.strip() in _names(line)
            if self._is_quotable or is_name:
                return max(logit, 0) + _QUOTE_LOGIT + cosine
        return logit


def sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2

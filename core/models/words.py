"""Sentences as words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def commonest(counts: Counter[str], most: int | None = None, fewest_uses: int = 1) -> list[str]:
    ranked = sorted(counts, key=lambda word: (-counts[word], word))
    return [word for word in ranked if counts[word] >= fewest_uses][:most]


def count_words(texts: Iterable[str]) -> Counter[str]:
    return Counter(word for text in texts for word in split_words(text))


def bags_of_words(texts: Sequence[str], vocabulary: Sequence[str]) -> np.ndarray:
    """[texts, vocabulary] of counts. Other words are ignored."""
    column_of = {word: column for column, word in enumerate(vocabulary)}
    bags = np.zeros((len(texts), len(vocabulary)), np.float16)
    for bag, text in zip(bags, texts, strict=True):
        np.add.at(bag, [column_of[word] for word in split_words(text) if word in column_of], 1)
    return bags

"""Concepts: the commonest lemmas of the captions, less stop words."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from crossreel.core.models import words

_STOP_WORDS = frozenset(
    """a about above across after again against all along also an and another any are around as at
    be because before behind being below between both but by can could do down during each few for
    from has have he her here him his how i if in inside into is it its just me more most my near no
    nor not of off on once one only onto or other our out over own s same she should so some someone
    something such t than that the their them then there these they this those through to too toward
    towards under until up very we what when where which while who whom why will with would you
    your""".split()  # noqa: SIM905
)


@cache
def _concept(word: str) -> str | None:
    import simplemma  # slow to load, and needed only for training

    lemma = simplemma.lemmatize(word, lang="en").casefold()
    return None if word in _STOP_WORDS or lemma in _STOP_WORDS or lemma.isdigit() else lemma


def count_concepts(texts: Iterable[str]) -> Counter[str]:
    found = (_concept(word) for text in texts for word in words.split_words(text))
    return Counter(concept for concept in found if concept)

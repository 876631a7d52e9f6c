"""The features of a set of pairs, in two tables, and the word vectors of its labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.features import DeviceBudget
from crossreel.core.data.pairs.sets import ListedPairs, PairSet, Split, table_of
from crossreel.core.data.pairs.tars import TarPairs
from crossreel.core.models import words
from crossreel.core.models.packing import Segments
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.shards.table import local_table

_ROWS_PER_BLOCK = 4096
_SIGNIFICANT = 5.0
"""Standard errors."""


def open_pairs(data: Dataset, splits: Sequence[str]) -> PairSet:
    return (TarPairs if "tars" in data.parts else ListedPairs)(data, splits)


def in_blocks(count: int, size: int = _ROWS_PER_BLOCK) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def commonest_words(pairs: PairSet, split: str, size: int) -> list[str]:
    rows = pairs.splits[split].texts
    texts = (text for block in in_blocks(len(rows)) for text in pairs.captions(rows[block]))
    vocabulary = words.commonest(words.count_words(texts), size)
    require(vocabulary, f"The {split} texts hold no words. Check the text column.")
    return vocabulary


class PairFeatures:
    def __init__(
        self,
        data: Dataset,
        pairs: PairSet,
        cache: FeatureCache | None,
        vocabulary: list[str] | None,
        budget: DeviceBudget,
    ) -> None:
        """`cache` is None for ready features. With a vocabulary, texts are bags of words."""
        self.vocabulary, self._are_ready = vocabulary, cache is None
        if cache is None:
            ids, rows = list(data.shards.entries), data.manifest["rows"]
            images, texts = (table_of(data.shards, ids, name, rows) for name in ("image", "text"))
        elif vocabulary:
            key = storage.digest_of(data.fingerprint(), list(pairs.splits), vocabulary)
            blocks = map(pairs.captions, in_blocks(pairs.text_count))
            bags = (words.bags_of_words(block, vocabulary) for block in blocks)
            images = pairs.image_table(cache)
            texts = local_table(key, pairs.text_count, lambda: bags)
        else:
            images, texts = pairs.image_table(cache), pairs.text_table(cache)
        self._tables = {"image": budget.table(images), "text": budget.table(texts)}
        self.widths = images.shape[1], texts.shape[1]

    def take(self, modality: str, rows: np.ndarray) -> Tensor:
        table = self._tables[modality]
        if isinstance(table, Tensor):
            return table.index_select(0, move(torch.from_numpy(rows), table.device))
        return torch.from_numpy(table[rows])

    def share_a_space(self, split: Split) -> bool:
        """A backbone's towers do. Ready features do if a pair is nearer than two strangers."""
        if self.vocabulary or self.widths[0] != self.widths[1]:
            return False
        if not self._are_ready:
            return True
        samples = np.random.default_rng(0).integers(0, len(split), min(len(split), _ROWS_PER_BLOCK))
        rows = split.images[list(dict.fromkeys(samples))]
        images, texts = (F.normalize(self.take(m, rows).float()) for m in self._tables)
        leads = (images * (texts - texts.roll(1, 0))).sum(1)
        return len(rows) > 1 and bool(leads.mean() * len(rows) ** 0.5 > _SIGNIFICANT * leads.std())


def mean_of_each(rows: Tensor, counts: np.ndarray) -> Tensor:
    if len(rows) == len(counts):
        return rows
    return move(Segments.of(counts), rows.device).mean(rows.float())


def glove_vectors(path: Path, labels: Sequence[str]) -> np.ndarray:
    """Each label's mean word vector, from a text file of `word number number ...` lines."""
    wanted = {word.encode() for label in labels for word in words.split_words(label)}
    vectors = {}
    try:
        with path.open("rb") as file:
            for line in file:
                word, _, numbers = line.partition(b" ")
                if word in wanted and word.decode() not in vectors:
                    vectors[word.decode()] = np.array(numbers.split(), np.float32)
        known = [[vectors[w] for w in words.split_words(label) if w in vectors] for label in labels]
        for label, found in zip(labels, known, strict=True):
            require(
                found, f"{path} has no vector for the label '{label}'. Use label_vectors: learned."
            )
        return np.stack([np.mean(found, 0) for found in known])
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read label vectors from {path}: {error}. Give a GloVe text file, 'backbone' "
            "or 'learned'."
        ) from error

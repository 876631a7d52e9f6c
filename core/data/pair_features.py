"""A prepared set of pairs as two tables: a row for each image, and a row for each caption."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache
from crossreel.core.data.features import DeviceBudget
from crossreel.core.models import words
from crossreel.core.models.packing import Rows, Segments
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.transfer import move
from crossreel.core.shards import ShardSet
from crossreel.core.shards.table import local_table


@dataclass
class Split:
    rows: list[dict[str, Any]]
    images: np.ndarray
    """Each sample's row of the image table."""
    captions: np.ndarray
    """[samples, most captions] of rows of the text table, filled out with -1."""
    missed: int
    """Samples whose image could not be read."""


def label_matrix(rows: Sequence[dict[str, Any]], names: Sequence[str]) -> np.ndarray:
    column_of = {name: column for column, name in enumerate(names)}
    matrix = np.zeros((len(rows), len(names)), bool)
    for number, row in enumerate(rows):
        matrix[number, [column_of[label] for label in row["labels"]]] = True
    return matrix


def label_names(*splits: Split) -> list[str]:
    return sorted({label for split in splits for row in split.rows for label in row["labels"]})


def _from_shards(
    shards: ShardSet | CachedFeatures, ids: Sequence[str], field: str, rows: int
) -> np.ndarray:
    def blocks() -> Iterator[np.ndarray]:
        for group in batched(ids, 32):
            yield np.vstack([arrays[field] for arrays in shards.read_arrays(group)])

    return local_table(storage.digest_of(shards.fingerprint(ids), field), rows, blocks)


class PairFeatures:
    def __init__(
        self,
        data: Dataset,
        cache: FeatureCache | None,
        vocabulary_size: int | None,
        budget: DeviceBudget,
    ) -> None:
        """`cache` is None for ready features. Texts are bags of words if given a size."""
        listed = {split: data.rows(split) for split in data.splits}
        skipped = data.manifest["skipped"]
        kept = {
            s: [row for row in rows if row["image"] not in skipped] for s, rows in listed.items()
        }
        require(kept["train"], f"{data.folder} has no usable training sample. Prepare it again.")
        self.vocabulary: list[str] | None = None
        if cache is None:
            table = partial(
                _from_shards, data.shards, list(data.shards.entries), rows=data.manifest["rows"]
            )
            by_image, by_text = table("image"), table("text")
            image_row = text_row = {str(row): row for row in range(len(by_image))}
        else:
            files = list(data.shards.entries)
            by_image = _from_shards(cache.videos(data.shards), files, "embedding", len(files))
            texts = sorted({*_captions(row for rows in kept.values() for row in rows)})
            if vocabulary_size:
                by_text = self._bags(texts, _captions(kept["train"]), vocabulary_size)
            else:
                by_text = _from_shards(
                    cache.texts(texts, with_tokens=False), texts, "embedding", len(texts)
                )
            image_row, text_row = (
                {name: row for row, name in enumerate(names)} for names in (files, texts)
            )
        self.images, self.texts = budget.table(by_image), budget.table(by_text)
        self.splits = {}
        for split, rows in kept.items():
            own = [[text_row[text] for text in row["captions"] or [row["image"]]] for row in rows]
            most = max(map(len, own), default=1)
            captions = np.array([found + [-1] * (most - len(found)) for found in own])
            images = np.array([image_row[row["image"]] for row in rows], dtype=int)
            self.splits[split] = Split(rows, images, captions, len(listed[split]) - len(rows))

    def _bags(self, texts: list[str], training: Iterable[str], size: int) -> np.ndarray:
        vocabulary = self.vocabulary = words.commonest(words.count_words(training), size)
        require(vocabulary, "The training texts hold no words. Check the text column.")
        return local_table(
            storage.digest_of(texts, vocabulary),
            len(texts),
            lambda: (words.bags_of_words(group, vocabulary) for group in batched(texts, 4096)),
        )

    def of(
        self, split: str, samples: np.ndarray, draws: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor]:
        """Image features, and the mean of the captions' features.

        With `draws`, uniform numbers shaped like the captions, about half of each sample's captions
        are used, so that the model also suits a single sentence.
        """
        captions = self.splits[split].captions[samples]
        images = _take(self.images, self.splits[split].images[samples])
        if captions.shape[1] == 1:
            return images, _take(self.texts, captions[:, 0])
        used = captions >= 0
        if draws is not None:
            draws = draws * used
            used &= draws >= np.minimum(draws.max(1, keepdims=True), 0.5)
        rows = _take(self.texts, captions[used]).float()
        return images, move(Segments.of(used.sum(1)), rows.device).mean(rows)


def _take(table: Rows, rows: np.ndarray) -> Tensor:
    if isinstance(table, Tensor):
        return table.index_select(0, move(torch.from_numpy(rows), table.device))
    return torch.from_numpy(table[rows])


def _captions(rows: Iterable[dict[str, Any]]) -> Iterator[str]:
    return (caption for row in rows for caption in row["captions"])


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

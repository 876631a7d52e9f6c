"""A prepared set of pairs, as rows: one for each image, and one for each text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache
from crossreel.core.data.frame_shards import content_of, jpegs_in
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.shards import ShardSet
from crossreel.core.shards.table import local_table

Row = dict[str, Any]
"""A sample's `image`, `captions` and `labels`."""


@dataclass
class Split:
    """Its samples, in a few bytes each."""

    images: np.ndarray
    """Each sample's image row."""
    texts: np.ndarray
    """The text rows of all the samples, in order."""
    starts: np.ndarray
    """[samples + 1]: where each one's begin in `texts`."""
    set_of: np.ndarray
    label_sets: list[tuple[str, ...]]
    missed: list[Row] = field(default_factory=list)
    """Samples whose image could not be read."""

    def __len__(self) -> int:
        return len(self.images)

    def texts_of(self, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Their text rows, and how many each has."""
        counts = self.starts[samples + 1] - self.starts[samples]
        shifts = np.repeat(self.starts[samples] - (counts.cumsum() - counts), counts)
        return self.texts[np.arange(counts.sum()) + shifts], counts

    def one_text_of(self, samples: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """`draws` are uniform, from 0 to 1."""
        first = self.starts[samples]
        return self.texts[first + (draws * (self.starts[samples + 1] - first)).astype(int)]


def label_matrix(label_sets: Sequence[Sequence[str]], names: Sequence[str]) -> np.ndarray:
    column_of = {name: column for column, name in enumerate(names)}
    matrix = np.zeros((len(label_sets), len(names)), bool)
    for row, labels in zip(matrix, label_sets, strict=True):
        row[[column_of[label] for label in labels]] = True
    return matrix


def label_names(*splits: Split) -> list[str]:
    return sorted({label for split in splits for labels in split.label_sets for label in labels})


def numbered(items: Iterable[Any], numbers: dict[Any, int]) -> np.ndarray:
    """Each item's number. New items are added to `numbers`."""
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int32)


def table_of(
    shards: ShardSet | CachedFeatures, ids: Sequence[str], name: str, rows: int
) -> np.ndarray:
    """The arrays of that name, one below the other."""

    def blocks() -> Iterator[np.ndarray]:
        for group in batched(ids, max(1, min(32, 8192 * len(ids) // rows))):
            yield np.vstack([arrays[name] for arrays in shards.read_arrays(group)])

    return local_table(storage.digest_of(shards.fingerprint(ids), name), rows, blocks)


class PairSet(ABC):
    """Some splits of a prepared folder."""

    splits: dict[str, Split]
    text_count: int

    @abstractmethod
    def names(self, image_rows: np.ndarray) -> list[str]: ...

    @abstractmethod
    def contents(self, image_rows: np.ndarray) -> list[str]:
        """Names that copies share."""

    @abstractmethod
    def jpegs(self, image_rows: np.ndarray) -> Sequence[bytes | memoryview]: ...

    @abstractmethod
    def captions(self, text_rows: np.ndarray) -> list[str]: ...

    @abstractmethod
    def image_table(self, cache: FeatureCache) -> np.ndarray:
        """The backbone's embedding of each row. Called on all workers at once, like the next."""

    @abstractmethod
    def text_table(self, cache: FeatureCache) -> np.ndarray: ...

    def rows(self, split: str) -> list[Row]:
        own = self.splits[split]
        captions = self.captions(own.texts)
        return [
            {
                "image": name,
                "row": int(own.images[number]),
                "captions": captions[own.starts[number] : own.starts[number + 1]],
                "labels": list(own.label_sets[own.set_of[number]]),
            }
            for number, name in enumerate(self.names(own.images))
        ]


class ListedPairs(PairSet):
    """Pairs that the folder lists one by one: of its own images, or of ready features."""

    def __init__(self, data: Dataset, splits: Sequence[str]) -> None:
        self.shards, self.splits = data.shards, {}
        files: dict[str, int] = {}
        texts: dict[str, int] = {}
        for split in splits:
            listed, skipped = data.rows(split), data.manifest["skipped"]
            rows = [row for row in listed if row["image"] not in skipped]
            if "frames" in data.parts:
                image_rows = numbered((row["image"] for row in rows), files)
                text_rows = numbered((text for row in rows for text in row["captions"]), texts)
            else:
                image_rows = text_rows = np.array([int(row["image"]) for row in rows], np.int32)
            starts = np.cumsum([0, *(len(row["captions"]) or 1 for row in rows)])
            sets: dict[tuple[str, ...], int] = {}
            set_of = numbered((tuple(row["labels"]) for row in rows), sets)
            missed = [row for row in listed if row["image"] in skipped]
            self.splits[split] = Split(image_rows, text_rows, starts, set_of, list(sets), missed)
        self._files, self._texts, self.text_count = list(files), list(texts), len(texts)

    def names(self, image_rows: np.ndarray) -> list[str]:
        return [self._files[row] if self._files else str(row) for row in image_rows]

    def contents(self, image_rows: np.ndarray) -> list[str]:
        names = self.names(image_rows)
        return list(map(content_of(self.shards, names).__getitem__, names))

    def jpegs(self, image_rows: np.ndarray) -> list[memoryview]:
        return [jpegs_in(fields)[0] for fields in self.shards.read_ahead(self.names(image_rows))]

    def captions(self, text_rows: np.ndarray) -> list[str]:
        return [self._texts[row] for row in text_rows] if self._texts else []

    def image_table(self, cache: FeatureCache) -> np.ndarray:
        wanted = set(self._files)
        as_stored = [id_ for id_ in self.shards.entries if id_ in wanted]  # neighbours share a read
        return table_of(cache.videos(self.shards, as_stored), self._files, "embedding", len(wanted))

    def text_table(self, cache: FeatureCache) -> np.ndarray:
        encoded = cache.texts(self._texts, with_tokens=False)
        return table_of(encoded, self._texts, "embedding", self.text_count)


@dataclass
class Stills:
    """A set's images as a tuned tower reads them: videos of one frame, named by their rows."""

    pairs: PairSet
    keys: Mapping[str, str]

    def count(self, id_: str) -> int:
        return 1

    def jpegs(self, ids: Sequence[str]) -> list[list[bytes | memoryview]]:
        return [[jpeg] for jpeg in self.pairs.jpegs(np.array(ids, int))]

    def first(self) -> str:
        return "0"

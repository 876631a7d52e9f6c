"""Pairs that stay in users' WebDataset tars.

DATA holds an index of them, in blocks: each image's place and checksum, its captions and its
labels. Only a block at a time is ever held as Python objects, so memory stays small.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import xxhash

from crossreel.core import shards
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache
from crossreel.core.data.pairs.sets import PairSet, Split, numbered, table_of
from crossreel.core.media import images
from crossreel.core.media.sampling import DECODER_VERSION
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import map_ahead, usable_cores
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say
from crossreel.core.shards import Sample, ShardSet

SPLITS = ("train", "val", "test", "database")
RECORD = np.dtype(
    [
        ("offset", "<i8"),
        ("size", "<i8"),
        ("content", "<u8"),
        ("captions", "<i4"),
        ("label_set", "<i4"),
        ("split", "i1"),
    ]
)
_READERS = 32
_REMEDY = "Restore it, or prepare the data again."


def content_number(image: bytes) -> int:
    """A checksum, and a name that copies share."""
    return xxhash.xxh3_64_intdigest(image)


def block_samples(
    id_: str, records: np.ndarray, label_sets: list[Any], texts: list[Any], **facts: Any
) -> Iterator[Sample]:
    """`texts` holds each pair's key and captions. They are stored apart, as planning needs none."""
    fields = {"records": records.tobytes(), "labels": json.dumps(label_sets).encode()}
    yield Sample(id_, fields, facts)
    yield Sample(f"{id_} texts", {"json": json.dumps(texts).encode()})


def read_blocks(
    index: ShardSet, ids: Sequence[str], carved_below: int = 0
) -> Iterator[tuple[np.ndarray, list[tuple[str, ...]]]]:
    """Each block's records and label sets. Training images of a small enough content number are
    the val split."""
    for fields in index.read_ahead(ids):
        records = np.frombuffer(fields["records"], RECORD).copy()
        is_carved = (records["split"] == 0) & (records["content"] < np.uint64(carved_below))
        records["split"][is_carved] = SPLITS.index("val")
        yield records, [tuple(labels) for labels in json.loads(bytes(fields["labels"]))]


def read_texts(index: ShardSet, block: str) -> list[Any]:
    return json.loads(bytes(index.read(f"{block} texts")["json"]))


@dataclass(slots=True)
class _Part:
    """A block's pairs of one split. Their rows follow one another."""

    block: str
    split: int


class TarPairs(PairSet):
    def __init__(self, data: Dataset, splits: Sequence[str]) -> None:
        self.index, self.splits = data.shards, {}
        self._carved_below = data.manifest["carved_below"]
        self._short_side = data.manifest["sampling"]["short_side"]
        self._parts: list[_Part] = []
        self._firsts = {"image": [0], "text": [0]}
        """Each part's first row, and then the number of rows."""
        for split in splits:
            self.splits[split] = self._open(split, [row["block"] for row in data.rows(split)])
        self.text_count = self._firsts["text"][-1]

    def _open(self, split: str, blocks: list[str]) -> Split:
        first_image, first_text = (own[-1] for own in self._firsts.values())
        number = SPLITS.index(split)
        counts, set_of = [np.zeros(1, np.int32)], []
        sets: dict[tuple[str, ...], int] = {}
        read = read_blocks(self.index, blocks, self._carved_below)
        for block, (records, label_sets) in zip(blocks, read, strict=True):
            own = records[records["split"] == number]
            used, inverse = np.unique(own["label_set"], return_inverse=True)
            set_of.append(numbered((label_sets[n] for n in used), sets)[inverse])
            counts.append(own["captions"].copy())
            self._parts.append(_Part(block, number))
            for firsts, rows in zip(
                self._firsts.values(), (len(own), counts[-1].sum()), strict=True
            ):
                firsts.append(firsts[-1] + int(rows))
        return Split(
            np.arange(first_image, self._firsts["image"][-1], dtype=np.int32),
            np.arange(first_text, self._firsts["text"][-1], dtype=np.int32),
            np.concatenate(counts).cumsum(dtype=np.int32),
            np.concatenate(set_of),
            list(sets),
        )

    def _records(self, part: _Part) -> tuple[np.ndarray, np.ndarray]:
        """Its own, and their numbers in the block."""
        ((records, _),) = read_blocks(self.index, [part.block], self._carved_below)
        numbers = np.flatnonzero(records["split"] == part.split)
        return records[numbers], numbers

    def _texts(self, part: _Part) -> list[Any]:
        texts = read_texts(self.index, part.block)
        return [texts[number] for number in self._records(part)[1]]

    def _captions(self, part: _Part) -> list[str]:
        return [caption for _, captions in self._texts(part) for caption in captions]

    def _gather(self, modality: str, rows: np.ndarray, read: Any) -> list[Any]:
        """`read(part, offsets)` gives the items at those rows of a part."""
        firsts, order = np.array(self._firsts[modality]), np.argsort(rows, kind="stable")
        part_of = np.searchsorted(firsts, rows, side="right") - 1
        groups = [(int(part), list(own)) for part, own in groupby(order, part_of.__getitem__)]

        def read_group(group: tuple[int, list[int]]) -> list[Any]:
            return read(self._parts[group[0]], rows[group[1]] - firsts[group[0]])

        items = [item for own in map_ahead(read_group, groups, _READERS) for item in own]
        return [items[position] for position in np.argsort(order)]

    def names(self, image_rows: np.ndarray) -> list[str]:
        def read(part: _Part, offsets: np.ndarray) -> list[str]:
            tar, texts = self.index.entries[part.block].facts["tar"], self._texts(part)
            return [f"{tar.rpartition('/')[2]}: {texts[offset][0]}" for offset in offsets]

        return self._gather("image", image_rows, read)

    def contents(self, image_rows: np.ndarray) -> list[str]:
        def read(part: _Part, offsets: np.ndarray) -> list[str]:
            contents = self._records(part)[0]["content"][offsets]
            return [f"{content:x}-{self._short_side}" for content in contents]

        return self._gather("image", image_rows, read)

    def captions(self, text_rows: np.ndarray) -> list[str]:
        def read(part: _Part, offsets: np.ndarray) -> list[str]:
            return list(map(self._captions(part).__getitem__, offsets))

        return self._gather("text", text_rows, read)

    def jpegs(self, image_rows: np.ndarray) -> list[bytes]:
        def read(part: _Part, offsets: np.ndarray) -> list[bytes]:
            return self._files(part, self._records(part)[0][offsets])

        files = self._gather("image", image_rows, read)
        return list(map_ahead(self._as_stored, files, usable_cores()))

    def _as_stored(self, file: bytes) -> bytes:
        """As `prepare` would store it, and as a search will see it."""
        return images.read_image(file, self._short_side).jpegs[0]

    def _files(self, part: _Part, records: np.ndarray) -> list[bytes]:
        """Records that lie close together are fetched by one request."""
        tar = storage.locate(self.index.entries[part.block].facts["tar"])
        start, end = int(records["offset"].min()), int((records["offset"] + records["size"]).max())
        places = list(zip(records["offset"].tolist(), records["size"].tolist(), strict=True))
        try:
            if end - start < 4 * records["size"].sum() + (1 << 20):
                span = storage.read_range(tar, start, end - start)
                files = [span[offset - start : offset - start + size] for offset, size in places]
            else:
                files = [storage.read_range(tar, offset, size) for offset, size in places]
        except FileNotFoundError as error:
            raise UserError(f"{tar} is missing, and the data is read from it. {_REMEDY}") from error
        require(
            list(map(content_number, files)) == records["content"].tolist(),
            f"{tar} has changed since it was prepared. {_REMEDY}",
        )
        return files

    def _table(self, cache: FeatureCache, modality: str, made_by: str, encode: Any) -> np.ndarray:
        """A part's features are one sample of the cache. `encode(part)` gives them."""
        keys = {}
        for number, part in enumerate(self._parts):
            stored = self.index.fingerprint([part.block, f"{part.block} texts"])
            keys[str(number)] = storage.digest_of(stored, part.split, self._carved_below)

        def samples(ids: Sequence[str]) -> Iterator[list[Sample]]:
            for id_ in ids:
                rows = np.stack(encode(self._parts[int(id_)]))
                yield [shards.array_sample(keys[id_], {"embedding": rows})]

        features = CachedFeatures(cache, cache.folder / f"tar-{modality}s-{made_by}", keys, samples)
        features.fill(f"blocks of {modality}s", 8, cache.world)
        return table_of(features, list(keys), "embedding", self._firsts[modality][-1])

    def image_table(self, cache: FeatureCache) -> np.ndarray:
        def encode(part: _Part) -> list[np.ndarray]:
            files = self._files(part, self._records(part)[0])
            stills = ([jpeg] for jpeg in map_ahead(self._as_stored, files, usable_cores()))
            return [arrays["embedding"][0] for arrays in cache.encoder.encode_videos(stills)]

        made_by = cache.encoder.key(self._short_side, DECODER_VERSION)
        return self._table(cache, "image", made_by, encode)

    def text_table(self, cache: FeatureCache) -> np.ndarray:
        encoder, cut = cache.encoder, 0

        def encode(part: _Part) -> list[np.ndarray]:
            nonlocal cut
            captions = self._captions(part)
            distinct = sorted(set(captions), key=lambda text: (len(text), text))
            found = {}
            for text, (arrays, is_cut) in zip(
                distinct, encoder.encode_texts(distinct), strict=True
            ):
                found[text] = arrays["embedding"]
                cut += is_cut
            return [found[caption] for caption in captions]

        table = self._table(cache, "text", encoder.key(encoder.max_tokens), encode)
        if cut:
            say(f"Texts cut to {encoder.max_tokens} tokens: {cut}")
        return table

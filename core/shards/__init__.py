"""WebDataset shards, each with an index that allows checked random access.

`NAME.tar` is a plain tar whose members are `<ordinal>.<field>`; ids may hold dots, so they live
in the index. `NAME.json` is written after it and so marks it complete.
"""

import io
import tarfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched, map_ahead
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.storage import Location
from crossreel.core.shards.local_cache import LocalCache

_REMEDY = "Restore it from a copy, or delete it and its .json index and make it again."
INDEX = storage.Format("crossreel shard index", 1, _REMEDY)
_BLOCK = tarfile.BLOCKSIZE
_REMOTE_READERS = 64
_READERS_A_BATCH = 16  # since the loader reads many batches at once
# An object store takes about as long to answer as to send this much, so neighbours travel together.
_SPAN_BYTES = 2 << 20
_AHEAD_BYTES = 256 << 20


@dataclass
class Sample:
    id: str
    fields: Mapping[str, bytes]
    facts: dict[str, Any] = field(default_factory=dict)
    """Kept in the index, so that batches can be planned without reading the shard."""


@dataclass(frozen=True, slots=True)
class Entry:
    shard: Location
    offset: int
    size: int
    checksum: str
    facts: dict[str, Any]


def complete_in(folder: Location) -> set[str]:
    """The names, without extension, of the folder's complete shards."""
    return {name[:-5] for name in storage.names_in(folder) if name.endswith(".json")}


def remove(shard: Location) -> None:
    storage.remove(shard.with_suffix(".json"))
    storage.remove(shard)


def write_shard(
    shard: Location, samples: Iterable[Sample], skipped: Mapping[str, str] | None = None
) -> None:
    """Write a tar and its index. `skipped` may be filled in while `samples` is consumed."""
    rows = []
    with storage.atomic_writer(shard) as file:
        for ordinal, sample in enumerate(samples):
            key = f"{shard.stem}-{ordinal:06d}"
            record = b"".join(
                _member(f"{key}.{name}", sample.fields[name]) for name in sample.fields
            )
            rows.append([sample.id, file.tell(), len(record), storage.digest(record), sample.facts])
            file.write(record)
        file.write(bytes(2 * _BLOCK))
        size = file.tell()
    index = {"bytes": size, "samples": rows, "skipped": dict(skipped or {})}
    INDEX.write(shard.with_suffix(".json"), index, indent=None)


def write_shards(folder: Location, samples: Iterable[Sample], per_shard: int) -> "ShardSet":
    paths = []
    for number, group in enumerate(batched(samples, per_shard)):
        paths.append(folder / f"{number:06d}.tar")
        write_shard(paths[-1], group)
    return ShardSet(paths)


def _member(name: str, content: bytes) -> bytes:
    header = tarfile.TarInfo(name)  # its defaults (time 0, no owner) give repeatable bytes
    header.size = len(content)
    return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % _BLOCK)


def _split_record(record: bytes) -> dict[str, memoryview]:
    """The members of a checked run of USTAR blocks, without copies."""
    fields, view, position = {}, memoryview(record), 0
    while position < len(record):
        name = record[record.index(b".", position) + 1 : record.index(b"\0", position)]
        size = int(record[position + 124 : position + 135], 8)
        position += _BLOCK
        fields[name.decode()] = view[position : position + size]
        position += size + -size % _BLOCK
    return fields


@dataclass(eq=False)
class _Span:
    """Neighbouring samples, which one request can fetch."""

    ids: list[str]
    fetching: threading.Lock = field(default_factory=threading.Lock)


class ShardSet:
    """Samples of some shards, by id. Every read is checked against its checksum."""

    def __init__(self, shards: Sequence[Location], cache: LocalCache | None = None) -> None:
        self.shards = list(shards)
        self.entries: dict[str, Entry] = {}
        self.ids_by_shard: dict[Location, list[str]] = {}
        self.skipped: dict[str, str] = {}
        self._remote = not all(isinstance(shard, Path) for shard in shards)
        self._cache = (cache or LocalCache()) if self._remote else None
        readers = _REMOTE_READERS if self._remote else 1
        for shard, index in zip(shards, map_ahead(_read_index, shards, readers), strict=True):
            self.skipped |= index["skipped"]
            self.ids_by_shard[shard] = [row[0] for row in index["samples"]]
            self.entries |= {row[0]: Entry(shard, *row[1:]) for row in index["samples"]}
        self._spans: dict[str, _Span] = {}
        if self._cache:
            for ids in self.ids_by_shard.values():
                for _, neighbours in groupby(ids, lambda i: self.entries[i].offset // _SPAN_BYTES):
                    span = _Span(list(neighbours))
                    self._spans |= dict.fromkeys(span.ids, span)
            # Neighbours that nobody asked for yet are worth fetching only if they will be kept.
            size = sum(entry.size for entry in self.entries.values())
            self._fetches_whole_spans = size < self._cache.capacity / 2

    def fingerprint(self, ids: Iterable[str] | None = None) -> str:
        """A digest of the content of the given samples (default: all), wherever they lie."""
        chosen = self.entries if ids is None else ids
        return storage.digest_of([(id_, self.entries[id_].checksum) for id_ in chosen])

    def read(self, id_: str) -> dict[str, memoryview]:
        if self._cache:
            return self._read_neighbours([id_])[0]
        entry = self.entries[id_]
        return self._checked(id_, storage.read_range(entry.shard, entry.offset, entry.size))

    def read_ahead(
        self, ids: Sequence[str], readers: int = _REMOTE_READERS
    ) -> Iterator[dict[str, memoryview]]:
        """`read` for each, in order. From an object store, many requests are under way at once,
        and neighbours in a shard share one."""
        if not self._cache:
            yield from map(self.read, ids)
            return
        groups = [list(group) for _, group in groupby(ids, self._spans.__getitem__)]
        largest = max((sum(self.entries[id_].size for id_ in own) for own in groups), default=0)
        readers = min(readers, 1 + _AHEAD_BYTES // (1 + largest))
        for samples in map_ahead(self._read_neighbours, groups, readers, ahead=readers):
            yield from samples

    def read_arrays(self, ids: Sequence[str]) -> list[dict[str, np.ndarray]]:
        """The .npy fields of several samples, as read-only arrays."""
        distinct = list(dict.fromkeys(ids))
        if self._cache:
            distinct.sort(key=lambda id_: self._spans[id_].ids[0])
        arrays = {
            id_: {name.removesuffix(".npy"): _view_npy(npy) for name, npy in fields.items()}
            for id_, fields in zip(
                distinct, self.read_ahead(distinct, _READERS_A_BATCH), strict=True
            )
        }
        return [arrays[id_] for id_ in ids]

    def _read_neighbours(self, ids: list[str]) -> list[dict[str, memoryview]]:
        """Samples of one span, from the local cache or by one request."""
        assert self._cache
        span, whole = self._spans[ids[0]], self._fetches_whole_spans
        with span.fetching if whole else nullcontext():  # or two threads would fetch it twice
            kept = {id_: self._cache.get(self.entries[id_].checksum) for id_ in ids}
            missing = [id_ for id_ in ids if kept[id_] is None]
            fetched = self._fetch(span.ids if whole else missing) if missing else {}
        return [
            self._checked(id_, fetched[id_]) if (own := kept[id_]) is None else _split_record(own)
            for id_ in ids
        ]

    def _fetch(self, ids: list[str]) -> dict[str, bytes]:
        assert self._cache
        entries = {id_: self.entries[id_] for id_ in ids}
        start = min(entry.offset for entry in entries.values())
        end = max(entry.offset + entry.size for entry in entries.values())
        content, records = storage.read_range(entries[ids[0]].shard, start, end - start), {}
        for id_, entry in entries.items():
            records[id_] = content[entry.offset - start : entry.offset - start + entry.size]
            self._cache.put(entry.checksum, records[id_])  # which checks it when it is read
        return records

    def _checked(self, id_: str, record: bytes) -> dict[str, memoryview]:
        entry = self.entries[id_]
        if storage.digest(record) != entry.checksum:
            raise UserError(f"{entry.shard} is damaged: '{id_}' fails its checksum. {_REMEDY}")
        return _split_record(record)


def _read_index(shard: Location) -> dict[str, Any]:
    index = INDEX.read(shard.with_suffix(".json"))
    try:
        size = storage.size_of(shard)
    except FileNotFoundError as error:
        raise UserError(f"{shard} is missing. {_REMEDY}") from error
    if size != index["bytes"]:
        raise UserError(
            f"{shard} is truncated or altered: {size} bytes, not {index['bytes']}. {_REMEDY}"
        )
    return index


def array_sample(id_: str, arrays: Mapping[str, np.ndarray], **facts: Any) -> Sample:
    fields = {}
    for name, array in arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
        fields[f"{name}.npy"] = buffer.getvalue()
    return Sample(id_, fields, facts)


def _view_npy(npy: memoryview) -> np.ndarray:
    start = 10 + int.from_bytes(npy[8:10], "little")
    shape, dtype = _parse_npy_header(bytes(npy[8:start]))
    return np.frombuffer(npy, dtype, offset=start).reshape(shape)


@lru_cache(maxsize=4096)  # parsing costs more than reading a sample, and headers repeat
def _parse_npy_header(header: bytes) -> tuple[tuple[int, ...], np.dtype]:
    shape, _, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(header))
    return shape, dtype

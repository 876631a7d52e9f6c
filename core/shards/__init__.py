"""WebDataset shards, each with an index that allows checked random access.

`NAME.tar` is a plain tar whose members are `<ordinal>.<field>`; ids may hold dots, so they live
in the index. `NAME.json` is written after it and so marks it complete.
"""

import io
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.parallel import batched, map_ahead
from crossreel.core.runtime.storage import Location
from crossreel.core.shards.local_cache import LocalCache

_REMEDY = "Restore it from a copy, or delete it and its .json index and make it again."
INDEX = storage.Format("crossreel shard index", 1, _REMEDY)
_BLOCK = tarfile.BLOCKSIZE
_REMOTE_READERS = 16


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

    def fingerprint(self, ids: Iterable[str] | None = None) -> str:
        """A digest of the content of the given samples (default: all), wherever they lie."""
        chosen = self.entries if ids is None else ids
        return storage.digest_of([(id_, self.entries[id_].checksum) for id_ in chosen])

    def read(self, id_: str) -> dict[str, memoryview]:
        entry = self.entries[id_]
        record = self._cache.get(entry.checksum) if self._cache else None
        if record is None:
            record = storage.read_range(entry.shard, entry.offset, entry.size)
            if storage.digest(record) != entry.checksum:
                raise UserError(f"{entry.shard} is damaged: '{id_}' fails its checksum. {_REMEDY}")
            if self._cache:
                self._cache.put(entry.checksum, record)
        return _split_record(record)

    def read_arrays(self, ids: Sequence[str]) -> list[dict[str, np.ndarray]]:
        """The .npy fields of several samples, as read-only arrays."""
        distinct = list(dict.fromkeys(ids))
        records = (
            map_ahead(self.read, distinct, _REMOTE_READERS)
            if self._remote
            else map(self.read, distinct)
        )
        arrays = {
            id_: {name.removesuffix(".npy"): _view_npy(npy) for name, npy in fields.items()}
            for id_, fields in zip(distinct, records, strict=True)
        }
        return [arrays[id_] for id_ in ids]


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

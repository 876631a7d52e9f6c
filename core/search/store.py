"""An index on disk: segments that never change, and a manifest that says which are in use.

An update writes new files first and replaces the manifest last, so an interrupted one leaves the
index as it was after its last whole segment.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from crossreel.core import shards
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError
from crossreel.core.shards import Sample, ShardSet

MANIFEST = "index.json"
_FORMAT = storage.Format("crossreel index", 1, "Give a folder made by `crossreel index`.")
_ROW_BITS = 32


@dataclass
class IndexedFile:
    sample: Sample
    """What search needs of the file once it is shortlisted. Its facts hold the file's `state`."""
    vectors: np.ndarray
    """One row for each of its clips, or lines, for the shortlist."""


class Segment:
    """Some files of one kind: a shard of their samples, and a matrix of their vectors."""

    def __init__(self, folder: Path, number: int, facts: dict[str, Any]) -> None:
        self.number, self.facts, self.kind = number, facts, facts["kind"]
        self.shard = folder / "segments" / f"{number:06d}.tar"

    @cached_property
    def samples(self) -> ShardSet:
        return ShardSet([self.shard])

    @cached_property
    def _names(self) -> list[str]:
        return list(self.samples.entries)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.cumsum([0, *(entry.facts["rows"] for entry in self.samples.entries.values())])

    @property
    def vectors(self) -> np.ndarray:
        """Mapped anew each time, since thousands of open maps would use up file descriptors."""
        path = self.shard.with_suffix(".npy")
        try:
            return np.load(path, mmap_mode="c")
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{path} is damaged ({error}). Build the index anew.") from error

    def vector(self, name: str, row: int) -> np.ndarray:
        return self.vectors[self._firsts[self._names.index(name)] + row].astype(np.float32)

    def files(self) -> dict[str, dict[str, Any]]:
        removed = self.facts["removed"]
        return {name: e.facts for name, e in self.samples.entries.items() if name not in removed}

    def live_rows(self) -> np.ndarray:
        live = np.ones(self.facts["rows"], bool)
        for first, stop in self.facts["removed"].values():
            live[first:stop] = False
        return np.flatnonzero(live)

    def ids(self, rows: np.ndarray) -> np.ndarray:
        return rows + (self.number << _ROW_BITS)

    def locate(self, row: int) -> tuple[str, int]:
        """The file that a row belongs to, and which of its rows that is."""
        position = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return self._names[position], row - int(self._firsts[position])

    def remove(self, names: set[str]) -> None:
        for position, name in enumerate(self.samples.entries):
            if name in names:
                self.facts["removed"][name] = self._firsts[position : position + 2].tolist()


class Store:
    def __init__(self, folder: Path, manifest: dict[str, Any] | None = None) -> None:
        self.folder, self.manifest = folder, manifest or _FORMAT.read(folder / MANIFEST)
        self.segments = {
            int(number): Segment(folder, int(number), facts)
            for number, facts in self.manifest["segments"].items()
        }

    @classmethod
    def create(cls, folder: Path, /, **facts: Any) -> "Store":
        store = cls(folder, {**facts, "segments": {}, "approximate": {}, "skipped": {}, "next": 0})
        store.commit()
        return store

    def of_kind(self, kind: str) -> list[Segment]:
        return [segment for segment in self.segments.values() if segment.kind == kind]

    def files(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return (item for segment in self.segments.values() for item in segment.files().items())

    def locate(self, id_: int) -> tuple[Segment, str, int]:
        segment = self.segments[id_ >> _ROW_BITS]
        return segment, *segment.locate(id_ & ((1 << _ROW_BITS) - 1))

    def vectors_of(self, ids: np.ndarray) -> np.ndarray:
        """`ids` must be sorted."""
        numbers, rows = np.divmod(ids, 1 << _ROW_BITS)
        parts = [self.segments[n].vectors[rows[numbers == n]] for n in np.unique(numbers).tolist()]
        return np.concatenate(parts).astype(np.float32)

    def new_number(self) -> int:
        self.manifest["next"] += 1
        return self.manifest["next"]

    def remove(self, names: set[str]) -> None:
        for segment in list(self.segments.values()):
            segment.remove(names)
            if not segment.files():
                del self.segments[segment.number]

    def add(self, kind: str, files: Sequence[IndexedFile]) -> None:
        for file in files:
            file.sample.facts["rows"] = len(file.vectors)
        vectors = np.concatenate([file.vectors for file in files]).astype(np.float16)
        facts = {"kind": kind, "rows": len(vectors), "removed": {}}
        segment = Segment(self.folder, self.new_number(), facts)
        shards.write_shard(segment.shard, (file.sample for file in files))
        with storage.atomic_writer(segment.shard.with_suffix(".npy")) as out:
            np.save(out, vectors)
        self.segments[segment.number] = segment

    def commit(self) -> None:
        self.manifest["segments"] = {number: s.facts for number, s in self.segments.items()}
        _FORMAT.write(self.folder / MANIFEST, self.manifest, indent=None)

    def delete_unused(self) -> None:
        used = {*self.segments, *(own["number"] for own in self.manifest["approximate"].values())}
        storage.remove_unfinished(self.folder / "segments")
        for path in (self.folder / "segments").glob("*"):
            number = re.fullmatch(r"(\d+)\.(tar|json|npy|faiss)", path.name)
            if number and int(number[1]) not in used:
                path.unlink()

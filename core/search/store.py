"""An index on disk or in an object store: segments, and a manifest that says which are in use.

An update writes new files first and replaces the manifest last, so an interrupted one leaves the
index as it was after its last whole segment.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from crossreel.core import shards
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.storage import Location
from crossreel.core.search.catalog import File, Files
from crossreel.core.search.segment import Encoded, Segment

MANIFEST, SPARE_MANIFEST = "index.json", "index.spare.json"
_FORMAT = storage.Format("crossreel index", 2, "Give a folder made by `crossreel index`.")
SEGMENT_ROWS = 32_768
_MOST_SMALL_SEGMENTS, _MOST_UNUSED = 8, 0.25


class Store:
    def __init__(self, folder: Location, manifest: dict[str, Any] | None = None) -> None:
        self.folder = folder
        self.manifest = manifest or _read_manifest(folder)
        self.files: Files = {
            path: File(**facts) for path, facts in self.manifest.pop("files").items()
        }
        self.segments = {
            int(number): Segment(_shard(folder, int(number)), **facts)
            for number, facts in self.manifest.pop("segments").items()
        }

    @classmethod
    def create(cls, folder: Location, /, **facts: Any) -> "Store":
        empty: dict[str, Any] = {name: {} for name in ("files", "segments", "skipped", "speech")}
        store = cls(folder, facts | empty | {"folders": [], "next": 0})
        store.commit()
        return store

    def keep_loaded(self, earlier: "Store") -> None:
        """Take over the segments that an earlier state of this index has read already."""
        for number, segment in earlier.segments.items():
            is_same = (
                number in self.segments and self.segments[number].describe() == segment.describe()
            )
            if is_same and not segment.damaged:
                self.segments[number] = segment

    def of_kind(self, kind: str) -> list[Segment]:
        return [segment for segment in self.segments.values() if segment.kind == kind]

    @cached_property
    def paths(self) -> dict[tuple[str, str], list[str]]:
        """The files that hold each (kind, key), as of the last commit."""
        paths = defaultdict(list)
        for path, file in sorted(self.files.items()):
            paths[file.kind, file.key].append(path)
            if file.speech:
                paths["speech", file.speech].append(path)
        return dict(paths)

    def held(self) -> set[tuple[str, str]]:
        return {(segment.kind, key) for segment in self.segments.values() for key in segment.keys}

    def duration_of(self, key: str) -> float | None:
        for segment in self.of_kind("video"):
            if key in segment.keys and (entry := segment.read(segment.keys.index(key))):
                return entry.sample.facts["duration"]
        return None

    def entries(self, segment: Segment) -> Iterator[Encoded]:
        """Those that are intact, and that some file holds."""
        reader = segment.unloaded()
        for position, key in enumerate(segment.keys):
            if (segment.kind, key) in self.paths and (entry := reader.read(position)):
                yield entry

    def add(self, kind: str, entries: Sequence[Encoded]) -> None:
        number = self.manifest["next"] = self.manifest["next"] + 1
        self.segments[number] = Segment.write(_shard(self.folder, number), kind, entries)

    def commit(self) -> None:
        self.__dict__.pop("paths", None)
        self._write(MANIFEST)

    def _write(self, name: str) -> None:
        files = {path: vars(file) for path, file in self.files.items()}
        segments = {number: segment.describe() for number, segment in self.segments.items()}
        fields = self.manifest | {"files": files, "segments": segments}
        _FORMAT.write(self.folder / name, fields, indent=None)

    def drop_damaged(self) -> int:
        """Check every entry in use, and say how many were lost."""
        for segment in self.segments.values():
            for _ in self.entries(segment):
                pass
        lost = sum(len(segment.damaged) for segment in self.segments.values())
        self._rewrite(n for n, s in self.segments.items() if s.damaged or s.checksums is None)
        return lost

    def compact(self, fully: bool) -> None:
        """Merge small segments, and rewrite those in which much, or anything, is unused."""
        small, wasteful = defaultdict(list), set()
        for number, segment in self.segments.items():
            sizes = [max(rows, 1) for rows in segment.rows]
            unused = sum(
                size
                for key, size in zip(segment.keys, sizes, strict=True)
                if (segment.kind, key) not in self.paths
            )
            if unused > (0 if fully else _MOST_UNUSED * sum(sizes)):
                wasteful.add(number)
            if sum(sizes) < SEGMENT_ROWS // 4:
                small[segment.kind].append(number)
        crowded = [n for own in small.values() if len(own) > _MOST_SMALL_SEGMENTS for n in own]
        self._rewrite(wasteful.union(crowded))

    def _rewrite(self, numbers: Iterable[int]) -> None:
        old = [self.segments.pop(number) for number in sorted(numbers)]
        for kind in sorted({segment.kind for segment in old}):
            waiting: dict[str, Encoded] = {}
            rows = 0
            for entry in (e for s in old if s.kind == kind for e in self.entries(s)):
                waiting[entry.sample.id], rows = entry, rows + len(entry.vectors)
                if rows >= SEGMENT_ROWS:
                    self.add(kind, list(waiting.values()))
                    waiting, rows = {}, 0
            if waiting:
                self.add(kind, list(waiting.values()))

    def finish(self) -> None:
        """Commit, and delete the files that are no longer in use."""
        self.commit()
        self._write(SPARE_MANIFEST)
        for folder in (self.folder, self.folder / "segments"):
            storage.remove_unfinished(folder)
        for name in storage.names_in(self.folder / "segments"):
            own = re.fullmatch(r"(\d+)\.(tar|json|npy|faiss)", name)
            if own and int(own[1]) not in self.segments:
                storage.remove(self.folder / "segments" / name)


def _shard(folder: Location, number: int) -> Location:
    return folder / "segments" / f"{number:06d}.tar"


def _read_manifest(folder: Location) -> dict[str, Any]:
    try:
        manifest = _FORMAT.read(folder / MANIFEST)
    except UserError as error:
        # The spare is as old as the last whole update, and no segment has been deleted since.
        if error.__cause__ is None or not storage.exists(folder / SPARE_MANIFEST):
            raise
        manifest = _FORMAT.read(folder / SPARE_MANIFEST)
    return manifest if "files" in manifest else _from_version_1(folder, manifest)


def _from_version_1(folder: Location, old: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew a file by its name in one folder, and kept that in the segment's shard."""
    files, segments = {}, {}
    for number, facts in old["segments"].items():
        kind, entries = facts["kind"], {}
        with suppress(UserError):  # its files are then encoded anew
            entries = shards.ShardSet([_shard(folder, int(number))]).entries
        keys = [storage.digest_of(number, name, e.checksum) for name, e in entries.items()]
        for key, (name, entry) in zip(keys, entries.items(), strict=True):
            if name not in facts["removed"]:
                files[f"{old['folder']}/{name}"] = vars(File(kind, key, None, entry.facts["state"]))
        rows = [entry.facts["rows"] for entry in entries.values()]
        if entries:
            segments[number] = {"kind": kind, "keys": keys, "rows": rows, "checksums": None}
    sources = ["pairs" if "icca" in old["models"] else "frames"]
    kept = {name: old[name] for name in ("models", "backbone", "skipped", "next")}
    return kept | {
        "folders": [old["folder"]],
        "speech": {},
        "sources": sources,
        "files": files,
        "segments": segments,
    }

"""The folder that `prepare` writes: shards, one JSON Lines file a split, and a manifest."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from crossreel.core.data import streams
from crossreel.core.formats.annotations import parse_queries
from crossreel.core.runtime import storage
from crossreel.core.runtime.claim import claimed
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import ShardSet
from crossreel.core.shards.local_cache import LocalCache
from crossreel.core.types import Query

SPLITS = ("train", "val", "test")
KINDS = ("moments", "captions", "pairs")
_MANIFEST, _UNFINISHED = "dataset.json", "unfinished.json"
_CARVED_FRACTION = 0.1


def _manifest_format(kind: str) -> storage.Format:
    remedy = f"Give --data a folder made by `crossreel prepare {kind}`."
    return storage.Format(f"crossreel {kind} data", 2, remedy)


def kind_of(folder: Location) -> str:
    path = folder / _MANIFEST
    head = storage.read_bytes(path)[:100] if storage.exists(path) else b""
    return next((kind for kind in KINDS if _manifest_format(kind).kind.encode() in head), KINDS[0])


@contextmanager
def preparing(out: Location) -> Iterator[None]:
    """Hold an empty folder, or one that an interrupted `prepare` left."""
    with claimed(out, _UNFINISHED, "--out"):
        storage.write_bytes(out / _UNFINISHED, b"{}\n")
        for name in storage.names_in(out):
            storage.remove_unfinished(out / name)
        yield


def finish(
    out: Location,
    kind: str,
    parts: Sequence[ShardSet],
    splits: Mapping[str, Iterable[dict[str, Any]]],
    **facts: Any,
) -> None:
    """Write the annotations, then the manifest, which marks the folder complete."""
    checksums, counts = {}, {}
    for split, given in splits.items():
        rows = list(given)
        content = "".join(json.dumps(row) + "\n" for row in rows).encode()
        storage.write_bytes(out / f"{split}.jsonl", content)
        checksums[split] = storage.digest(content)
        counts[split] = sum(row.get("pairs", 1) for row in rows)  # a row may be a block of pairs
    manifest = {
        "skipped": parts[0].skipped,
        **facts,
        "shards": [f"{s.parent.name}/{s.name}" for part in parts for s in part.shards],
        "splits": checksums,
    }
    _manifest_format(kind).write(out / _MANIFEST, manifest)
    storage.remove(out / _UNFINISHED)
    say(f"Prepared {out}: " + ", ".join(f"{count} {split}" for split, count in counts.items()))


def carve(content: Mapping[str, str], split: str = "val", most: int | None = None) -> set[str]:
    """A tenth of the training files, chosen by name. Files of equal `content` stay together."""
    copies = defaultdict(list)
    for id_ in sorted(content, key=lambda id_: storage.digest(id_.encode())):
        copies[content[id_]].append(id_)
    count = min(max(1, round(_CARVED_FRACTION * len(copies))), len(copies) - 1)
    held_out = {id_ for ids in list(copies.values())[:count][:most] for id_ in ids}
    if held_out:
        say(f"No {split} split was given: holding out {len(held_out)} of {len(content)}.")
    return held_out


def report_overlap(content_by_split: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Tell the user of files that are evaluated, and trained on under any name."""
    trained = set(content_by_split["train"].values())
    overlap = {
        split: sorted(id_ for id_, own in content.items() if own in trained)
        for split, content in content_by_split.items()
        if split in SPLITS[1:]
    }
    for split, ids in overlap.items():
        say_some(f"In both train and {split}, which flatters its figures", ids)
    return overlap


class Dataset:
    """A prepared folder, opened."""

    def __init__(self, folder: Location, kind: str, cache: LocalCache | None = None) -> None:
        self.folder = folder
        self.manifest = _manifest_format(kind).read(folder / _MANIFEST)
        by_part = defaultdict(list)
        for name in self.manifest["shards"]:
            require(
                ".." not in name and not name.startswith("/"),
                f"{folder / _MANIFEST} names a shard outside its folder. Prepare the data again.",
            )
            by_part[name.partition("/")[0]].append(folder / name)
        self.parts = {part: ShardSet(paths, cache) for part, paths in by_part.items()}
        """Whichever it has of frames, features, transcripts and queries, in that order."""
        self.shards = next(iter(self.parts.values()))
        self.streams = streams.read_streams(self.manifest)
        self.fps = self.streams[0].fps
        self.splits: list[str] = list(self.manifest["splits"])

    @cached_property
    def videos(self) -> dict[str, dict[str, Any]]:
        """The `frames` and `duration` of each video that could be read."""
        facts = ((id_, entry.facts) for id_, entry in self.shards.entries.items())
        return {id_: own for id_, own in facts if own and id_ not in self.manifest["skipped"]}

    def fingerprint(self) -> str:
        facts: list[Any] = [part.fingerprint() for part in self.parts.values()]
        if self.fps and "frames" not in self.parts:  # frames tell their own rate
            facts.append(self.fps)
        return storage.digest_of(*facts, self.manifest["splits"])

    def text(self, split: str) -> str:
        path = self.folder / f"{split}.jsonl"
        content = storage.read_bytes(path) if storage.exists(path) else b""
        require(
            storage.digest(content) == self.manifest["splits"][split],
            f"{path} has changed since it was prepared. Restore it, or prepare the data again.",
        )
        return content.decode()

    def rows(self, split: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.text(split).splitlines()]

    def queries(self, split: str) -> list[Query]:
        return parse_queries(Path(split), self.text(split))

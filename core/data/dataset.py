"""The folder that `prepare` writes: shards, one JSON Lines file a split, and a manifest."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import ShardSet
from crossreel.core.shards.local_cache import LocalCache

SPLITS = ("train", "val", "test")
_MANIFEST, _UNFINISHED = "dataset.json", "unfinished.json"
_CARVED_FRACTION = 0.1


def _manifest_format(kind: str) -> storage.Format:
    remedy = f"Give --data a folder made by `crossreel prepare {kind}`."
    return storage.Format(f"crossreel {kind} data", 1, remedy)


def begin(out: Location, *plan: Any) -> None:
    """Claim an empty folder, or one that an interrupted `prepare` with the same plan left."""
    claim = json.dumps({"plan": storage.digest_of(*plan)}).encode()
    names = storage.names_in(out)
    resumable = (
        _UNFINISHED in names
        and _MANIFEST not in names
        and (names == [_UNFINISHED] or storage.read_bytes(out / _UNFINISHED) == claim)
    )
    require(
        not names or resumable,
        f"{out} already holds files, and is never overwritten. Choose another --out, or remove it.",
    )
    storage.remove_unfinished(out / "frames")
    storage.write_bytes(out / _UNFINISHED, claim)


def finish(
    out: Location,
    kind: str,
    shards: ShardSet,
    splits: Mapping[str, Iterable[dict[str, Any]]],
    **facts: Any,
) -> None:
    """Write the annotations, then the manifest, which marks the folder complete."""
    checksums, counts = {}, {}
    for split, rows in splits.items():
        lines = [json.dumps(row) + "\n" for row in rows]
        content = "".join(lines).encode()
        storage.write_bytes(out / f"{split}.jsonl", content)
        checksums[split], counts[split] = storage.digest(content), len(lines)
    manifest = {
        **facts,
        "shards": [f"{shard.parent.name}/{shard.name}" for shard in shards.shards],
        "splits": checksums,
        "skipped": shards.skipped,
    }
    _manifest_format(kind).write(out / _MANIFEST, manifest)
    storage.remove(out / _UNFINISHED)
    say(f"Prepared {out}: " + ", ".join(f"{count} {split}" for split, count in counts.items()))


def carve(train_ids: Iterable[str], split: str = "val", most: int | None = None) -> set[str]:
    """A tenth of the training videos or images, chosen by name alone."""
    ordered = sorted(set(train_ids), key=lambda id_: storage.digest(id_.encode()))
    count = min(max(1, round(_CARVED_FRACTION * len(ordered))), len(ordered) - 1)
    held_out = set(ordered[:count][:most])
    if held_out:
        say(f"No {split} split was given: holding out {len(held_out)} of {len(ordered)}.")
    return held_out


def report_overlap(ids_by_split: Mapping[str, set[str]]) -> dict[str, list[str]]:
    """Tell the user of files that are both trained on and evaluated."""
    overlap = {
        split: sorted(ids & ids_by_split["train"])
        for split, ids in ids_by_split.items()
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
        names = self.manifest["shards"]
        require(
            not any(".." in name or name.startswith("/") for name in names),
            f"{folder / _MANIFEST} names a shard outside its folder. Prepare the data again.",
        )
        self.shards = ShardSet([folder / name for name in names], cache)
        self.splits: list[str] = list(self.manifest["splits"])

    def fingerprint(self) -> str:
        return storage.digest_of(self.shards.fingerprint(), self.manifest["splits"])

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

"""The encoders' one pass: feature shards, whose samples are named by all that went into them.

A stale sample has another name, so it is never read. A stored one is never made again, which is how
the pass resumes, how later runs share it, and why the cache grows only by what is new.
"""

import json
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from crossreel.core import shards
from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data import streams
from crossreel.core.data.features import StoredFeatures, Stretches, in_pieces, piece_ids
from crossreel.core.data.frame_shards import content_of, jpegs_in
from crossreel.core.formats.subtitles import Cue
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched, map_ahead
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.progress import Progress, say, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.shards import Sample, ShardSet
from crossreel.core.shards.local_cache import LocalCache
from crossreel.core.types import Arrays

Encode = Callable[[Sequence[str]], Iterable[Iterable[Sample]]]
"""From ids to each one's samples, under its key."""
_READERS, _HEALINGS = 16, 3


class CachedFeatures:
    """What is deleted or damaged during a run is made again when it is next read."""

    def __init__(
        self, cache: "FeatureCache", folder: Location, keys: Mapping[str, str], encode: Encode
    ) -> None:
        self.cache, self.folder, self.keys, self.encode = cache, folder, keys, encode
        self._healing = threading.Lock()

    def fill(self, what: str, per_shard: int, world: World) -> "CachedFeatures":
        """Called on all of `world` at once."""
        self._what, self._per_shard = what, per_shard
        names, missing = world.on_leader(self._survey)
        size = max(1, min(per_shard, len(missing) // (4 * world.size)))
        groups = {storage.digest_of([self.keys[i] for i in g]): g for g in batched(missing, size)}
        mine = world.share(list(groups))

        def write_mine() -> None:
            label = f"Encoding {what}" + (" (first worker's share)" if world.size > 1 else "")
            progress = Progress(label, sum(len(groups[n]) for n in mine), visible=world.is_leader)

            def samples(ids: Sequence[str]) -> Iterator[Sample]:
                for own in self.encode(ids):
                    progress.advance()
                    yield from own

            for name in mine:
                shards.write_shard(self.folder / f"{name}.tar", samples(groups[name]))

        if groups:
            world.together(write_mine)
        used = [self.folder / f"{name}.tar" for name in [*names, *groups]]
        self.stored = StoredFeatures(ShardSet(used, self.cache.local_cache))
        if world.is_leader:
            _keep_within_limit(self.cache.folder, used, has_grown=bool(groups))
        return self

    def _survey(self) -> tuple[list[str], list[str]]:
        """The shards that hold wanted keys, and an id for each key that none holds."""

        missing = {key: id_ for id_, key in self.keys.items()}
        useful = _take_stock(self.folder, missing)
        if missing and self.cache.folder != _user_folder():  # from a run on this machine alone
            private = _user_folder() / self.folder.name
            for name in _take_stock(private, missing):
                for file in (f"{name}.tar", f"{name}.json"):
                    storage.write_bytes(self.folder / file, (private / file).read_bytes())
                useful.append(name)
        return useful, list(missing.values())

    @property
    def nbytes(self) -> int:
        stored = self.stored.shards
        pieces = (piece for key in set(self.keys.values()) for piece in piece_ids(stored, key))
        return sum(stored.entries[piece].size for piece in pieces)

    def fingerprint(self, ids: Iterable[str]) -> str:
        return self.stored.shards.fingerprint(self.keys[id_] for id_ in ids)

    def read_arrays(self, ids: Sequence[str], stretches: Stretches = None) -> list[Arrays]:
        keys = [self.keys[id_] for id_ in ids]
        for _ in range(_HEALINGS):  # a deletion may still be under way
            with suppress(UserError, FileNotFoundError):
                return self.stored.read_arrays(keys, stretches)
            with self._healing:
                self._heal(keys)
        return self.stored.read_arrays(keys, stretches)

    def _heal(self, keys: Sequence[str]) -> None:
        if broken := {self.stored.shards.entries[k].shard for k in keys if not self._reads(k)}:
            say(f"Features in {self.folder} were deleted or damaged, and are made again.")
            for shard in broken:
                shards.remove(shard)
            self.fill(self._what, self._per_shard, World())

    def _reads(self, key: str) -> bool:
        with suppress(UserError, FileNotFoundError):
            return bool(self.stored.read_arrays([key]))
        return False


def cache_limit() -> float:
    return 1e9 * float(os.environ.get("CROSSREEL_CACHE_GIGABYTES", 50))


def _user_folder() -> Path:
    return storage.user_cache() / "features"


def _take_stock(folder: Location, missing: dict[str, str]) -> list[str]:
    """Strike from `missing` the keys that the folder's shards hold, and name those shards."""

    def keys_in(name: str) -> Iterable[str]:
        try:
            return ShardSet([folder / f"{name}.tar"]).entries
        except UserError:
            return ()

    names = sorted(shards.complete_in(folder))
    stock = zip(names, map_ahead(keys_in, names, _READERS), strict=True)
    return [name for name, keys in stock if [missing.pop(key) for key in keys if key in missing]]


def _keep_within_limit(cache: Location, used: Sequence[Location], has_grown: bool) -> None:
    """In the user's cache folder, the shards that were used longest ago make way."""
    if cache != _user_folder():
        return
    with suppress(OSError):  # another run may be trimming too
        for shard in used:
            Path(str(shard)).touch()
        if has_grown:
            files = [(path.stat(), path) for path in _user_folder().glob("*/*.tar")]
            room = cache_limit()
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
                room -= status.st_size
                if room < 0 and path not in used:
                    shards.remove(path)


@dataclass
class FeatureCache:
    encoder: Encoder
    folder: Location
    world: World
    local_cache: LocalCache | None = None

    def videos(self, frames: ShardSet, ids: Sequence[str] | None = None) -> CachedFeatures:
        """The `embedding` and `taps` of each video's frames, or of each image."""
        ids = list(frames.entries) if ids is None else ids
        shares = self.world.together(lambda: content_of(frames, self.world.share(ids)))
        known = {id_: key for share in shares for id_, key in share.items()}
        keys = {id_: known[id_] for id_ in ids}

        def encode(ids: Sequence[str]) -> Iterator[Iterable[Sample]]:
            ahead = map(jpegs_in, frames.read_ahead(ids))
            for id_, arrays in zip(ids, self.encoder.encode_videos(ahead), strict=True):
                yield in_pieces(keys[id_], arrays)

        longest = max(entry.facts["frames"] for entry in frames.entries.values())
        folder = self.folder / f"frames-{self.encoder.key(self.encoder.taps)}"
        per_shard = 64 if longest > 1 else 4096
        return CachedFeatures(self, folder, keys, encode).fill("frames", per_shard, self.world)

    def texts(self, texts: Iterable[str], with_tokens: bool = True) -> CachedFeatures:
        """Features of the distinct texts. A text is its own id."""

        def encode(group: Sequence[str]) -> Iterator[Iterable[Sample]]:
            for text, (arrays, cut) in zip(group, self.encoder.encode_texts(group), strict=True):
                kept = arrays if with_tokens else {"embedding": arrays["embedding"]}
                yield [shards.array_sample(text, kept, **({"cut": True} if cut else {}))]

        keys = {text: text for text in _by_length(texts)}
        folder = self.folder / f"texts-{self.encoder.key(self.encoder.max_tokens, with_tokens)}"
        features = CachedFeatures(self, folder, keys, encode).fill("texts", 1024, self.world)
        if self.world.is_leader:
            cut = [text[:70] + "…" for text in keys if features.stored.shards.entries[text].facts]
            say_some(f"Texts cut to {self.encoder.max_tokens} tokens", cut, shown=1)
        return features

    def transcripts(self, cues: ShardSet, ids: Sequence[str], fps: float) -> CachedFeatures:
        facts = {id_: cues.entries[id_].facts for id_ in ids}
        keys = {id_: storage.digest_of(f["content"], f["frames"], fps) for id_, f in facts.items()}

        def encode(ids: Sequence[str]) -> Iterator[Iterable[Sample]]:
            videos = [(read_stored_cues(cues, id_), facts[id_]["frames"]) for id_ in ids]
            for id_, arrays in zip(ids, encode_transcripts(self.encoder, videos, fps), strict=True):
                yield in_pieces(keys[id_], arrays)

        folder = self.folder / f"transcripts-{self.encoder.key(self.encoder.max_tokens)}"
        return CachedFeatures(self, folder, keys, encode).fill("transcripts", 256, self.world)


def read_stored_cues(cues: ShardSet, id_: str) -> list[Cue]:
    return [Cue(*cue) for cue in json.loads(bytes(cues.read(id_)["json"]))]


def encode_transcripts(
    encoder: Encoder, videos: Sequence[tuple[Sequence[Cue], int]], fps: float
) -> Iterator[Arrays]:
    """The stream of each video, which is given as its cues and its number of rows."""
    lines = _by_length(["silence", *(cue.text for cues, _ in videos for cue in cues)])
    table = np.stack(
        [arrays["embedding"] for arrays, _ in encoder.encode_texts(lines, documents=True)]
    )
    row_of = {line: row for row, line in enumerate(lines)}
    for cues, count in videos:
        times = np.array([cue[:2] for cue in cues]).reshape(-1, 2)
        spoken = table[[row_of[cue.text] for cue in cues]]
        yield {"embedding": streams.cue_rows(times, spoken, count, fps)}


def _by_length(texts: Iterable[str]) -> list[str]:
    """The distinct texts, in an order that needs little padding."""
    return sorted(set(texts), key=lambda text: (len(text), text))

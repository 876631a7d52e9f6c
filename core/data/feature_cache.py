"""The backbone's one pass: feature shards, named by all that went into them.

A stale shard has another name, so it is never read. A finished shard is never made again, which
is how the pass resumes and how later runs share it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from crossreel.core import shards
from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.runtime import storage
from crossreel.core.runtime.parallel import batched
from crossreel.core.runtime.progress import Progress, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.world import World
from crossreel.core.shards import Sample, ShardSet
from crossreel.core.shards.local_cache import LocalCache

_TEXTS_PER_SHARD = 1024


@dataclass
class FeatureCache:
    encoder: Encoder
    folder: Location
    world: World
    local_cache: LocalCache | None = None

    def videos(self, frames: ShardSet) -> ShardSet:
        """One feature shard for each frame shard. A video that another shard has is copied."""
        folder = self.folder / f"frames-{self.encoder.key(self.encoder.taps)}"

        @cache
        def encoded_before() -> dict[str, tuple[ShardSet, str]]:
            others = (ShardSet([folder / f"{name}.tar"]) for name in shards.complete_in(folder))
            return {
                e.facts["pictures"]: (own, id_) for own in others for id_, e in own.entries.items()
            }

        def encode(ids: Sequence[str], progress: Progress) -> Iterator[Sample]:
            pictures = {id_: storage.digest(b"".join(stored_jpegs(frames, id_))) for id_ in ids}
            new = [id_ for id_ in ids if pictures[id_] not in encoded_before()]
            features = self.encoder.encode_videos(stored_jpegs(frames, id_) for id_ in new)
            for id_ in ids:
                other, other_id = encoded_before().get(pictures[id_], (None, ""))
                arrays = other.read_arrays([other_id])[0] if other else next(features)
                progress.advance()
                facts = frames.entries[id_].facts
                yield shards.array_sample(id_, arrays, **facts, pictures=pictures[id_])

        groups = {frames.fingerprint(ids): ids for ids in frames.ids_by_shard.values() if ids}
        return self._fill("frames", folder, groups, encode)

    def texts(self, texts: Iterable[str], with_tokens: bool = True) -> ShardSet:
        """Features of the distinct texts. A text is its own id."""

        def encode(group: Sequence[str], progress: Progress) -> Iterator[Sample]:
            for text, (arrays, cut) in zip(group, self.encoder.encode_texts(group), strict=True):
                progress.advance()
                kept = arrays if with_tokens else {"embedding": arrays["embedding"]}
                yield shards.array_sample(text, kept, **({"cut": True} if cut else {}))

        by_length = sorted(set(texts), key=lambda text: (len(text), text))  # for less padding
        groups = {storage.digest_of(group): group for group in batched(by_length, _TEXTS_PER_SHARD)}
        folder = self.folder / f"texts-{self.encoder.key(self.encoder.max_tokens, with_tokens)}"
        features = self._fill("texts", folder, groups, encode)
        if self.world.is_leader:
            cut = [text[:70] + "…" for text, entry in features.entries.items() if entry.facts]
            say_some(f"Texts cut to {self.encoder.max_tokens} tokens", cut, shown=1)
        return features

    def _fill(
        self,
        what: str,
        folder: Location,
        groups: dict[str, list[str]],
        encode: Callable[[Sequence[str], Progress], Iterator[Sample]],
    ) -> ShardSet:
        complete = self.world.on_leader(lambda: shards.complete_in(folder))
        mine = self.world.share([name for name in groups if name not in complete])

        def write_mine() -> None:
            label = f"Encoding {what}" + (" (first worker's share)" if self.world.size > 1 else "")
            total = sum(len(groups[name]) for name in mine)
            progress = Progress(label, total, visible=self.world.is_leader)
            for name in mine:
                shards.write_shard(folder / f"{name}.tar", encode(groups[name], progress))

        self.world.together(write_mine)
        return ShardSet([folder / f"{name}.tar" for name in groups], self.local_cache)

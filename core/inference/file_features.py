"""Backbone features of a user's own files, by the same path as training's."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from crossreel.core import shards
from crossreel.core.backbones.encoder import Arrays, Encoder
from crossreel.core.media import images
from crossreel.core.media.sampling import Sampling
from crossreel.core.runtime import storage
from crossreel.core.runtime.parallel import batched, map_ahead, usable_cores


@dataclass
class FileFeatures:
    arrays: Arrays
    duration: float


@dataclass
class FileEncoder:
    encoder: Encoder
    sampling: Sampling
    keep: bool = True
    """Whether to keep features in the user's cache folder, for later calls."""

    def _shard(self, path: Path) -> Path:
        key = self.encoder.key(self.encoder.taps, asdict(self.sampling), self.encoder.tuned_by)
        return (
            storage.user_cache() / "features" / f"files-{key}" / f"{storage.file_state(path)}.tar"
        )

    def _open(self, threads: int, path: Path) -> tuple[Path, FileFeatures | images.Frames | str]:
        try:
            shard = self._shard(path)
            if not shard.with_suffix(".json").exists():
                return shard, self.sampling.read(path, threads)
        except (images.Unreadable, OSError) as error:
            return path, getattr(error, "strerror", None) or str(error)
        cached = shards.ShardSet([shard])
        return shard, FileFeatures(
            cached.read_arrays([""])[0], cached.entries[""].facts["duration"]
        )

    def encode(self, paths: Sequence[Path]) -> Iterator[FileFeatures | str]:
        """For each path in order, its features or the reason that it cannot be read."""
        threads_a_file = max(1, usable_cores() // max(1, len(paths)))
        opened = map_ahead(partial(self._open, threads_a_file), paths, usable_cores())
        # Images are encoded many at a time; a video fills the backbone's batches by itself.
        for group in batched(opened, 1 if self.sampling.fps else 256):
            decoded = [item.jpegs for _, item in group if isinstance(item, images.Frames)]
            encoded = self.encoder.encode_videos(decoded)
            for shard, item in group:
                if isinstance(item, images.Frames):
                    item = FileFeatures(next(encoded), item.duration)
                    if self.keep:
                        sample = shards.array_sample("", item.arrays, duration=item.duration)
                        shards.write_shard(shard, [sample])
                yield item

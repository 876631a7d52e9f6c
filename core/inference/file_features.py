"""Backbone features of a user's own files, by the same path as training's."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from crossreel.core.backbones.encoder import Arrays, Encoder
from crossreel.core.media import images
from crossreel.core.media.sampling import DECODER_VERSION, Sampling
from crossreel.core.runtime.compute.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.disk_cache import DiskCache, remembered_digest

CACHE = DiskCache("file_features", gigabytes=5)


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

    def _key(self, path: Path) -> str:
        recipe = self.encoder.taps, asdict(self.sampling), self.encoder.tuned_by, DECODER_VERSION
        return self.encoder.key(*recipe, remembered_digest(path))

    def _open(self, threads: int, path: Path) -> tuple[str, FileFeatures | images.Frames | str]:
        try:
            key = self._key(path) if self.keep else ""
            if key and (kept := CACHE.get(key)):
                arrays = dict(np.load(io.BytesIO(kept)))
                duration = float(arrays.pop("duration"))
                return key, FileFeatures(arrays, duration)
            return key, self.sampling.read(path, threads)
        except (images.Unreadable, OSError) as error:
            return "", getattr(error, "strerror", None) or str(error)

    def encode(self, paths: Sequence[Path]) -> Iterator[FileFeatures | str]:
        """For each path in order, its features or the reason that it cannot be read."""
        threads_a_file = max(1, usable_cores() // max(1, len(paths)))
        opened = map_ahead(partial(self._open, threads_a_file), paths, usable_cores())
        # Images are encoded many at a time; a video fills the backbone's batches by itself.
        for group in batched(opened, 1 if self.sampling.fps else 256):
            decoded = [item.jpegs for _, item in group if isinstance(item, images.Frames)]
            encoded = self.encoder.encode_videos(decoded)
            for key, item in group:
                if isinstance(item, images.Frames):
                    item = FileFeatures(next(encoded), item.duration)
                    if key:
                        packed = io.BytesIO()
                        np.savez(packed, duration=item.duration, **item.arrays)  # type: ignore[arg-type]
                        CACHE.put(key, packed.getvalue())
                yield item

"""How files become frames."""

from dataclasses import dataclass
from pathlib import Path

from crossreel.core.media import images, video
from crossreel.core.runtime.errors import require

DECODER_VERSION = 2
"""Raised whenever some file would give other frames. Caches keyed by a file include it."""


@dataclass(frozen=True)
class Sampling:
    """How files become frames."""

    fps: float | None
    """None for still images."""
    short_side: int = 224

    def __post_init__(self) -> None:
        require(self.fps is None or 0 < self.fps <= 120, "--fps must be above 0 and at most 120.")
        require(16 <= self.short_side <= 2048, "--frame_size must be from 16 to 2048.")

    def read(self, path: Path, threads: int = 1) -> images.Frames:
        if self.fps is None:
            return images.read_image(path, self.short_side)
        return video.read_frames(path, self.fps, self.short_side, threads)

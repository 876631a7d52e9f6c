"""The Dual Encoding authors' frame features: shape.txt, id.txt and feature.bin."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from crossreel.core.formats import text_files
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.text import read_text


def is_bigfile(folder: Path) -> bool:
    return (folder / "feature.bin").is_file()


class BigFile:
    """A frame's id is `VIDEO_NUMBER`, so video2frames.txt, which is Python source, is not read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with text_files.reading(
            str(folder / "shape.txt"), "the number of frames, then their width"
        ):
            frames, width = map(int, read_text(folder / "shape.txt").split())
        ids = re.findall(r"[^\s#]+", read_text(folder / "id.txt"))
        size = (folder / "feature.bin").stat().st_size
        require(
            len(ids) == frames and size == 4 * frames * width > 0,
            f"{folder}: shape.txt says {frames} x {width}, but id.txt has {len(ids)} ids and "
            f"feature.bin {size // 4} values. Use the three files of one set.",
        )
        self.features = np.memmap(folder / "feature.bin", "<f4", "r", shape=(frames, width))
        self.rows: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for row, id_ in enumerate(ids):
            video, _, number = id_.rpartition("_")
            numbered = video and number.isdecimal()
            self.rows[video if numbered else id_].append((int(number) if numbered else 0, row))

    def read(self, video: str) -> dict[str, np.ndarray]:
        return {"": self.features[[row for _, row in sorted(self.rows[video])]]}

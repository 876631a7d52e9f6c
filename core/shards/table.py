"""A matrix on this machine's disk, for data whose samples are single rows.

Batches of thousands of rows then cost one gather, and the operating system decides how much stays
in memory, once for all of the machine's workers. The file is an .npy, and then its checksum.
"""

import io
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import filelock
import numpy as np
import xxhash

from crossreel.core.runtime import storage
from crossreel.core.runtime.disk_cache import DiskCache

_TABLES = DiskCache("tables", gigabytes=50)
_CHECKSUM_BYTES, _READ_BYTES = 16, 1 << 22


def local_table(key: str, rows: int, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """`blocks` gives the rows in order. `key` must name their content."""
    name = f"{key}.npy"
    if (table := _checked(_TABLES.find(name))) is not None:
        return table
    with filelock.FileLock(storage.user_cache() / "tables.lock"):
        if (table := _checked(_TABLES.find(name))) is not None:  # another worker has made it
            return table
        return np.load(_TABLES.add(name, partial(_write, rows, blocks())), mmap_mode="r")


def _write(rows: int, blocks: Iterable[np.ndarray], path: Path) -> None:
    hasher = xxhash.xxh3_128()
    with path.open("wb") as file:
        for block in blocks:
            header = io.BytesIO()
            if not file.tell():
                facts = {"descr": block.dtype.str, "fortran_order": False}
                np.lib.format.write_array_header_1_0(
                    header, facts | {"shape": (rows, block.shape[1])}
                )
            for content in (header.getvalue(), block.tobytes()):
                hasher.update(content)
                file.write(content)
        file.write(hasher.digest())


def _checked(path: Path | None) -> np.ndarray | None:
    """None if it is missing or damaged."""
    if path is None:
        return None
    hasher = xxhash.xxh3_128()
    with suppress(OSError), path.open("rb") as file:
        end = file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
        checksum = file.read()
        file.seek(0)
        for start in range(0, end, _READ_BYTES):
            hasher.update(file.read(min(_READ_BYTES, end - start)))
        if hasher.digest() == checksum:
            return np.load(path, mmap_mode="r")
    return None

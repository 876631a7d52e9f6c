"""A matrix on this machine's disk, for data whose samples are single rows.

Batches of thousands of rows then cost one gather, and the operating system decides how much stays
in memory, once for all of the machine's workers.
"""

from collections.abc import Callable, Iterable

import filelock
import numpy as np

from crossreel.core.runtime import storage


def local_table(key: str, rows: int, blocks: Callable[[], Iterable[np.ndarray]]) -> np.ndarray:
    """`blocks` gives the rows in order. `key` must name their content."""
    path = storage.user_cache() / "tables" / f"{key}.npy"
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with storage.atomic_writer(path) as file:
                for block in blocks():
                    if not file.tell():
                        header = {"descr": block.dtype.str, "fortran_order": False}
                        np.lib.format.write_array_header_1_0(
                            file, header | {"shape": (rows, block.shape[1])}
                        )
                    file.write(block.tobytes())
    return np.load(path, mmap_mode="r")

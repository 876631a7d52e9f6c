"""Folders in the user's cache with a size limit. The least recently used files go first."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError

_CHECKSUM_BYTES, _DISK_BLOCK = 32, 4096


class DiskCache:
    """Keys are file names. A full or read-only disk costs only speed."""

    def __init__(self, name: str, gigabytes: float) -> None:
        self.name, self.capacity = name, int(gigabytes * 1e9)
        self._lock = threading.Lock()
        self._room = 0

    @property
    def folder(self) -> Path:
        return storage.user_cache() / self.name

    def find(self, key: str) -> Path | None:
        path = self.folder / key
        with suppress(OSError):
            os.utime(path)
        return path if os.path.isfile(path) else None  # noqa: PTH113 (no error if unreadable)

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            if path := self.find(key):
                stored = path.read_bytes()
                content = stored[_CHECKSUM_BYTES:]
                if storage.digest(content).encode() == stored[:_CHECKSUM_BYTES]:
                    return content
        return None

    def put(self, key: str, content: bytes) -> None:
        checked = storage.digest(content).encode() + content
        with suppress(OSError, UserError):
            self.add(key, lambda path: path.write_bytes(checked))

    def get_or_make(self, key: str, make: Callable[[], bytes]) -> bytes:
        if (content := self.get(key)) is None:
            self.put(key, content := make())
        return content

    def add(self, key: str, write: Callable[[Path], object]) -> Path:
        """For a file too large to hold in memory. It has no checksum, and `find` gives it back."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self.folder / f".{os.urandom(16).hex()}.partial"
        try:
            write(partial)
            self._make_room(partial)
            return partial.replace(self.folder / key)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, new: Path) -> None:
        """Listing the folder is slow, so each time frees enough for many more files."""
        size, spare = max(new.stat().st_size, _DISK_BLOCK), self.capacity // 64
        with self._lock:
            self._room -= size
            if self._room >= 0:
                return
            files = []
            for path in self.folder.iterdir():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, _DISK_BLOCK), path))
            left, self._room = self.capacity - spare - size, spare
            for _, own, path in sorted(files, reverse=True):
                if path != new and (left := left - own) < 0:
                    path.unlink(missing_ok=True)


_DIGESTS = DiskCache("contents", 0.1)


def remembered_digest(path: Path) -> str:
    """The digest of a file's content, which is read once for each state of the file."""
    state = storage.file_state(path)
    return _DIGESTS.get_or_make(state, lambda: storage.file_digest(path).encode()).decode()

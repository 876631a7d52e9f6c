"""A bounded copy, on this machine's disk, of samples read from an object store."""

import threading
from contextlib import suppress
from pathlib import Path

from crossreel.core.runtime import storage


class LocalCache:
    """Files named by their checksum, shared by the machine's workers; the oldest go first."""

    def __init__(self, gigabytes: float = 20.0, folder: Path | None = None) -> None:
        self.folder = folder or storage.user_cache() / "samples"
        self.capacity = int(gigabytes * 1e9)
        self._lock = threading.Lock()
        # Listing the folder is slow, so each process does it once for every `_slack` bytes that
        # it adds. Trimming leaves room for eight processes to do so.
        self._slack = self.capacity // 64
        self._added = self._slack

    def get(self, checksum: str) -> bytes | None:
        with suppress(OSError):
            content = (self.folder / checksum).read_bytes()
            if storage.digest(content) == checksum:
                return content
        return None

    def put(self, checksum: str, content: bytes) -> None:
        if len(content) > self._slack:
            return
        with self._lock, suppress(OSError):  # a full disk costs speed, not the run
            self.folder.mkdir(parents=True, exist_ok=True)
            if self._added + len(content) > self._slack:
                self._trim()
            self._added += len(content)
            (self.folder / checksum).write_bytes(content)

    def _trim(self) -> None:
        files = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        room = self.capacity - 8 * self._slack
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)
        self._added = 0

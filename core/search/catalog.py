"""Which content each indexed path holds.

Vectors belong to content, not to a path, so copies, moves and renames need no new encoding.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.disk_cache import remembered_digest
from crossreel.core.runtime.progress import Progress


@dataclass
class File:
    kind: str
    key: str
    """Names the content in the store."""
    digest: str | None
    """Of the content. Version 1 kept none."""
    state: list[int]
    """Size, and times of modification and change. While they stay, the file is not read."""
    absence: Literal["", "missing", "unlisted"] = ""
    """Why the last update did not see it."""
    subtitles: dict[str, str] = field(default_factory=dict)
    """The digest of each subtitle file beside it, by name."""
    streams: dict[str, str] = field(default_factory=dict)
    """The same for the files of a model's other streams, which are part of its key."""
    speech: str | None = None
    """The key of what is said in it."""

    def is_at(self, path: str) -> bool:
        """Whether the file at `path` can be reached, and has this content."""
        with suppress(OSError):
            state = state_of(path)
            is_same = state == self.state or (
                state[0] == self.state[0]
                and (not self.digest or self.digest == remembered_digest(Path(path)))
            )
            return is_same and digests_beside(path, self.streams) == self.streams
        return False

    def has_same_subtitles(self, path: str) -> bool:
        return digests_beside(path, self.subtitles) == self.subtitles


Files = dict[str, File]
"""By absolute path."""


def state_of(path: str) -> list[int]:
    """With no inode, since some disks number their files anew at each mount."""
    status = os.stat(path)  # noqa: PTH116 (half the cost, for a million files)
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def digests_beside(path: str, names: Iterable[str]) -> dict[str, str]:
    digests = {}
    for name in names:
        with suppress(OSError):
            digests[name] = remembered_digest(Path(path).parent / name)
    return digests


def is_under(path: str, folders: Iterable[str]) -> bool:
    return path.startswith(tuple(folder.rstrip("/") + "/" for folder in folders))


def follow_moves(files: Files, known: Sequence[str], named: Sequence[str]) -> list[str]:
    """The index's folders from now on. A new one takes the place of an old one that was not
    named, if most of that one's files are in it too."""
    folders = [folder for folder in known if folder not in named]
    for new in (folder for folder in named if folder not in known):
        for old in folders:
            moved = {path: new + path[len(old) :] for path in files if is_under(path, [old])}
            tried = list(moved)[:: max(1, len(moved) // 20)]
            if 2 * sum(files[path].is_at(moved[path]) for path in tried) > len(tried):
                files |= {to: files.pop(path) for path, to in moved.items()}
                folders.remove(old)
                break
    return [*folders, *named]


def identify(files: Files, kinds: dict[str, str]) -> tuple[Files, dict[str, str]]:
    """What each of the paths in `kinds` holds now, and why the rest cannot be read."""
    found: Files = {}
    failed, changed = {}, []
    for path in kinds:
        with suppress(OSError):
            if path in files and files[path].state == state_of(path):
                found[path] = replace(files[path], absence="")
                continue
        changed.append(path)

    def read(path: str) -> tuple[list[int], str] | str:
        try:
            if Path(path).exists() and not Path(path).is_file():
                return "it is not a regular file"
            return state_of(path), storage.file_digest(Path(path))
        except OSError as error:
            return error.strerror or str(error)

    keys = {file.digest: file.key for file in files.values() if file.digest}
    progress = Progress("Reading files", len(changed), visible=len(changed) > 100)
    groups = map_ahead(
        lambda paths: [(path, read(path)) for path in paths], batched(changed, 8), usable_cores()
    )
    for path, result in (item for group in groups for item in group):
        progress.advance()
        if isinstance(result, str):
            failed[path] = result
            continue
        (state, digest), old = result, files.get(path)
        if old and not old.digest and _to_the_second(old.state) == _to_the_second(state):
            keys.setdefault(digest, old.key)
        found[path] = File(kinds[path], digest, digest, state)
    for file in found.values():
        file.key = keys.get(file.digest or "", file.key)
    return found, failed


def _to_the_second(state: list[int]) -> tuple[int, int]:
    """As much of a state as an archive keeps."""
    return state[0], state[1] // 10**9


def absent(files: Files, found: Files, named: Sequence[str]) -> Files:
    """What to remember of the files that were not found: all but those that only moved."""
    arrived = {
        file.key for path, file in found.items() if path not in files or files[path].key != file.key
    }
    kept = {}
    for path, file in files.items():
        if path in found:
            continue
        if not is_under(path, named):
            kept[path] = file
        elif file.key not in arrived:
            is_there = os.access(path, os.R_OK)
            kept[path] = replace(file, absence="unlisted" if is_there else "missing")
    return kept

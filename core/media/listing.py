"""Which file of a folder an annotation means."""

import os
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from crossreel.core.runtime.errors import UserError, require

_USUAL = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")
VIDEO_SUFFIXES = frozenset([*_USUAL, ".mpg", ".mpeg", ".mts", ".m2ts", ".flv", ".wmv", ".3gp"])
IMAGE_SUFFIXES = frozenset([".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif"])


def normal_name(name: str) -> str:
    """Undo the differences between Windows, macOS and Linux spellings of a relative path."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def list_files(folder: Path, suffixes: frozenset[str]) -> list[str]:
    """Paths under `folder`, relative to it and sorted, less hidden ones."""
    require(folder.is_dir(), f"{folder} is not a folder. Name the folder that holds the files.")
    found, visited = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:  # links can form a cycle
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        relative = Path(parent).relative_to(folder)
        found += [
            (relative / name).as_posix()
            for name in names
            if not name.startswith(".") and PurePosixPath(name).suffix.lower() in suffixes
        ]
    return sorted(found)


class MediaFolder:
    """Looks ids up among the files that are there, so an id is never itself used as a path."""

    def __init__(self, folder: Path, suffixes: frozenset[str] = VIDEO_SUFFIXES) -> None:
        self.folder = folder
        self._by_path: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for file in list_files(folder, suffixes):
            path = PurePosixPath(normal_name(file))
            for table, spelling in (
                (self._by_path, path),
                (self._by_name, PurePosixPath(path.name)),
            ):
                stem = str(spelling.with_suffix(""))
                for key in {stem, stem + spelling.suffix.lower()}:
                    table[key].append(file)

    def find(self, id_: str, place: str) -> str:
        """The one file that `id_` names, with or without its folders and extension."""
        key = normal_name(id_).removeprefix(f"{self.folder.as_posix()}/")
        stem, dot, suffix = key.rpartition(".")
        for spelling in (key, stem + dot + suffix.lower()):
            files = self._by_path.get(spelling) if "/" in key else self._by_name.get(spelling)
            if files and len(files) > 1 and key in files:
                return key
            if files and len(files) > 1:
                raise UserError(
                    f"{place}: '{id_}' could be {files[0]} or {files[1]} in {self.folder}. "
                    "Remove one, or give the path with its extension."
                )
            if files:
                return files[0]
        padded = [name for name in self._by_name if key.isdigit() and name.lstrip("0") == key]
        hint = f" A spreadsheet may have dropped the zeros of '{padded[0]}'." if padded else ""
        raise UserError(
            f"{place}: no file for '{id_}' in {self.folder}.{hint} Add the file, or correct or "
            "remove the line."
        )

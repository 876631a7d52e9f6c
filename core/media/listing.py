"""The files of a folder, and which of them an annotation means."""

import os
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say, say_some


def _suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


VIDEO_SUFFIXES = _suffixes(
    "mp4 m4v mov qt 3gp 3g2 f4v mkv webm avi divx gif flv wmv asf ogv ogm mxf dv rm rmvb wtv "
    "mpg mpeg mpe vob vro mod ts mts m2ts m2t tp trp tod"
)
IMAGE_SUFFIXES = _suffixes("jpg jpeg jpe jfif png webp bmp tif tiff avif heic heif hif jp2")
# Nobody expects these to be read as pictures, so leaving them out is no news.
_COMPANIONS = _suffixes("srt vtt txt md csv tsv json jsonl xmp aae nfo ini db")
# Previews, deleted files and snapshots, as Synology, QNAP, Windows and others keep them.
_SYSTEM_FOLDERS = frozenset(
    {"@eadir", "#recycle", "#snapshot", "@tmp", "@sharesnap", "@sharebin", "@recycle"}
    | {"@recently-snapshot", "@__thumb", "@transcode", "~snapshot", "$recycle.bin", "recycler"}
    | {"system volume information", "network trash folder", "lost+found", "__macosx"}
)


@dataclass
class Listing:
    """Paths are relative to the folder, and sorted."""

    folder: Path
    files: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """Folders that cannot be opened, and links that lead nowhere."""
    other: list[str] = field(default_factory=list)
    """Files of other kinds, and hidden ones."""
    skipped_folders: list[str] = field(default_factory=list)

    def report(self) -> None:
        say_some(f"Folders and links in {self.folder} that cannot be read", self.unreadable)
        say_some(
            f"Hidden, preview and recycle folders left out of {self.folder}", self.skipped_folders
        )
        kinds = Counter(
            "hidden" if path.name.startswith(".") else path.suffix.lower() or "with no extension"
            for path in map(PurePosixPath, self.other)
        )
        if kinds:
            counts = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(12))
            say(
                f"Files of other kinds left out of {self.folder}: {len(self.other)} ({counts}), "
                f"such as {self.other[0]}"
            )


def normal_name(name: str) -> str:
    """Undo the differences between Windows, macOS and Linux spellings of a relative path."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./")


def list_files(folder: Path, suffixes: frozenset[str]) -> list[str]:
    """Paths under `folder`, relative to it and sorted. It says what it left out."""
    listing = survey(folder, suffixes)
    listing.report()
    return listing.files


def survey(folder: Path, suffixes: frozenset[str]) -> Listing:
    require(folder.is_dir(), f"{folder} is not a folder. Name the folder that holds the files.")
    media = VIDEO_SUFFIXES | IMAGE_SUFFIXES
    expected = _COMPANIONS if suffixes & media else _COMPANIONS | media
    listing, visited, waiting = Listing(folder), set(), [""]
    while waiting:
        parent = waiting.pop()
        if (real := os.path.realpath(folder / parent)) in visited:  # links can form a cycle
            continue
        visited.add(real)
        try:
            entries = sorted(os.scandir(folder / parent), key=lambda e: e.name, reverse=True)
        except OSError as error:
            require(parent, f"Cannot read {folder}: {error.strerror}. Check its permissions.")
            listing.unreadable.append(parent.removesuffix("/"))
            continue
        for entry in entries:
            name, suffix = parent + entry.name, PurePosixPath(entry.name).suffix.lower()
            hidden = entry.name.startswith(".")
            if entry.name.startswith(("._", ".git", ".crossreel")):  # bookkeeping
                continue
            if entry.is_symlink() and not os.access(entry, os.F_OK):
                listing.unreadable.append(name)
            elif entry.is_dir() and (hidden or entry.name.lower() in _SYSTEM_FOLDERS):
                listing.skipped_folders.append(name)
            elif entry.is_dir():
                waiting.append(name + "/")
            elif _is_source_code(entry.path, suffix):
                continue
            elif suffix in suffixes:
                (listing.files if entry.is_file() and not hidden else listing.other).append(name)
            elif not hidden and suffix not in expected:
                listing.other.append(name)
    for names in (listing.files, listing.unreadable, listing.other, listing.skipped_folders):
        names.sort()
    return listing


def _is_source_code(path: str, suffix: str) -> bool:
    """TypeScript and Go share extensions with MPEG streams, which always hold zero bytes."""
    if suffix not in (".ts", ".mts", ".mod") or not Path(path).is_file():
        return False
    try:
        with Path(path).open("rb") as file:
            head = file.read(8192)
    except OSError:
        return False  # decoding it will give the reason
    return b"\0" not in head if head else suffix == ".ts"


class MediaFolder:
    """Looks ids up among the files that are there, so an id is never itself used as a path."""

    def __init__(self, folder: Path, suffixes: frozenset[str] = VIDEO_SUFFIXES) -> None:
        self.folder = folder
        self.listing = survey(folder, suffixes)
        self.listing.report()
        self._files = _by_spelling(self.listing.files)

    def lookup(self, id_: str, place: str) -> str | None:
        """The one file that `id_` names, with or without its folders and extension, if any."""
        key, files = self._key(id_), self._matches(id_, self._files)
        if key in files:
            return key
        if len(files) > 1:
            raise UserError(
                f"{place}: '{id_}' could be {files[0]} or {files[1]} in {self.folder}. "
                "Remove one, or give the path with its extension."
            )
        return files[0] if files else None

    def find(self, id_: str, place: str) -> str:
        if file := self.lookup(id_, place):
            return file
        advice = self.hint(id_) or " Add the file, or correct or remove the line."
        raise UserError(f"{place}: no file for '{id_}' in {self.folder}.{advice}")

    def hint(self, id_: str) -> str:
        """The likely reason that `id_` names no file, to follow a sentence; or nothing."""
        if files := self._matches(id_, self._left_out):
            if files[0] in self.listing.unreadable:
                return f" {files[0]} is a link that leads nowhere, or a folder that cannot be read."
            return (
                f" {files[0]} is hidden, or of a kind that is not read here. Convert or rename it."
            )
        if padded := self._unpadded.get(self._key(id_)):
            return f" A spreadsheet may have dropped the zeros of '{padded}'."
        return ""

    def _key(self, id_: str) -> str:
        return normal_name(id_).removeprefix(f"{self.folder.as_posix()}/")

    def _matches(self, id_: str, table: dict[str, list[str]]) -> list[str]:
        stem, dot, suffix = (key := self._key(id_)).rpartition(".")
        return table.get(key) or table.get(stem + dot + suffix.lower()) or []

    @cached_property
    def _left_out(self) -> dict[str, list[str]]:
        return _by_spelling(self.listing.unreadable + self.listing.other)

    @cached_property
    def _unpadded(self) -> dict[str, str]:
        return {name.lstrip("0"): name for name in self._files if name.isdigit()}


def _by_spelling(files: list[str]) -> dict[str, list[str]]:
    table = defaultdict(list)
    for file in files:
        path = PurePosixPath(normal_name(file))
        for stem in {str(path.with_suffix("")), path.stem}:
            for key in {stem, stem + path.suffix.lower()}:
                table[key].append(file)
    return table

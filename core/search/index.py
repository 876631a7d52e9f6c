"""Build or update the index of a folder, and search it."""

import os
import time
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from crossreel.core.inference.saved_model import SavedModel, require_same_backbone
from crossreel.core.media.listing import IMAGE_SUFFIXES, list_files
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say, say_some
from crossreel.core.search import shortlist
from crossreel.core.search.pair_searcher import PairSearcher
from crossreel.core.search.store import MANIFEST, IndexedFile, Segment, Store
from crossreel.core.search.video_searcher import VideoSearcher

_LOCK = ".lock"
_SEGMENT_ROWS, _SEGMENT_SECONDS = 32_768, 30


def _searcher(models: dict[str, str], backbone: str | None, revision: str | None) -> Any:
    if "icca" in models:
        return PairSearcher(models["icca"], backbone)
    return VideoSearcher(models.get("dual_encoding"), models.get("vmrnet"), backbone, revision)


class Library:
    """An index, opened. Keep it for many searches: the models load once.

    Args:
        index: A folder made by `crossreel index`.
        backbone: Where its backbone now is, if that has moved.
    """

    def __init__(self, index: str | Path, backbone: str | Path | None = None) -> None:
        self.store = Store(Path(index).expanduser().resolve())
        self.folder = Path(self.store.manifest["folder"])
        self._moved_backbone = backbone and str(backbone)
        self._shortlist = cache(lambda kind: shortlist.Shortlist(self.store, kind))

    @cached_property
    def searcher(self) -> Any:
        made_by = self.store.manifest["backbone"]
        models = {kind: str(self.store.folder / kind) for kind in self.store.manifest["models"]}
        searcher = _searcher(models, self._moved_backbone or made_by["name"], made_by["revision"])
        require_same_backbone(made_by, searcher.files.encoder, self.store.folder)
        return searcher

    def nearest(self, kind: str, query: np.ndarray, count: int) -> list[tuple[Segment, str, int]]:
        return [self.store.locate(id_) for id_ in self._shortlist(kind).nearest(query, count)]

    def search(self, query: str | Path, top: int = 5) -> list[Any]:
        """Results, best first. With an ICCA index, a Path is an image to find texts for."""
        require(top >= 1, "--top must be at least 1.")
        require(str(query).strip(), "The query is empty. Give a sentence.")
        if isinstance(query, Path):
            require(
                self.store.of_kind("text"),
                f"{self.store.folder} holds no texts to find by image. Index a folder with .txt "
                "files, using an ICCA model.",
            )
        return self.searcher.search(query, top, self.folder, self.nearest)


def as_query(typed: str | Path) -> str | Path:
    """On the command line, the name of an image file stands for that image."""
    is_image = Path(typed).suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(typed)  # noqa: PTH113 (a long sentence is no error)
    return Path(typed) if is_image else typed


def update_index(folder: Path, out: Path, runs: list[str | Path], backbone: str | None) -> None:
    """Bring `out` in line with `folder`. Files that have not changed are not read."""
    require(folder.is_dir(), f"{folder} is not a folder. Name the folder that holds the files.")
    names = set(storage.names_in(out)) - {_LOCK}
    require(
        not names or MANIFEST in names,
        f"{out} already holds files, and is never overwritten. Choose another --out.",
    )
    saved = {model.config["kind"]: model for model in map(SavedModel.open, runs)}
    require(
        len(saved) == len(runs) and ("icca" not in saved or len(saved) == 1),
        "With --moments, --model must be a Dual Encoding run and --moments a VMRNet run.",
    )
    try:
        with filelock.FileLock(out / _LOCK, blocking=False):
            library = _open_or_create(folder, out, saved, backbone)
            _update(library.store, library, folder)
    except filelock.Timeout as error:
        raise UserError(f"{out} is being updated now. Wait for that to end.") from error


def _open_or_create(
    folder: Path, out: Path, saved: dict[str, SavedModel], backbone: str | None
) -> Library:
    checksums = {kind: model.facts["checksum"] for kind, model in saved.items()}
    searcher = None
    if not (out / MANIFEST).exists():
        searcher = _searcher(
            {kind: str(model.folder) for kind, model in saved.items()}, backbone, None
        )
        Store.create(
            out, folder=str(folder), models=checksums, backbone=searcher.files.encoder.describe()
        )
    library = Library(out, backbone)
    made_by = library.store.manifest["models"]
    require(
        not saved or checksums == made_by,
        f"{out} was made {'by another model' if made_by else 'zero-shot'}, and vectors of two "
        "models cannot be compared. Drop --model to update it, or choose another --out.",
    )
    for kind, model in saved.items():  # a copy, so that the index outlives the run
        if not (out / kind / "model.safetensors").exists():
            storage.copy_files(model.folder, out / kind)
    if searcher:
        library.searcher = searcher
    elif backbone:
        assert library.searcher  # checks that it is the same backbone
    return library


def _state(path: Path) -> list[int]:
    """Unlike an inode, this survives moving the folder."""
    status = path.stat() if path.exists() else path.lstat()
    return [status.st_size, status.st_mtime_ns]


def _update(store: Store, library: Library, folder: Path) -> None:
    kinds = (PairSearcher if "icca" in store.manifest["models"] else VideoSearcher).suffixes
    listed = {kind: list_files(folder, suffixes) for kind, suffixes in kinds.items()}
    states = {name: _state(folder / name) for names in listed.values() for name in names}
    known = {name: facts["state"] for name, facts in store.files()}
    # An unmounted disk or a mistyped folder must not empty an index that took days.
    require(states, f"{folder} holds no {' or '.join(kinds)} files. Check the folder.")
    unchanged = {name for name, state in known.items() if states.get(name) == state}
    require(
        str(folder) == store.manifest["folder"] or not known or known.keys() & states.keys(),
        f"{store.folder} indexes {store.manifest['folder']}, another folder. Choose another --out.",
    )
    store.manifest |= {"folder": str(folder), "skipped": {}}
    store.remove(known.keys() - unchanged)
    progress = Progress("Indexing", len(states) - len(unchanged))
    for kind, names in listed.items():
        _add(
            store,
            library,
            kind,
            {n: states[n] for n in names if n not in unchanged},
            folder,
            progress,
        )
        shortlist.update_approximate(store, kind)
        store.commit()
    store.delete_unused()
    skipped = store.manifest["skipped"]
    say_some("Unreadable files skipped", [f"{name}: {reason}" for name, reason in skipped.items()])
    require(len(skipped) < len(states), f"No file in {folder} can be read. Check the files.")
    added, removed = progress.total - len(skipped), len(known.keys() - states.keys())
    say(f"{store.folder}: {added} encoded, {len(unchanged)} unchanged, {removed} removed")


def _add(
    store: Store,
    library: Library,
    kind: str,
    states: dict[str, list[int]],
    folder: Path,
    progress: Progress,
) -> None:
    if not states:
        return
    waiting: list[IndexedFile] = []
    rows, started = 0, time.monotonic()
    encoded = library.searcher.encode(kind, [folder / name for name in states])
    for count, (name, file) in enumerate(zip(states, encoded, strict=True), 1):
        progress.advance()
        if isinstance(file, str):
            store.manifest["skipped"][name] = file
        else:
            file.sample.id, file.sample.facts["state"] = name, states[name]
            waiting.append(file)
            rows += len(file.vectors)
        is_due = rows >= _SEGMENT_ROWS or time.monotonic() - started > _SEGMENT_SECONDS
        if waiting and (is_due or count == len(states)):
            store.add(kind, waiting)
            store.commit()
            waiting, rows, started = [], 0, time.monotonic()

"""An index, opened for searching."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.progress import say
from crossreel.core.runtime.storage import Location
from crossreel.core.search.hits import merged
from crossreel.core.search.query import Query
from crossreel.core.search.searchers.pair_searcher import PairSearcher
from crossreel.core.search.searchers.video_searcher import VideoSearcher
from crossreel.core.search.segment import Encoded
from crossreel.core.search.shortlist import Shortlist
from crossreel.core.search.speech.searcher import SpeechSearcher
from crossreel.core.search.store import MANIFEST, Store


class Source(NamedTuple):
    path: Path
    subtitles: tuple[str, ...] = ()
    """The names of the subtitle files beside it."""


def open_searcher(
    models: dict[str, Location], backbone: str | None, described: dict[str, Any] | None = None
) -> PairSearcher | VideoSearcher:
    if "icca" in models:
        return PairSearcher(models["icca"], backbone)
    return VideoSearcher(models, backbone, described)


class Library:
    """An index, opened. Keep it for many searches: the models load once, and updates are followed.

    Args:
        index: A folder or URL made by `crossreel index`.
        backbone: Where its backbone now is, if that has moved.
    """

    def __init__(self, index: str | Location, backbone: str | Path | None = None) -> None:
        self.folder, self.moved_backbone = (
            storage.locate(index),
            str(backbone) if backbone else None,
        )
        self._version = self._manifest_version()
        self.store = Store(self.folder)
        self._one_search, self._one_refresh = threading.Lock(), threading.Lock()

    @cached_property
    def searcher(self) -> Any:
        models = {kind: self.folder / kind for kind in self.store.manifest["models"]}
        return open_searcher(models, self.moved_backbone, self.store.manifest["backbone"])

    @cached_property
    def speech(self) -> SpeechSearcher:
        return SpeechSearcher(**self.store.manifest["speech"])

    def _manifest_version(self) -> str | None:
        path = self.folder / MANIFEST
        with suppress(OSError):
            if isinstance(path, Path):
                return storage.file_state(path)
            path.fs.invalidate_cache()
            return path.fs.ukey(path.path)
        return None

    def refresh(self) -> Store:
        """The index as it is now."""
        with self._one_refresh:
            if (version := self._manifest_version()) not in (None, self._version):
                store, before = Store(self.folder), self.store.manifest
                store.keep_loaded(self.store)
                for model, parts in ("searcher", ("models", "backbone")), ("speech", ("speech",)):
                    if any(store.manifest[part] != before[part] for part in parts):
                        self.__dict__.pop(model, None)
                self.store, self._version = store, version
            return self.store

    def search(self, query: str | Path, top: int = 5, *, all: bool = False) -> list[Any]:
        """Hits for a sentence or the path of a picture, best first. With `all`, every one that
        probably matches."""
        asked = Query.typed(query, top, all)
        hits = self.answer(asked)
        for note in asked.notes:
            say(note)
        return hits

    def answer(self, query: Query) -> list[Any]:
        """Like `search`, but what the caller should be told is left in `query.notes`."""
        with self._one_search:
            while True:
                query.notes.clear()
                shortlist = Shortlist(self.refresh())
                rankings = self.searcher.search(query, shortlist)
                if query.text and self._has_speech(shortlist.store):
                    rankings.append(self.speech.search(query, shortlist))
                damaged = sum(len(own.damaged) for own in shortlist.store.segments.values())
                # A segment that an update has just replaced only looks damaged.
                if not damaged or self.refresh() is shortlist.store:
                    break
        hits = merged(query, rankings)
        if damaged:
            query.notes.append(
                f"Damaged entries of the index are left out: {damaged}. Run `crossreel index` to "
                "mend it."
            )
        if hidden := sorted(shortlist.stale or (() if hits else shortlist.missing)):
            others = f" and {len(hidden) - 1} more are" if hidden[1:] else " is"
            query.notes.append(
                f"{hidden[0]}{others} missing or changed, and left out. Mount the disk, or run "
                "`crossreel index` on the folder where the files now are."
            )
        return hits

    def warm_up(self) -> None:
        """Load the models and the vectors, which the first search would wait for."""
        assert self.searcher
        with suppress(UserError):  # a model with a vocabulary may not know the words
            self.answer(Query("a first query"))

    @staticmethod
    def _has_speech(store: Store) -> bool:
        return any(segment.offsets[-1] for segment in store.of_kind("speech"))

    def encode_query(self, query: str | Path) -> dict[str, np.ndarray]:
        """For each `kind` of row that `crossreel export` writes, the query's vector. The largest
        inner products with it are the best rows."""
        asked, store = Query.typed(query), self.refresh()
        with self._one_search:
            vectors = self.searcher.query_vectors(asked)
            if asked.text and self._has_speech(store):
                vectors["speech"] = self.speech.query_vector(asked)
        for note in asked.notes:
            say(note)
        return vectors

    def encode(self, kind: str, sources: Sequence[Source]) -> Iterator[Encoded | str]:
        """For each source in order, its entry or the reason that it cannot be read."""
        if kind == "speech":
            return (self.speech.encode(*source) for source in sources)
        return self.searcher.encode(kind, [source.path for source in sources])

"""Build the index of some folders, or bring it up to date."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.inference.stream_files import SUFFIXES, StreamFiles
from crossreel.core.media.listing import IMAGE_SUFFIXES, list_files
from crossreel.core.runtime import storage
from crossreel.core.runtime.claim import claimed
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say, say_some
from crossreel.core.runtime.storage import Location
from crossreel.core.search import catalog
from crossreel.core.search.index import Library, Source, open_searcher
from crossreel.core.search.segment import Encoded
from crossreel.core.search.speech.lines import subtitles_beside
from crossreel.core.search.store import MANIFEST, SEGMENT_ROWS, SPARE_MANIFEST, Store

Encode = Callable[[Library, str, Sequence[Source]], Iterator[Encoded | str]]
"""For each source of one kind in order, its entry or the reason that it cannot be read."""
_SEGMENT_SECONDS = 30


def update_index(
    folders: Sequence[Path],
    out: Location,
    runs: Sequence[str | Path] = (),
    backbone: str | None = None,
    speech: dict[str, str] | None = None,
    prune: bool = False,
    encode: Encode = Library.encode,
) -> None:
    """`speech` may name a `whisper` and a `sentence_encoder`, which the index then keeps."""
    saved = {model.config["kind"]: model for model in map(SavedModel.open, runs)}
    require(
        len(runs) < 2 or ("dual_encoding" in saved and len(saved.keys() - {"icca"}) == 2),
        "With --moments, --model must be a Dual Encoding run and --moments a VMRNet run.",
    )
    named, searcher = list(dict.fromkeys(map(str, folders))), None
    known = Store(out).manifest if _is_index(out) else {"folders": []}
    for folder in set(named).difference(known["folders"]):  # a known one may be unmounted
        require(Path(folder).is_dir(), f"{folder} is not a folder. Name the one with the files.")
    if "sources" not in known:
        searcher = open_searcher({kind: model.folder for kind, model in saved.items()}, backbone)
    kinds, subtitles = _list(named, searcher.sources if searcher else known["sources"])
    with claimed(out, (MANIFEST, SPARE_MANIFEST), "--out"):
        library = _open_or_create(out, saved, backbone, searcher)
        store = library.store
        _choose_speech_models(library, speech or {})
        if lost := store.drop_damaged():
            say(f"{out} had damaged entries, whose files are encoded again: {lost}")
        removed = _update_catalog(library, named, kinds, subtitles, prune)
        present = {
            path: file for path, file in store.files.items() if path in kinds and not file.absence
        }
        encoded = _encode_what_is_new(library, present, encode)
        store.compact(fully=prune)
        store.finish()
    _report(store, named, present, encoded, removed)


def _is_index(out: Location) -> bool:
    return not {MANIFEST, SPARE_MANIFEST}.isdisjoint(storage.names_in(out))


def _suffixes(sources: Sequence[str]) -> dict[str, frozenset[str]]:
    """The kinds of file that an index holds, given where its model's streams come from."""
    if sources[0] == "pairs":
        return {"image": IMAGE_SUFFIXES, "text": frozenset([".txt"])}
    photos = {"image": IMAGE_SUFFIXES} if list(sources) == ["frames"] else {}
    return {"video": SUFFIXES[sources[0]]} | photos


def _list(
    folders: Sequence[str], sources: Sequence[str]
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each file's kind, and the names of each video's subtitle files."""
    suffixes = _suffixes(sources)
    kind_of = {suffix: kind for kind, own in suffixes.items() for suffix in own}
    paths = [
        str(Path(folder, name))
        for folder in folders
        if Path(folder).is_dir()
        for name in list_files(Path(folder), SUBTITLE_SUFFIXES.union(kind_of))
    ]
    kinds = {p: kind for p in paths if (kind := kind_of.get(PurePosixPath(p).suffix.lower()))}
    require(
        kinds,
        f"{' and '.join(folders)} holds no {' or '.join(suffixes)} files. Check the folder, and "
        "that its disk is mounted.",
    )
    videos = [path for path, kind in kinds.items() if kind == "video" and sources[0] == "frames"]
    return kinds, subtitles_beside(videos, paths)


def _open_or_create(
    out: Location, saved: dict[str, SavedModel], backbone: str | None, searcher: Any
) -> Library:
    checksums = {kind: model.facts["checksum"] for kind, model in saved.items()}
    if is_new := not _is_index(out):
        described = searcher.encoder.describe()
        Store.create(out, models=checksums, backbone=described, sources=searcher.sources)
    library = Library(out, backbone)
    made_by = library.store.manifest["models"]
    require(
        not saved or checksums == made_by,
        f"{out} was made {'by another model' if made_by else 'zero-shot'}, and vectors of two "
        "models cannot be compared. Drop --model to update it, or choose another --out.",
    )
    for kind, model in saved.items():  # a copy, so that the index outlives the run
        try:
            SavedModel.open(out / kind)
        except UserError:
            storage.copy_files(model.folder, out / kind)
    if is_new:
        library.searcher = searcher
    elif backbone:
        assert library.searcher  # checks that it is the same backbone
    return library


def _choose_speech_models(library: Library, chosen: dict[str, str]) -> None:
    """Each is checked before the index keeps it."""
    kept = library.store.manifest["speech"]
    kept |= {role: name for role, name in chosen.items() if name or role not in kept}
    if "sentence_encoder" in chosen:
        assert library.speech.encoder
    if "whisper" in chosen:
        assert library.speech.whisper and library.speech.whisper.files


def _update_catalog(
    library: Library,
    named: list[str],
    kinds: dict[str, str],
    subtitles: dict[str, list[str]],
    prune: bool,
) -> int:
    """Gives how many files were pruned."""
    store = library.store
    folders = catalog.follow_moves(store.files, store.manifest["folders"], named)
    found, failed = catalog.identify(store.files, kinds)
    for folder in named if prune else ():
        require(
            any(catalog.is_under(path, [folder]) for path in found),
            f"{folder} holds no file that can be read, so nothing is pruned. Mount its disk, or "
            "leave it out to forget its files.",
        )
    if len(store.manifest["sources"]) > 1:
        _key_by_every_stream(found, library.searcher.finder.streams)
    for path, names in subtitles.items():
        if file := found.get(path):
            file.subtitles = catalog.digests_beside(path, names)
            heard = sorted(file.subtitles.values()) or store.manifest["speech"].get("whisper")
            file.speech = storage.digest_of(file.key, heard)
    absent = catalog.absent(store.files, found, named)
    store.files = found if prune else found | absent
    skipped = {path: reason for path, reason in failed.items() if prune or path not in absent}
    store.manifest |= {"folders": named if prune else folders, "skipped": skipped}
    store.commit()
    return len(absent) if prune else 0


def _key_by_every_stream(files: catalog.Files, streams: StreamFiles) -> None:
    for path, file in files.items():
        names = [
            os.path.relpath(other, Path(path).parent)
            for stream in streams.encoders.streams[1:]
            for other in streams.files_of(Path(path), stream)
        ]
        file.streams = catalog.digests_beside(path, names)
        file.key = storage.digest_of(file.digest, [*file.streams.values()])


def _encode_what_is_new(library: Library, files: catalog.Files, encode: Encode) -> set[str]:
    """Gives the paths whose pictures or texts were encoded."""
    store, encoded = library.store, set()
    for kind in (*_suffixes(store.manifest["sources"]), "speech"):
        held = store.held()
        if kind == "speech":
            keys = {p: file.speech for p, file in files.items() if ("video", file.key) in held}
        else:
            keys = {path: file.key for path, file in files.items() if file.kind == kind}
        new = {key: path for path, key in keys.items() if key and (kind, key) not in held}
        if not new:
            continue
        sources = {key: Source(Path(p), tuple(files[p].subtitles)) for key, p in new.items()}
        failed = _add(library, kind, sources, encode(library, kind, list(sources.values())))
        store.manifest["skipped"] |= {p: failed[key] for p, key in keys.items() if key in failed}
        if kind != "speech":
            encoded |= {path for key, path in new.items() if key not in failed}
    return encoded


def _add(
    library: Library, kind: str, sources: dict[str, Source], entries: Iterator[Encoded | str]
) -> dict[str, str]:
    """Gives the reason for each key that could not be added."""
    store, failed = library.store, {}
    waiting: list[Encoded] = []
    progress = Progress(f"Indexing {kind}", len(sources))
    rows, started = 0, time.monotonic()
    for count, ((key, source), entry) in enumerate(zip(sources.items(), entries, strict=True), 1):
        progress.advance()
        if isinstance(entry, str):
            failed[key] = entry
        elif not store.files[str(source.path)].is_at(str(source.path)):
            failed[key] = "it changed while it was being read"
        else:
            entry.sample.id = key
            waiting.append(entry)
            rows += len(entry.vectors)
        is_due = rows >= SEGMENT_ROWS or time.monotonic() - started > _SEGMENT_SECONDS
        if waiting and (is_due or count == len(sources)):
            if kind == "speech" and rows:
                store.manifest["speech"]["described"] = library.speech.encoder.describe()
            store.add(kind, waiting)
            store.commit()
            waiting, rows, started = [], 0, time.monotonic()
    return failed


def _report(
    store: Store, named: list[str], present: catalog.Files, encoded: set[str], removed: int
) -> None:
    skipped, held = store.manifest["skipped"], store.held()
    say_some("Unreadable files skipped", [f"{path}: {reason}" for path, reason in skipped.items()])
    missing = [path for path, file in store.files.items() if file.absence]
    say_some("Missing files, hidden until they are back (--prune forgets them)", missing)
    others = [
        folder for folder in store.manifest["folders"] if not catalog.is_under(folder + "/", named)
    ]
    say_some("Other folders, which stay as they were indexed", others)
    usable = sum((file.kind, file.key) in held for file in present.values())
    require(usable or missing, f"No file in {' and '.join(named)} can be read. Check the files.")
    say(
        f"{store.folder}: {len(encoded)} encoded, {usable - len(encoded)} unchanged, "
        f"{len(missing)} missing, {removed} removed"
    )

"""Indexed files, as a browser can show them."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import flask
from flask import request

from crossreel.core.media import cut, images, video
from crossreel.core.media.sampling import DECODER_VERSION
from crossreel.core.runtime import storage
from crossreel.core.runtime.disk_cache import DiskCache
from crossreel.core.runtime.errors import os_errors_explained, require
from crossreel.core.search.catalog import File
from crossreel.core.search.index import Library
from crossreel.core.search.store import Store

_PICTURES, _CONVERSIONS = DiskCache("thumbnails", gigabytes=1), DiskCache("playable", gigabytes=20)
_THUMBNAIL_SIDE, _PICTURE_SIDE = 240, 1200
_LONGEST_CLIP_SECONDS, _SAME_CLOCK_SECONDS, _PATIENCE_SECONDS = 600, 0.1, 1.5
_LARGEST_RANGE = 8 << 20


def printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(text).decode(errors="replace")


def _id(file: File, path: str) -> str:
    """Names the content first, so an old link gives the same video wherever that has moved."""
    return f"{file.key}-{storage.digest_of(path)[:8]}"


def describe(store: Store, path: str) -> dict[str, str]:
    """A file's id, and its name with as many folders as tell it from others."""
    name = os.path.relpath(
        path, os.path.commonpath([*store.manifest["folders"], Path(path).parent])
    )
    file = store.files.get(path)
    return {"id": _id(file, path) if file else "", "name": printable(name)}


def _locate(library: Library, id_: str) -> tuple[Path, File]:
    store, key = library.refresh(), id_.partition("-")[0]
    paths = [path for kind in ("video", "image") for path in store.paths.get((kind, key), [])]
    if not paths:
        flask.abort(404, "This file has been replaced, or is no longer in the index. Search again.")
    for path in sorted(paths, key=lambda path: _id(store.files[path], path) != id_):
        if store.files[path].is_at(path):
            return Path(path), store.files[path]
    flask.abort(
        410,
        f"{describe(store, paths[0])['name']} has been moved, changed or deleted. Mount its disk, "
        "or run `crossreel index` on the folder where it now is.",
    )


def _seconds(name: str) -> float:
    value = request.values.get(name, 0.0, type=float)
    require(0 <= value < 1e7, f"{name} must be a time in seconds.")
    return value


def picture(library: Library, id_: str, side: int = _PICTURE_SIDE) -> bytes:
    """A photo, or a video's frame at the request's `at`, as a JPEG."""
    (path, file), at = _locate(library, id_), _seconds("at")

    def read() -> bytes:
        if file.kind == "video":
            return video.read_frame(path, at, side)
        return images.read_image(path, side).jpegs[0]

    return _PICTURES.get_or_make(storage.digest_of(DECODER_VERSION, file.key, at, side), read)


def _send(path: Path, media_type: str, name: str, attachment: bool = False) -> flask.Response:
    # A paused player stops reading an endless range, which would hold one of the server's threads.
    if endless := re.fullmatch(r"bytes=(\d{1,15})-", request.headers.get("Range", "")):
        request.environ["HTTP_RANGE"] += str(int(endless[1]) + _LARGEST_RANGE - 1)
    status = path.stat()
    tag = f"{status.st_ino}-{status.st_size}"
    name = "".join(c if c.isprintable() else "_" for c in printable(name))
    return flask.send_file(path, media_type, attachment, name, etag=tag)


def _conversion(file: File, way: str) -> str:
    return f"{file.key}-{way}-{DECODER_VERSION}"


class _Converter:
    """Makes whole videos playable, in the background, two at a time."""

    def __init__(self) -> None:
        self._running: dict[str, Future[Path]] = {}
        self._lock, self._slots = threading.Lock(), threading.Semaphore(2)

    def is_ready(self, key: str, path: Path, may_copy: bool) -> bool:
        with self._lock:
            if key not in self._running:
                if _CONVERSIONS.find(key):
                    return True
                self._running[key] = Future()
                threading.Thread(
                    target=self._convert, args=(key, path, may_copy), daemon=True
                ).start()
            future = self._running[key]
        if not wait([future], _PATIENCE_SECONDS).done:
            return False
        self._running.pop(key, None)
        return bool(future.result())

    def _convert(self, key: str, path: Path, may_copy: bool) -> None:
        future = self._running[key]
        try:
            with self._slots, os_errors_explained():
                future.set_result(
                    _CONVERSIONS.add(key, lambda out: cut.write_playable(path, out, may_copy))
                )
        except Exception as error:  # for the request that asks next
            future.set_exception(error)


def routes(library: Library) -> flask.Blueprint:
    media, converter = flask.Blueprint("media", __name__), _Converter()

    def jpeg(side: int) -> Callable[[str], flask.Response]:
        def view(id_: str) -> flask.Response:
            headers = {"Cache-Control": "private, max-age=86400"}
            return flask.Response(
                picture(library, id_, side), headers=headers, mimetype="image/jpeg"
            )

        return view

    media.add_url_rule("/thumbnail/<id_>", "thumbnail", jpeg(_THUMBNAIL_SIDE))
    media.add_url_rule("/picture/<id_>", "picture", jpeg(_PICTURE_SIDE))

    @media.get("/page/open/<id_>")
    def open_file(id_: str) -> dict[str, Any]:
        """Where to play a file from. No `source` means that it is still being converted."""
        path, file = _locate(library, id_)
        about: dict[str, Any] = describe(library.store, str(path))
        if file.kind == "image":
            return about | {"picture": f"picture/{id_}"}
        about["duration"] = library.store.duration_of(file.key)
        media_type, offset = cut.playback(path)
        if media_type and abs(offset) <= _SAME_CLOCK_SECONDS and "convert" not in request.args:
            return about | {"source": f"file/{id_}"}
        way = "encoded" if request.args.get("convert") == "encoded" else "copied"
        is_ready = converter.is_ready(_conversion(file, way), path, may_copy=way == "copied")
        return about | {"source": f"converted/{way}/{id_}" if is_ready else None}

    @media.get("/file/<id_>")
    def original(id_: str) -> flask.Response:
        path, file = _locate(library, id_)
        media_type = cut.playback(path).media_type if file.kind == "video" else None
        return _send(path, media_type or "application/octet-stream", path.name)

    @media.get("/converted/<any(copied, encoded):way>/<id_>")
    def converted(way: str, id_: str) -> flask.Response:
        path, file = _locate(library, id_)
        found = _CONVERSIONS.find(_conversion(file, way)) or flask.abort(404)
        return _send(found, "video/mp4", f"{path.stem}.mp4")

    @media.get("/clip/<id_>")
    def clip(id_: str) -> flask.Response:
        (path, file), start, end = _locate(library, id_), _seconds("start"), _seconds("end")
        require(
            0 < end - start <= _LONGEST_CLIP_SECONDS,
            f"A clip must end after its start, and last at most {_LONGEST_CLIP_SECONDS} s.",
        )

        def write(out: Path) -> None:
            with out.open("wb") as mp4:
                cut.write_clip(path, start, end, mp4)

        key = storage.digest_of(DECODER_VERSION, file.key, start, end)
        with os_errors_explained():
            found = _CONVERSIONS.find(key) or _CONVERSIONS.add(key, write)
        name = f"{path.stem}_{start:.2f}-{end:.2f}.mp4"
        return _send(found, "video/mp4", name, attachment="save" in request.args)

    return media

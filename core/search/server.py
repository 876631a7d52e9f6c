"""`crossreel serve`: a search page on this machine only."""

import io
import secrets
import socket
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any

import flask
from werkzeug.serving import BaseWSGIServer, make_server

from crossreel.core.inference.timeline import clock
from crossreel.core.media import images, video
from crossreel.core.media.cut import write_clip
from crossreel.core.runtime.errors import UserError
from crossreel.core.search.index import Library

_RESULTS, _THUMBNAIL_SIDE, _LONGEST_CLIP_SECONDS = 24, 180, 600
_PAGE = Path(__file__).with_name("search_page.html.jinja")


def create_app(library: Library) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)
    app.config["TRUSTED_HOSTS"] = ["127.0.0.1", "localhost"]  # against DNS rebinding
    page = app.jinja_env.from_string(_PAGE.read_text(encoding="utf-8"))
    # Pages name files by number, so no request can spell a path.
    files = [library.folder / name for name, _ in library.store.files()]
    numbers = {str(path): number for number, path in enumerate(files)}
    one_search = threading.Lock()

    def indexed(number: int) -> Path:
        return (
            files[number] if number < len(files) and files[number].is_file() else flask.abort(404)
        )

    def seconds(name: str) -> float:
        value = flask.request.args.get(name, 0.0, type=float)
        return value if 0 <= value < 1e7 else flask.abort(400)

    @app.get("/")
    def search() -> str:
        query, hits, problem = flask.request.args.get("q", "").strip(), [], None
        try:
            with one_search:
                found = library.search(query, _RESULTS) if query else []
            for hit in map(asdict, found):
                path = hit.get("video") or hit["image"]
                hits.append(hit | {"number": numbers[path], "name": Path(path).name})
        except UserError as error:
            problem = str(error)
        nonce = flask.g.nonce = secrets.token_hex(16)
        return page.render(
            query=query, hits=hits, problem=problem, files=len(files), clock=clock, nonce=nonce
        )

    @app.get("/file/<int:number>")
    def file(number: int) -> flask.Response:
        return flask.send_file(indexed(number))

    @app.get("/thumbnail/<int:number>")
    def thumbnail(number: int) -> flask.Response:
        if "at" in flask.request.args:
            frames = video.read_frames_at(
                indexed(number), lambda _: [seconds("at")], _THUMBNAIL_SIDE
            )
        else:
            frames = images.read_image(indexed(number), _THUMBNAIL_SIDE)
        return flask.Response(frames.jpegs[0], mimetype="image/jpeg")

    @app.get("/clip/<int:number>")
    def clip(number: int) -> flask.Response:
        """For formats that the browser cannot play."""
        start, out = seconds("start"), io.BytesIO()
        write_clip(indexed(number), start, min(seconds("end"), start + _LONGEST_CLIP_SECONDS), out)
        return flask.Response(out.getvalue(), mimetype="video/mp4")

    @app.errorhandler(images.Unreadable)
    def unreadable(error: Exception) -> Any:
        return "The file can no longer be read.", 410

    @app.after_request
    def confine(response: flask.Response) -> flask.Response:
        own = f"'nonce-{flask.g.nonce}'" if "nonce" in flask.g else "'none'"
        response.headers["Content-Security-Policy"] = (
            f"default-src 'self'; script-src {own}; style-src {own}; frame-ancestors 'none'"
        )
        response.headers["Cross-Origin-Resource-Policy"] = "same-origin"  # no other site may embed
        return response

    return app


def open_server(library: Library, port: int) -> BaseWSGIServer:
    library.search("a first query loads the models")
    try:
        with socket.create_server(("127.0.0.1", port)) as listener:
            return make_server(
                "127.0.0.1", port, create_app(library), threaded=True, fd=listener.fileno()
            )
    except (OSError, OverflowError) as error:
        raise UserError(f"Cannot listen on port {port}: {error}. Choose another --port.") from error

"""The routes, behind a token, on Waitress."""

import hmac
import ipaddress
import json
import os
import secrets
import socket
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import flask
import waitress
from flask import request
from waitress import wasyncore
from werkzeug.exceptions import HTTPException

from crossreel.core.media.images import Unreadable
from crossreel.core.models.moments import PROBABLE
from crossreel.core.runtime import storage
from crossreel.core.runtime.disk_cache import DiskCache
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.search.hits import file_of
from crossreel.core.search.index import Library
from crossreel.core.search.query import Query, names_a_picture
from crossreel.core.search.web import media

_MOST_HITS, _MOST_UPLOADED_BYTES, _THREADS = 1000, 64 << 20, 32
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",  # no other site may embed
    "Referrer-Policy": "no-referrer",  # addresses hold the token
    "X-Content-Type-Options": "nosniff",
}


def create_app(library: Library, token: str, trusted_hosts: list[str] | None = None) -> flask.Flask:
    app = flask.Flask(__name__)
    app.config |= {"TRUSTED_HOSTS": trusted_hosts, "MAX_CONTENT_LENGTH": _MOST_UPLOADED_BYTES}
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.register_blueprint(media.routes(library))

    @app.before_request
    def check_token() -> None:
        """No cookie, since a browser would send that to every port of this host."""
        bearer = request.authorization and request.authorization.token
        given = request.args.get("token") or bearer or ""
        is_open = request.endpoint in ("static", "alive") or request.routing_exception
        if not (is_open or hmac.compare_digest(given.encode(), token.encode())):
            flask.abort(
                401, "The token is missing or wrong. Open the address that `serve` printed."
            )

    @app.get("/")
    def page() -> flask.Response:
        return app.send_static_file("page.html")

    @app.get("/health")
    def alive() -> dict[str, Any]:
        """For a load balancer, which has no token."""
        return {"status": "ok"}

    @app.get("/api/health")
    def health() -> dict[str, Any]:
        files = library.refresh().files.values()
        missing = sum(bool(file.absence) for file in files)
        return {"status": "ok", "files": len(files) - missing, "missing": missing}

    @app.route("/api/search", methods=["GET", "POST"])
    def search() -> flask.Response:
        hits, notes = _answer(library)
        response = flask.jsonify([asdict(hit) for hit in hits])
        if notes:
            response.headers["Crossreel-Notes"] = json.dumps(notes)
        return response

    @app.post("/page/search")
    def search_for_page() -> dict[str, Any]:
        hits, notes = _answer(library)
        shown = [
            asdict(hit)
            | media.describe(library.store, file_of(hit))
            | {"weak": hit.match < PROBABLE}
            for hit in hits
        ]
        return {"hits": shown, "notes": [*map(media.printable, notes)]}

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Any:
        challenge = {"WWW-Authenticate": "Bearer"} if error.code == 401 else {}
        return {"error": error.description}, error.code, challenge

    @app.errorhandler(UserError)
    def explain(error: UserError) -> Any:
        return {"error": media.printable(str(error))}, 400

    @app.errorhandler(Unreadable)
    def unreadable(error: Unreadable) -> Any:
        return {"error": media.printable(f"The file can no longer be read: {error}.")}, 410

    @app.after_request
    def confine(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        return response

    return app


def _answer(library: Library) -> tuple[list[Any], list[str]]:
    """No request can name a path: a picture is uploaded, or is `like` an indexed one."""
    values, upload = request.values, request.files.get("picture")
    top = values.get("top", "5")
    require(
        top.isdecimal() and len(top) < 9 and 1 <= int(top) <= _MOST_HITS,
        f"top must be a whole number from 1 to {_MOST_HITS}.",
    )
    wanted: dict[str, Any] = {
        "top": int(top),
        "all": values.get("all", "").lower() in ("1", "true"),
    }
    with tempfile.TemporaryDirectory() as folder:
        if upload or "like" in values:
            picture = Path(folder, "query")
            picture.write_bytes(upload.read() if upload else media.picture(library, values["like"]))
            query = Query(picture=picture, **wanted)
        else:
            query = Query(values.get("q", ""), **wanted)
            require(
                not names_a_picture(query.text),
                "The query looks like the path of a picture. Upload the picture itself.",
            )
        return library.answer(query), query.notes


def _token(library: Library) -> str:
    """The same at each start, so that open tabs and copied links outlive a restart."""
    tokens, key = DiskCache("tokens", gigabytes=0.01), storage.digest_of(str(library.folder))
    given = os.environ.get("CROSSREEL_TOKEN")
    return given or tokens.get_or_make(key, lambda: secrets.token_hex(16).encode()).decode()


class Server:
    def __init__(self, library: Library, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
            ) from error
        library.warm_up()
        self.token, (address, port, *_) = _token(library), self._listener.getsockname()
        listens_on = ipaddress.ip_address(address)
        shown = socket.gethostname() if listens_on.is_unspecified else host
        shown = f"[{shown}]" if ":" in shown else shown
        self.url = f"http://{shown}:{port}/?token={quote(self.token, safe='')}"
        # On loopback, another name can only be a page that has rebound its own.
        trusted = [shown, "127.0.0.1", "localhost"] if listens_on.is_loopback else None
        self._connections: dict[int, Any] = {}
        self._waitress = waitress.create_server(
            create_app(library, self.token, trusted),
            self._connections,
            sockets=[self._listener],
            threads=_THREADS,
            max_request_body_size=2 * _MOST_UPLOADED_BYTES,
        )

    def run(self) -> None:
        """Until Ctrl-C, or `stop` from another thread."""
        self._waitress.run()

    def stop(self) -> None:
        self._waitress.task_dispatcher.shutdown()
        self._waitress.trigger.pull_trigger(lambda: wasyncore.close_all(self._connections))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.close()

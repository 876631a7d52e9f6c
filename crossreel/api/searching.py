"""`index`, `search` and `serve`."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from crossreel.api.paths import Name, local
from crossreel.cluster import environment
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.progress import say

if TYPE_CHECKING:
    pass


def index(
    folder: Name,
    *,
    out: Name,
    model: Name | None = None,
    moments: Name | None = None,
    backbone: Name | None = None,
) -> None:
    """Encode a folder for search. Run it again after adding, changing or removing files.

    Args:
        folder: Videos, at any depth; for an ICCA model, images and .txt files of one text a line.
        out: The index's folder.
        model: A Dual Encoding, VMRNet or ICCA run. Without one, the backbone works zero-shot.
        moments: A VMRNet run that places the moment, where the model is Dual Encoding.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
    """
    from crossreel.core.search.index import update_index

    runs = [run for run in (model, moments) if run]
    update_index(
        local(folder),
        local(environment.output_location(out)),
        runs,
        str(backbone) if backbone else None,
    )


def search(index: Name, query: Name, *, top: int = 5, backbone: Name | None = None) -> list[Any]:
    """Search an index for moments, images or texts.

    Args:
        index: A folder made by `crossreel index`.
        query: A sentence; or an image file, to find texts in an ICCA index.
        top: How many results.
        backbone: Where the index's backbone now is, if it has moved.
    """
    from crossreel.core.search.index import Library, as_query

    return Library(index, backbone).search(as_query(query), top)


def serve(index: Name, *, port: int = 8377, backbone: Name | None = None) -> None:
    """Serve a search page for an index, to this machine only.

    Args:
        index: A folder made by `crossreel index`.
        port: The port; 0 for any free one.
        backbone: Where the index's backbone now is, if it has moved.
    """
    require(find_spec("flask"), "serve needs Flask. Install the extra: pip install '.[serve]'")
    from crossreel.core.search.index import Library
    from crossreel.core.search.server import open_server

    with open_server(Library(index, backbone), port) as server:
        say(f"Serving http://127.0.0.1:{server.socket.getsockname()[1]}/ until Ctrl-C")
        server.serve_forever()

"""`index`, `search`, `export` and `serve`."""

from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

from crossreel.api.paths import Name, Names, all_local
from crossreel.cluster import environment
from crossreel.core.runtime.errors import os_errors_explained, require
from crossreel.core.runtime.progress import say


@os_errors_explained()
def index(
    folder: Names,
    *,
    out: Name,
    model: Name | None = None,
    moments: Name | None = None,
    backbone: Name | None = None,
    transcribe: bool = False,
    whisper: Name | None = None,
    sentence_encoder: Name | None = None,
    prune: bool = False,
) -> None:
    """Encode folders for search. Run it again after adding, changing or removing files.

    Args:
        folder: One or more folders of videos, their subtitles and photos, at any depth. For an
            ICCA model, images and .txt files of one text a line.
        out: The index's folder or URL.
        model: A Dual Encoding, VMRNet or ICCA run. Without one, the backbone works zero-shot.
        moments: A VMRNet run that places the moment, where the model is Dual Encoding.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        transcribe: Make subtitles for the videos that have none, now and in later updates.
        whisper: The model that transcribes: a Hugging Face id or folder (openai/whisper-base).
        sentence_encoder: The model that embeds subtitles: a Hugging Face id or folder.
        prune: Forget the files that are missing, and the folders that are not named.
    """
    from crossreel.core.search.index import Library
    from crossreel.core.search.speech.searcher import chosen_models
    from crossreel.core.search.update import Encode, update_index

    require(folders := all_local(folder), "Name a folder to index.")
    encode: Encode = Library.encode
    with ExitStack() as stack:
        if environment.has_ray_cluster():
            from crossreel.cluster.on_ray import ray_index, ray_session

            stack.enter_context(ray_session.connected())
            encode = ray_index.encode_on_cluster
        update_index(
            folders,
            environment.output_location(out),
            [run for run in (model, moments) if run],
            str(backbone) if backbone else None,
            chosen_models(transcribe, whisper, sentence_encoder),
            prune,
            encode,
        )


def search(
    index: Name, query: Name, *, top: int = 5, all: bool = False, backbone: Name | None = None
) -> list[Any]:
    """Search an index for what is seen or said.

    Args:
        index: A folder or URL made by `crossreel index`.
        query: A sentence, or the path of a picture.
        top: How many results.
        all: Every result that probably matches, which may be none, instead of the top ones.
        backbone: Where the index's backbone now is, if it has moved.
    """
    from crossreel.core.search.index import Library

    return Library(index, backbone).search(query, top, all=all)


@os_errors_explained()
def export(index: Name, *, out: Name, backbone: Name | None = None) -> None:
    """Write an index's vectors, with their files and times, as a Parquet table.

    Args:
        index: A folder or URL made by `crossreel index`.
        out: The .parquet file or URL to write.
        backbone: Where the index's backbone now is, if it has moved.
    """
    from crossreel.core.search.export import export_index
    from crossreel.core.search.index import Library

    export_index(Library(index, backbone), environment.output_location(out))


def serve(
    index: Name, *, port: int = 8377, host: str = "127.0.0.1", backbone: Name | None = None
) -> None:
    """Serve a search page and a JSON API for an index, to whoever has the printed token.

    Args:
        index: A folder or URL made by `crossreel index`.
        port: The port; 0 for any free one.
        host: The address to listen on. 0.0.0.0 lets other machines in.
        backbone: Where the index's backbone now is, if it has moved.
    """
    require(
        find_spec("flask") and find_spec("waitress"),
        "serve needs Flask and Waitress. Install the extra: pip install '.[serve]'",
    )
    from crossreel.core.search.index import Library
    from crossreel.core.search.web.server import Server

    with Server(Library(index, backbone), host, port) as server:
        say(f"Serving {server.url} until Ctrl-C")
        server.run()

"""One function a command. Imports are inside them, so that each loads only what it needs."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossreel.cluster import environment
from crossreel.core import storage
from crossreel.core.errors import require, suggestion
from crossreel.core.progress import say

if TYPE_CHECKING:
    from crossreel.cluster.doctor import Check
    from crossreel.core.data.frame_shards import Decoder
    from crossreel.core.inference.finder import Moment

Name = str | Path


def _decoder() -> "Decoder":
    if environment.has_ray_cluster():
        from crossreel.cluster.ray_decode import decode_on_cluster

        return decode_on_cluster
    from crossreel.core.data.frame_shards import decode_here

    return decode_here


def _local(name: Name | storage.Location) -> Path:
    path = storage.locate(name)
    require(isinstance(path, Path), f"{name} must be on a mounted disk, not at a URL.")
    return Path(str(path))


def _splits(**files: Name | None) -> dict[str, Path]:
    return {split: _local(file) for split, file in files.items() if file is not None}


def prepare_moments(
    *,
    videos: Name,
    train: Name,
    out: Name,
    val: Name | None = None,
    test: Name | None = None,
    fps: float = 0.5,
    frame_size: int = 224,
    max_skipped: float = 0.05,
) -> None:
    """Turn videos and moment annotations into shards.

    Args:
        videos: Folder of videos, at any depth.
        train: QVHighlights, Charades-STA, ActivityNet Captions, CSV, TSV, or subtitles.
        out: New folder or URL. An interrupted one is continued.
        val: Annotations that choose the best model. Default: a tenth of the training videos.
        test: Annotations to report on; they may be unlabelled.
        fps: Frames kept for each second.
        frame_size: The shorter side of a stored frame, in pixels.
        max_skipped: Stop if more than this fraction of the videos cannot be read.
    """
    from crossreel.core.data import prepare_videos
    from crossreel.core.data.frame_shards import Sampling

    prepare_videos.prepare_moments(
        _local(videos),
        _splits(train=train, val=val, test=test),
        environment.lasting(out),
        Sampling(fps, frame_size),
        max_skipped,
        _decoder(),
    )


def prepare_captions(
    *,
    videos: Name,
    train: Name,
    out: Name,
    val: Name | None = None,
    test: Name | None = None,
    captions: Name | None = None,
    fps: float = 0.5,
    frame_size: int = 224,
    max_skipped: float = 0.05,
) -> None:
    """Turn videos, or their frame features, and captions into shards.

    Args:
        videos: Folder of videos, or of BigFile features.
        train: MSR-VTT JSON or CSV, `VIDEO#enc#N sentence` lines, or moment annotations.
        out: New folder or URL. An interrupted one is continued.
        val: Captions that choose the best model. Default: a tenth of the training videos.
        test: Captions to report on.
        captions: All the captions, where a split's file lists only video ids.
        fps: Frames kept for each second.
        frame_size: The shorter side of a stored frame, in pixels.
        max_skipped: Stop if more than this fraction of the videos cannot be read.
    """
    from crossreel.core.data import prepare_videos
    from crossreel.core.data.frame_shards import Sampling

    prepare_videos.prepare_captions(
        _local(videos),
        _splits(train=train, val=val, test=test),
        _local(captions) if captions else None,
        environment.lasting(out),
        Sampling(fps, frame_size),
        max_skipped,
        _decoder(),
    )


def prepare_pairs(
    *,
    source: Name,
    out: Name,
    images: Name | None = None,
    frame_size: int = 256,
    max_skipped: float = 0.05,
) -> None:
    """Turn labelled image-text pairs, or their ready features, into shards.

    Args:
        source: A JSON Lines or CSV manifest, COCO's folder, or a .mat file or a folder of them.
        out: New folder or URL. An interrupted one is continued.
        images: Folder of images. Default: the source's folder.
        frame_size: The shorter side of a stored image, in pixels.
        max_skipped: Stop if more than this fraction of the images cannot be read.
    """
    from crossreel.core.data import prepare_pairs as module

    folder, target = _local(images) if images else None, environment.lasting(out)
    module.prepare_pairs(_local(source), folder, target, frame_size, max_skipped, _decoder())


PREPARERS: dict[str, Any] = {
    "moments": prepare_moments,
    "captions": prepare_captions,
    "pairs": prepare_pairs,
}


def prepare(kind: str, **options: Any) -> None:
    """`prepare("moments", ...)` is `prepare_moments(...)`, and so on."""
    require(kind in PREPARERS, f"Cannot prepare '{kind}'.{suggestion(kind, PREPARERS)}")
    PREPARERS[kind](**options)


def train(
    kind: str, /, config: Name | None = None, resume: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train a model: vmrnet, icca or dual_encoding.

    Settings are those of `crossreel train KIND --help`, with sections as dictionaries. Returns
    the `val` and `test` metrics, and the `run` folder.
    """
    from crossreel.trainers.engine import script

    return script.train(kind, [config] if config else [], resume, settings)


def predict(
    *,
    videos: Name,
    queries: Name,
    out: Name,
    model: Name | None = None,
    backbone: Name | None = None,
    fps: float | None = None,
) -> None:
    """Predict windows for a file of queries, in QVHighlights' submission format.

    Args:
        videos: Folder of videos.
        queries: Moment annotations in any form; windows are not needed.
        out: The JSON Lines file to write.
        model: A VMRNet run. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        fps: Frames a second, for zero-shot (default 0.5).
    """
    from crossreel.core.data.annotations import read_queries
    from crossreel.core.inference.finder import Finder
    from crossreel.core.metrics.evaluate import is_submission, submission

    asked, target = read_queries(_local(queries)), environment.lasting(out)
    require(
        not storage.exists(target) or is_submission(target),
        f"{out} exists and holds something other than predictions. Choose another --out.",
    )
    predictions = Finder(model, backbone, fps).predict(_local(videos), asked)
    storage.write_bytes(target, submission(asked, predictions))


def evaluate(*, predictions: Name, annotations: Name) -> dict[str, float]:
    """Score predicted windows by the QVHighlights and Charades-STA protocols.

    Args:
        predictions: JSON Lines, as `predict` writes.
        annotations: Moment annotations in any form.
    """
    from crossreel.core.metrics.evaluate import evaluate_files

    return evaluate_files(_local(predictions), _local(annotations))


def find(
    video: Name,
    query: str,
    *,
    model: Name | None = None,
    backbone: Name | None = None,
    top: int = 5,
    fps: float | None = None,
    clips: Name | None = None,
    timeline: Name | None = None,
) -> "list[Moment]":
    """Find the moments of one video that a sentence describes.

    Args:
        video: A video of any length.
        query: The sentence.
        model: A VMRNet run. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With a model, where its backbone now is.
        top: How many moments.
        fps: Frames a second, for zero-shot (default 0.5).
        clips: Cut the moments into this folder, as MP4 files.
        timeline: Draw the moments under thumbnails of the video, into this PNG file.
    """
    from crossreel.core.inference.finder import Finder

    require(Path(video).is_file(), f"{video} is not a file. Give the path of a video.")
    require(not timeline or str(timeline).lower().endswith(".png"), "--timeline must end in .png.")
    encoded = Finder(model, backbone, fps).encode(video)
    moments = encoded.find(query, top)
    if clips:
        encoded.cut(moments, _local(clips))
    if timeline:
        encoded.draw(query, _local(timeline), top)
    return moments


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
    from crossreel.core.inference.library.index import update_index

    runs = [run for run in (model, moments) if run]
    update_index(
        _local(folder), _local(environment.lasting(out)), runs, str(backbone) if backbone else None
    )


def search(index: Name, query: Name, *, top: int = 5, backbone: Name | None = None) -> list[Any]:
    """Search an index for moments, images or texts.

    Args:
        index: A folder made by `crossreel index`.
        query: A sentence; or an image file, to find texts in an ICCA index.
        top: How many results.
        backbone: Where the index's backbone now is, if it has moved.
    """
    from crossreel.core.inference.library.index import Library, as_query

    return Library(index, backbone).search(as_query(query), top)


def serve(index: Name, *, port: int = 8377, backbone: Name | None = None) -> None:
    """Serve a search page for an index, to this machine only.

    Args:
        index: A folder made by `crossreel index`.
        port: The port; 0 for any free one.
        backbone: Where the index's backbone now is, if it has moved.
    """
    require(find_spec("flask"), "serve needs Flask. Install the extra: pip install '.[serve]'")
    from crossreel.core.inference.library.index import Library
    from crossreel.core.inference.library.server import open_server

    with open_server(Library(index, backbone), port) as server:
        say(f"Serving http://127.0.0.1:{server.socket.getsockname()[1]}/ until Ctrl-C")
        server.serve_forever()


def doctor(*, storage: Name | None = None) -> "list[Check]":
    """Check versions, devices and kernels; on a cluster, also storage and a collective.

    Args:
        storage: A folder or URL that every node should share.
    """
    from crossreel.cluster.doctor import examine

    return examine(environment.lasting(storage) if storage else None)

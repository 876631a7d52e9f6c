"""`prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossreel.api.paths import Name, Names, all_local, local
from crossreel.cluster import environment
from crossreel.core.runtime.errors import os_errors_explained, require, suggestion

if TYPE_CHECKING:
    from crossreel.core.data.frame_shards import Decoder


def _decoder() -> "Decoder":
    if environment.has_ray_cluster():
        from crossreel.cluster.on_ray.ray_decode import decode_on_cluster

        return decode_on_cluster
    from crossreel.core.data.frame_shards import decode_here

    return decode_here


def _splits(**files: Name | None) -> dict[str, Path]:
    return {split: local(file) for split, file in files.items() if file is not None}


def _prepare_videos(
    kind: str,
    splits: Any,
    out: Name,
    videos: Name | None,
    features: Names | None,
    transcripts: Name | None,
    query_features: Name | None,
    *options: Any,
) -> None:
    from crossreel.core.data.prepare_videos import Sources, prepare_videos

    folder, spoken, ready = (
        local(own) if own else None for own in (videos, transcripts, query_features)
    )
    sources = Sources(folder, all_local(features), spoken, ready, *options)
    prepare_videos(kind, splits, sources, environment.output_location(out), _decoder())


@os_errors_explained()
def prepare_moments(
    *,
    train: Name,
    out: Name,
    videos: Name | None = None,
    features: Names | None = None,
    transcripts: Name | None = None,
    query_features: Name | None = None,
    val: Name | None = None,
    test: Name | None = None,
    columns: str | None = None,
    fps: float | None = None,
    stretch: bool = False,
    frame_size: int = 224,
    max_skipped: float = 0.05,
) -> None:
    """Turn videos, their features or their transcripts, and moment annotations, into shards.

    Args:
        train: Moment annotations: a public data set's own file, a table, or subtitles.
        out: New folder or URL. An interrupted one is continued.
        videos: Folder of videos, at any depth.
        features: Ready features, one path a stream: a folder with a .npz, .npy, .safetensors or
            .pt file for each video, an HDF5 file, or BigFile.
        transcripts: Folder of .srt or .vtt files that are named after the videos.
        query_features: Ready features of the queries, by qid: a folder, or an HDF5 file.
        val: Annotations that choose the best model. Default: a tenth of the training videos.
        test: Annotations to report on.
        columns: Which columns hold what, where their names do not say:
            'video=clip,query=what,start=t0,end=t1,unit=ms'.
        fps: Rows of each stream for each second (default 0.5). Ready features must have this rate.
        stretch: Resample ready features to --fps, taking them to cover each video's duration.
        frame_size: The shorter side of a stored frame, in pixels.
        max_skipped: Stop if more than this fraction of the videos are missing or cannot be read.
    """
    from crossreel.core.formats.annotations import read_moment_splits

    splits = read_moment_splits(_splits(train=train, val=val, test=test), columns)
    _prepare_videos(
        "moments",
        splits,
        out,
        videos,
        features,
        transcripts,
        query_features,
        fps,
        stretch,
        frame_size,
        max_skipped,
    )


@os_errors_explained()
def prepare_captions(
    *,
    train: Name,
    out: Name,
    videos: Name | None = None,
    features: Names | None = None,
    transcripts: Name | None = None,
    query_features: Name | None = None,
    val: Name | None = None,
    test: Name | None = None,
    captions: Name | None = None,
    columns: str | None = None,
    fps: float | None = None,
    stretch: bool = False,
    frame_size: int = 224,
    max_skipped: float = 0.05,
) -> None:
    """Turn videos, their features or their transcripts, and captions, into shards.

    Args:
        train: Captions: a public data set's own file, a table, or moment annotations.
        out: New folder or URL. An interrupted one is continued.
        videos: Folder of videos, at any depth.
        features: Ready features, one path a stream: a folder with a .npz, .npy, .safetensors or
            .pt file for each video, an HDF5 file, or BigFile.
        transcripts: Folder of .srt or .vtt files that are named after the videos.
        query_features: Ready features of the queries, by qid: a folder, or an HDF5 file.
        val: Annotations that choose the best model. Default: a tenth of the training videos.
        test: Annotations to report on.
        captions: All the captions, where a split's file lists only video ids.
        columns: Which columns hold what, where their names do not say:
            'video=clip,query=what,start=t0,end=t1,unit=ms'.
        fps: Rows of each stream for each second (default 0.5). Ready features must have this rate.
        stretch: Resample ready features to --fps, taking them to cover each video's duration.
        frame_size: The shorter side of a stored frame, in pixels.
        max_skipped: Stop if more than this fraction of the videos are missing or cannot be read.
    """
    from crossreel.core.formats.captions import read_captions

    files = _splits(train=train, val=val, test=test)
    splits = read_captions(files, local(captions) if captions else None, columns)
    _prepare_videos(
        "captions",
        splits,
        out,
        videos,
        features,
        transcripts,
        query_features,
        fps,
        stretch,
        frame_size,
        max_skipped,
    )


@os_errors_explained()
def prepare_pairs(
    *,
    source: Name,
    out: Name,
    images: Name | None = None,
    columns: str | None = None,
    frame_size: int = 256,
    max_skipped: float = 0.05,
) -> None:
    """Turn image-text pairs, or their ready features, into shards.

    Args:
        source: A manifest; a Hugging Face or COCO folder; .mat files; or WebDataset tars, as a
            folder, a URL or a pattern such as 'shards/{00000..00099}.tar'.
        out: New folder or URL. An interrupted one is continued.
        images: Folder of images. Default: the source's folder.
        columns: Which columns hold what, where their names do not say:
            'image=photo,text=alt,labels=kind'.
        frame_size: The shorter side of a stored image, in pixels.
        max_skipped: Stop if more than this fraction of the images are missing or cannot be read.
    """
    from crossreel.core.data.pairs import prepare as module
    from crossreel.core.data.pairs.prepare_tars import prepare_tars
    from crossreel.core.formats.tar_pairs import find_tars

    folder, target = local(images) if images else None, environment.output_location(out)
    if tars := find_tars(str(source)):
        require(not (images or columns), f"{source} is tars. Drop --images and --columns.")
        return prepare_tars(tars, target, frame_size, max_skipped)
    module.prepare_pairs(
        local(source), folder, target, frame_size, max_skipped, _decoder(), columns
    )


PREPARERS: dict[str, Any] = {
    "moments": prepare_moments,
    "captions": prepare_captions,
    "pairs": prepare_pairs,
}


def prepare(kind: str, **options: Any) -> None:
    """`prepare("moments", ...)` is `prepare_moments(...)`, and so on."""
    require(kind in PREPARERS, f"Cannot prepare '{kind}'.{suggestion(kind, PREPARERS)}")
    PREPARERS[kind](**options)

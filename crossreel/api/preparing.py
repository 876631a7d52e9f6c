"""`prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from crossreel.api.paths import Name, local
from crossreel.cluster import environment
from crossreel.core.runtime.errors import require, suggestion

if TYPE_CHECKING:
    from crossreel.core.data.frame_shards import Decoder


def _decoder() -> "Decoder":
    if environment.has_ray_cluster():
        from crossreel.cluster.ray_decode import decode_on_cluster

        return decode_on_cluster
    from crossreel.core.data.frame_shards import decode_here

    return decode_here


def _splits(**files: Name | None) -> dict[str, Path]:
    return {split: local(file) for split, file in files.items() if file is not None}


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
    from crossreel.core.media.sampling import Sampling

    prepare_videos.prepare_moments(
        local(videos),
        _splits(train=train, val=val, test=test),
        environment.output_location(out),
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
    from crossreel.core.media.sampling import Sampling

    prepare_videos.prepare_captions(
        local(videos),
        _splits(train=train, val=val, test=test),
        local(captions) if captions else None,
        environment.output_location(out),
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

    folder, target = local(images) if images else None, environment.output_location(out)
    module.prepare_pairs(local(source), folder, target, frame_size, max_skipped, _decoder())


PREPARERS: dict[str, Any] = {
    "moments": prepare_moments,
    "captions": prepare_captions,
    "pairs": prepare_pairs,
}


def prepare(kind: str, **options: Any) -> None:
    """`prepare("moments", ...)` is `prepare_moments(...)`, and so on."""
    require(kind in PREPARERS, f"Cannot prepare '{kind}'.{suggestion(kind, PREPARERS)}")
    PREPARERS[kind](**options)

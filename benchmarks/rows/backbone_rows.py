"""The frozen backbone's one pass."""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import shapes
from benchmarks.measure import Bench, Row, Work, require_agreement
from benchmarks.runs import (
    clip,
    sentences,
    write_videos,
)
from crossreel.core import shards
from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.data import dataset
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.media import images
from crossreel.core.runtime.compute.world import World


def _qvhighlights(bench: Bench) -> Path:
    lengths = [3] * 2 if bench.tiny else shapes.frame_counts("qvhighlights", 8)
    return write_videos(
        bench.new_folder(),
        "moments",
        lengths,
        0.5,
        (398, 224),
        sentences([11] * len(lengths)),
    )


def _bare_tower(bench: Bench, model: Any, pixels: Tensor, **options: bool) -> list[Any]:
    """Weights are cast once, and batches are of the size that suits the device."""
    with torch.no_grad():
        parts = pixels.to(bench.device, bench.dtype).split(256 if bench.on_gpu else 64)
        return [model.get_image_features(pixel_values=part, **options) for part in parts]


def _ready_pixels(encoder: Encoder, frames: shards.ShardSet, ids: Sequence[str]) -> Tensor:
    pictures = [images.from_jpeg(jpeg) for id_ in ids for jpeg in stored_jpegs(frames, id_)]
    return encoder.backbone.processor(pictures, return_tensors="pt")["pixel_values"]


def pixels(bench: Bench) -> Iterator[Row]:
    """The host's part of the pass, on one core. Normalising is left to the device on both sides."""
    frames = dataset.Dataset(_qvhighlights(bench), "moments").shards
    encoder = Encoder(str(clip(bench, True)), FeatureConfig(crop=True), bench.device)
    jpegs = stored_jpegs(frames, "0")

    def by_processor() -> Tensor:
        pictures = [images.from_jpeg(jpeg) for jpeg in jpegs]
        options = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        return encoder.backbone.processor(pictures, **options)["pixel_values"]

    require_agreement([encoder.pixels(jpegs).permute(0, 3, 1, 2)], [by_processor()], 0)
    work: dict[str, Work] = {
        "ours": partial(encoder.pixels, jpegs),
        "transformers' processor": by_processor,
    }
    yield bench.race(f"JPEGs to pixels, {len(jpegs)} frames", work)


def backbone_pass(bench: Bench) -> Iterator[Row]:
    frames = dataset.Dataset(_qvhighlights(bench), "moments").shards
    encoder = Encoder(
        str(clip(bench, True)), FeatureConfig(precision=bench.precision, crop=True), bench.device
    )
    model = encoder.backbone.load_model().to(bench.device, bench.dtype)
    pixels = _ready_pixels(encoder, frames, list(frames.entries)).to(bench.device, bench.dtype)

    def ours() -> CachedFeatures:
        with redirect_stderr(io.StringIO()):
            return FeatureCache(encoder, bench.new_folder(), World()).videos(frames)

    bare = partial(_bare_tower, bench, model, pixels)
    cached = np.concatenate([own["embedding"] for own in ours().read_arrays(list(frames.entries))])
    expected = torch.nn.functional.normalize(
        torch.cat([out.pooler_output for out in bare()]).float()
    )
    require_agreement([cached], [expected.cpu()], bench.tolerance)
    yield bench.race(
        "backbone pass",
        {"ours": ours, "the bare backbone on ready tensors": bare},
        0.95,
        rounds=3,
        warm_up=0,
    )

"""The frozen backbone's one pass, and what it saves a run."""

import io
import time
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks import shapes
from benchmarks.baselines import vmrnet as padded_vmrnet
from benchmarks.measure import Bench, Row, Work, require_agreement, stepper
from benchmarks.runs import (
    check_vmrnet,
    clip,
    first_epoch,
    reopen,
    sentences,
    train,
    vmrnet_sample,
    write_videos,
)
from crossreel.core import shards
from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.data import dataset
from crossreel.core.data.feature_cache import CachedFeatures, FeatureCache
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.media import images
from crossreel.core.runtime.transfer import move
from crossreel.core.runtime.world import World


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


def vmrnet_run(bench: Bench) -> Iterator[Row]:
    """20 epochs of one batch, from frame shards. Ours includes its set-up, checkpoint and report;
    the baseline starts with its model loaded and its frames already resized."""
    data, epochs = _qvhighlights(bench), 2 if bench.tiny else 20
    options: dict[str, Any] = {
        "data": data,
        "backbone": clip(bench, True),
        "features.cache": data / "cache",
    }
    options["features.crop"] = True  # as the baseline's processor does
    train(
        bench, "vmrnet", "vmrnet_qvhighlights", epochs=1, data=data, backbone=clip(bench, False)
    )  # imports
    started = time.perf_counter()
    run, _ = train(bench, "vmrnet", "vmrnet_qvhighlights", epochs=epochs, **options)
    ours = time.perf_counter() - started

    task, model = reopen(bench, "vmrnet", run)
    plain, towers = (
        padded_vmrnet.PaddedVMRNet(model),
        task.encoder.backbone.load_model().to(bench.device, bench.dtype),
    )
    queries = [task.train[number] for number in first_epoch(task)[0].batch]
    pixels = _ready_pixels(task.encoder, task.data.shards, [query.video for query in queries])
    ids = task.encoder.tokenize([query.text for query in queries]).ids.to(bench.device)
    rest = move(
        padded_vmrnet.collate([vmrnet_sample(task, query) for query in queries]), bench.device
    )

    def encode() -> dict[str, Tensor]:
        outputs = _bare_tower(bench, towers, pixels, output_hidden_states=True)
        embedding = torch.nn.functional.normalize(
            torch.cat([out.pooler_output for out in outputs]).float()
        )
        tap = torch.cat([out.hidden_states[task.encoder.taps[-1]][:, 0] for out in outputs]).float()
        tap, tokens = (
            torch.layer_norm(t, t.shape[-1:]) for t in (tap, towers.text_model(ids)[0].float())
        )
        by_video = {"embedding": embedding, "tap": tap}
        return (
            rest
            | {name: rows.unflatten(0, (len(ids), -1)) for name, rows in by_video.items()}
            | {"tokens": tokens}
        )

    check_vmrnet(bench, task, model, plain, {name: rows.cpu() for name, rows in encode().items()})
    step = stepper(bench, plain, partial(plain.losses, weights=task.config.loss))
    against = "the backbone in every step"
    seconds = bench.seconds(
        {against: lambda: [step(encode()) for _ in range(epochs)]}, rounds=1, warm_up=0
    )
    yield bench.row(f"VMRNet run, {epochs} epochs", {"ours": ours, **seconds}, 15)

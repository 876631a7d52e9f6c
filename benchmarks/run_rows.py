"""Whole epochs and runs of the real trainers, loader and DeepSpeed included."""

import io
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

import crossreel
from benchmarks import shapes, step_rows
from benchmarks.baselines import dual_encoding as padded_dual
from benchmarks.baselines import icca as dense
from benchmarks.baselines import vmrnet as padded_vmrnet
from benchmarks.measure import Bench, Row, require_agreement, stepper
from crossreel.core import settings
from crossreel.core.data import dataset, generated_videos, images, shards
from crossreel.core.data.annotations import Query
from crossreel.core.data.batch_plan import BatchPlan, Share
from crossreel.core.data.encoder import Encoder, FeatureConfig
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.frame_shards import Sampling, frame_sample, stored_jpegs
from crossreel.core.models.vmrnet.heads import HEADS
from crossreel.core.models.vmrnet.losses import sample_targets
from crossreel.core.transfer import move
from crossreel.core.world import World
from crossreel.trainers.engine import script

_runs = count()


def _write_videos(
    folder: Path,
    kind: str,
    lengths: Sequence[int],
    fps: float,
    size: tuple[int, int],
    texts: Sequence[str],
) -> Path:
    """Prepared data of made-up frames. Texts are dealt to the videos in turn."""
    rng = np.random.default_rng(0)
    scenes = [Image.fromarray(rng.integers(0, 256, (9, 16, 3), np.uint8)) for _ in range(97)]
    jpegs = [images.to_jpeg(scene.resize(size, Image.Resampling.BICUBIC)) for scene in scenes]
    videos = (
        frame_sample(
            str(video), images.Frames([jpegs[n] for n in rng.integers(0, 97, frames)], frames / fps)
        )
        for video, frames in enumerate(lengths)
    )
    rows = []
    for qid, text in enumerate(texts):
        seconds = lengths[qid % len(lengths)] / fps
        windows = [(seconds / 4, seconds / 2)] if kind == "moments" else []
        rows.append(Query(qid, text, str(qid % len(lengths)), windows).to_json())
    with redirect_stderr(io.StringIO()):
        stored = shards.write_shards(folder / "frames", videos, 64)
        dataset.finish(folder, kind, stored, {"train": rows}, sampling=asdict(Sampling(fps)))
    return folder


def _sentences(
    lengths: Sequence[int] | np.ndarray, words: Sequence[str] = generated_videos.WORDS
) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(words[n] for n in rng.integers(0, len(words), length)) for length in lengths]


def _clip(bench: Bench, whole: bool) -> Path:
    """CLIP ViT-B/32 with random weights; or just its widths, where only the cache is read."""
    folder = bench.scratch / f"clip-{whole}"
    if not folder.exists():
        deep = {
            "num_hidden_layers": 12 if whole and not bench.tiny else 1,
            "num_attention_heads": 8,
        }
        vision = deep | {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
        text = deep | {"hidden_size": 512, "intermediate_size": 2048}
        vision |= {"image_size": 224} if whole else {"intermediate_size": 8, "num_hidden_layers": 4}
        generated_videos.write_backbone(folder, vision, text, projection=512)
    return folder


def _train(
    bench: Bench, kind: str, recipe: str, **options: Any
) -> tuple[Path, list[dict[str, Any]]]:
    """A real run, and the line that it logged for each epoch."""
    run = bench.scratch / f"run{next(_runs)}"
    options |= {
        "engine": {"precision": bench.precision, "log_every": 10**9},
        "features.precision": bench.precision,
    }
    with redirect_stderr(io.StringIO()):
        crossreel.train(kind, step_rows.CONFIGS / f"{recipe}.yaml", run=run, workers=1, **options)
    return run, [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def _reopen(bench: Bench, kind: str, run: Path) -> tuple[Any, Any]:
    """The run's task, and a new model of it."""
    task_type = script.task_type(kind)
    config = settings.build(
        task_type.config_type, [(run, settings.read_yaml(run / "config.yaml"))], ""
    )
    task = task_type(config, World(device=bench.device))
    task.prepare()
    return task, task.build_model().to(bench.device)


def _first_epoch(task: Any) -> list[Share]:
    plan = BatchPlan(task.costs, task.config.batch_size, task.config.seed)
    return [share for (share,) in plan.shares(range(plan.steps_per_epoch))]


def _epoch_rows(
    bench: Bench,
    name: str,
    logged: Sequence[dict[str, Any]],
    against: str,
    baseline: float,
    target: float,
) -> Iterator[Row]:
    seconds = [row["samples"] / row["samples_per_second"] for row in logged]
    yield bench.row(name, {"ours": sum(seconds), against: baseline}, target)
    waited = np.average([row["data_wait_fraction"] for row in logged], weights=seconds)
    yield bench.row(
        f"{name}, data wait", {"ours": 100 * float(waited), "the limit": 3}, 1, unit="%"
    )


def _second_epoch(bench: Bench, step: Callable[..., None], batches: Any) -> float:
    def epoch() -> None:
        for batch in batches:
            step(move(batch, bench.device))

    epoch()
    return bench.seconds({"epoch": epoch}, rounds=1, warm_up=0)["epoch"]


def _vmrnet_sample(task: Any, query: Query) -> dict[str, np.ndarray]:
    (pair,) = task.pairs([query])
    targets = sample_targets(HEADS["centre"], query, len(pair), task.duration(query), task.fps)
    return {
        "embedding": pair.video["embedding"],
        "tap": pair.video["taps"][:, -1],
        "tokens": pair.text["tokens"],
        **targets,
    }


def _check_vmrnet(
    bench: Bench, task: Any, model: Any, plain: Any, batch: dict[str, Tensor]
) -> None:
    ours = partial(
        task.losses, model, move(task.load(_first_epoch(task)[0]), bench.device), "train"
    )
    step_rows.check_losses(
        bench,
        [model, plain],
        ours,
        partial(plain.losses, move(batch, bench.device), task.config.loss),
    )


class _FilePerVideo(torch.utils.data.Dataset):
    def __init__(self, task: Any, folder: Path) -> None:
        self.folder, self.rest = folder, []
        for number, query in enumerate(task.train):
            sample = _vmrnet_sample(task, query)
            np.save(
                folder / f"{number}.npy", np.hstack([sample.pop("embedding"), sample.pop("tap")])
            )
            self.rest.append(sample)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        features = np.load(self.folder / f"{number}.npy")
        return {"embedding": features[:, :512], "tap": features[:, 512:], **self.rest[number]}


def vmrnet_epoch(bench: Bench) -> Iterator[Row]:
    """Charades-STA's lengths, at batch 32. Each side's second epoch counts."""
    lengths = shapes.frame_counts("charades", 2 if bench.tiny else 384)
    data = _write_videos(
        bench.scratch / "charades", "moments", lengths, 5, (32, 32), _sentences([7] * len(lengths))
    )
    run, logged = _train(
        bench,
        "vmrnet",
        "vmrnet_charades_sta",
        data=data,
        backbone=_clip(bench, False),
        epochs=2,
        batch_size=32,
    )
    task, model = _reopen(bench, "vmrnet", run)
    plain, batches = (
        padded_vmrnet.PaddedVMRNet(model),
        [share.batch.tolist() for share in _first_epoch(task)],
    )
    loader = DataLoader(
        _FilePerVideo(task, data), batch_sampler=batches, collate_fn=padded_vmrnet.collate,
        num_workers=4 * bench.on_gpu, persistent_workers=bench.on_gpu,
    )  # fmt: skip
    _check_vmrnet(bench, task, model, plain, next(iter(loader)))
    seconds = _second_epoch(
        bench, stepper(bench, plain, partial(plain.losses, weights=task.config.loss)), loader
    )
    yield from _epoch_rows(
        bench, "VMRNet epoch, charades", logged[1:], "a file a video, padded", seconds, 2
    )


def _qvhighlights(bench: Bench) -> Path:
    lengths = [3] * 2 if bench.tiny else shapes.frame_counts("qvhighlights", 8)
    return _write_videos(
        bench.scratch / f"qv{next(_runs)}",
        "moments",
        lengths,
        0.5,
        (398, 224),
        _sentences([11] * len(lengths)),
    )


def _bare_tower(bench: Bench, model: Any, pixels: Tensor, **options: bool) -> list[Any]:
    """Weights are cast once, and batches are of the size that suits the device."""
    with torch.no_grad():
        parts = pixels.to(bench.device, bench.dtype).split(256 if bench.on_gpu else 64)
        return [model.get_image_features(pixel_values=part, **options) for part in parts]


def _ready_pixels(encoder: Encoder, frames: shards.ShardSet, ids: Sequence[str]) -> Tensor:
    pictures = [images.from_jpeg(jpeg) for id_ in ids for jpeg in stored_jpegs(frames, id_)]
    return encoder.backbone.processor(pictures, return_tensors="pt")["pixel_values"]


def backbone_pass(bench: Bench) -> Iterator[Row]:
    frames = dataset.Dataset(_qvhighlights(bench), "moments").shards
    encoder = Encoder(
        str(_clip(bench, True)), FeatureConfig(precision=bench.precision), bench.device
    )
    model = encoder.backbone.load_model().to(bench.device, bench.dtype)
    pixels = _ready_pixels(encoder, frames, list(frames.entries)).to(bench.device, bench.dtype)

    def ours() -> shards.ShardSet:
        with redirect_stderr(io.StringIO()):
            return FeatureCache(encoder, bench.scratch / f"cache{next(_runs)}", World()).videos(
                frames
            )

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
    options = {"data": data, "backbone": _clip(bench, True), "features.cache": data / "cache"}
    _train(
        bench, "vmrnet", "vmrnet_qvhighlights", epochs=1, data=data, backbone=_clip(bench, False)
    )  # imports
    started = time.perf_counter()
    run, _ = _train(bench, "vmrnet", "vmrnet_qvhighlights", epochs=epochs, **options)
    ours = time.perf_counter() - started

    task, model = _reopen(bench, "vmrnet", run)
    plain, clip = (
        padded_vmrnet.PaddedVMRNet(model),
        task.encoder.backbone.load_model().to(bench.device, bench.dtype),
    )
    queries = [task.train[number] for number in _first_epoch(task)[0].batch]
    pixels = _ready_pixels(task.encoder, task.frames, [query.video for query in queries])
    ids = task.encoder.backbone.tokenize([query.text for query in queries], 32)[0].to(bench.device)
    rest = move(
        padded_vmrnet.collate([_vmrnet_sample(task, query) for query in queries]), bench.device
    )

    def encode() -> dict[str, Tensor]:
        outputs = _bare_tower(bench, clip, pixels, output_hidden_states=True)
        embedding = torch.nn.functional.normalize(
            torch.cat([out.pooler_output for out in outputs]).float()
        )
        tap = torch.cat([out.hidden_states[task.encoder.taps[-1]][:, 0] for out in outputs]).float()
        tap, tokens = (
            torch.layer_norm(t, t.shape[-1:]) for t in (tap, clip.text_model(ids)[0].float())
        )
        by_video = {"embedding": embedding, "tap": tap}
        return (
            rest
            | {name: rows.unflatten(0, (len(ids), -1)) for name, rows in by_video.items()}
            | {"tokens": tokens}
        )

    _check_vmrnet(bench, task, model, plain, {name: rows.cpu() for name, rows in encode().items()})
    step = stepper(bench, plain, partial(plain.losses, weights=task.config.loss))
    against = "the backbone in every step"
    seconds = bench.seconds(
        {against: lambda: [step(encode()) for _ in range(epochs)]}, rounds=1, warm_up=0
    )
    yield bench.row(f"VMRNet run, {epochs} epochs", {"ours": ours, **seconds}, 15)


def icca_epoch(bench: Bench) -> Iterator[Row]:
    """An epoch of the teacher and one of the student, at NUS-WIDE's widths."""
    rng, samples, data = (
        np.random.default_rng(0),
        32 if bench.tiny else 12_288,
        bench.scratch / "pairs",
    )
    features = {
        "image": rng.random((samples, 4096), np.float32),
        "text": rng.random((samples, 1000), np.float32),
    }
    labels = shapes.multi_labels(samples)
    rows = [
        {"image": str(n), "captions": [], "labels": [*map(str, np.flatnonzero(own))]}
        for n, own in enumerate(labels)
    ]
    with redirect_stderr(io.StringIO()):
        stored = shards.write_shards(data / "features", [shards.array_sample("0", features)], 1)
        dataset.finish(data, "pairs", stored, {"train": rows}, sampling=None, rows=samples)
    for batch, target in {16: 0.0}.items() if bench.tiny else {1024: 1.5, 4096: 3.0}.items():
        run, logged = _train(bench, "icca", "icca_nus_wide", data=data, epochs=2, batch_size=batch)
        task, model = _reopen(bench, "icca", run)
        loader = DataLoader(_first_epoch(task), None, collate_fn=task.load)  # type: ignore[arg-type, var-annotated]
        first, seconds = move(next(iter(loader)), bench.device), 0.0
        for phase, plain in (
            ("teacher", partial(dense.teacher_losses, weights=task.config.loss)),
            ("student", dense.student_losses),
        ):
            step_rows.check_losses(
                bench,
                [model],
                partial(task.losses, model, first, phase),
                partial(plain, model, first),
            )
            seconds += _second_epoch(
                bench, stepper(bench, getattr(model, phase), partial(plain, model)), loader
            )
        yield from _epoch_rows(
            bench, f"ICCA epoch, batch {batch}", logged[1::2], "dense graph", seconds, target
        )


def dual_encoding_epoch(bench: Bench) -> Iterator[Row]:
    frames, words = shapes.msrvtt_lengths(8 if bench.tiny else 1024, np.random.default_rng(0))
    texts = _sentences(words, [f"w{number}" for number in range(1200)])
    data = _write_videos(
        bench.scratch / "captions",
        "captions",
        frames[: len(frames) // 2].tolist(),
        2,
        (32, 32),
        texts,
    )
    small = {"model": {"gru": 8, "filters": 8, "latent": 8}} if bench.tiny else {}
    run, logged = _train(
        bench,
        "dual_encoding",
        "dual_encoding_msrvtt",
        data=data,
        backbone=_clip(bench, False),
        epochs=2,
        **small,
    )
    task, model = _reopen(bench, "dual_encoding", run)
    theirs = padded_dual.with_pytorchs_gru(model)

    def plain(batch: Any) -> dict[str, Tensor]:
        return padded_dual.losses(
            theirs, padded_dual.pad(batch.videos), padded_dual.pad(batch.texts), batch
        )

    loader = DataLoader(_first_epoch(task), None, collate_fn=task.load)  # type: ignore[arg-type, var-annotated]
    first = move(next(iter(loader)), bench.device)
    step_rows.check_losses(
        bench, [model, theirs], partial(task.losses, model, first, "train"), partial(plain, first)
    )
    seconds = _second_epoch(bench, stepper(bench, theirs, plain), loader)
    yield from _epoch_rows(
        bench, "Dual Encoding epoch", logged[1:], "padded, broadcast Jaccard", seconds, 1.5
    )

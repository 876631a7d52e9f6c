"""Made-up data at real sizes, and runs of the real trainers on it."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

import crossreel
from benchmarks.measure import Bench
from benchmarks.rows import step_rows
from crossreel.core import shards
from crossreel.core.data import dataset
from crossreel.core.data.batch_plan import BatchPlan
from crossreel.core.data.frame_shards import frame_sample
from crossreel.core.media import images
from crossreel.core.media.sampling import Sampling
from crossreel.core.models.moments import Pair
from crossreel.core.models.vmrnet.paper.heads import CentreHead
from crossreel.core.models.vmrnet.paper.losses import sample_targets
from crossreel.core.runtime import settings
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.compute.world import World
from crossreel.core.types import Query, Share
from crossreel.trainers import generated_videos
from crossreel.trainers.engine import script


def write_videos(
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
        dataset.finish(folder, kind, [stored], {"train": rows}, sampling=asdict(Sampling(fps)))
    return folder


def sentences(
    lengths: Sequence[int] | np.ndarray, words: Sequence[str] = generated_videos.WORDS
) -> list[str]:
    rng = np.random.default_rng(0)
    return [" ".join(words[n] for n in rng.integers(0, len(words), length)) for length in lengths]


def clip(bench: Bench, whole: bool) -> Path:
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


def train(
    bench: Bench, kind: str, recipe: str, **options: Any
) -> tuple[Path, list[dict[str, Any]]]:
    """A real run, and the line that it logged for each epoch."""
    run = bench.new_folder()
    options |= {
        "fps": None,
        "engine": {"precision": bench.precision, "log_every": 10**9},
        "features.precision": bench.precision,
    }
    with redirect_stderr(io.StringIO()):
        crossreel.train(kind, step_rows.CONFIGS / f"{recipe}.yaml", run=run, workers=1, **options)
    return run, [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def reopen(bench: Bench, kind: str, run: Path) -> tuple[Any, Any]:
    """The run's task, and a new model of it."""
    task_type = script.task_type(kind)
    config = settings.build(
        task_type.config_type, [(run, settings.read_yaml(run / "config.yaml"))], ""
    )
    task = task_type(config, World(device=bench.device))
    task.prepare()
    return task, task.build_model().to(bench.device)


def first_epoch(task: Any) -> list[Share]:
    plan = BatchPlan(task.costs, task.config.batch_size, task.config.seed)
    return [share for (share,) in plan.shares(range(plan.steps_per_epoch))]


def vmrnet_sample(task: Any, query: Query) -> dict[str, np.ndarray]:
    (pair,) = map(Pair, task.read_videos([query.video]), task.features.read_queries([query]))
    targets = sample_targets(CentreHead(), query, len(pair), task.duration(query), task.fps)
    return {
        "embedding": pair.video["embedding"],
        "tap": pair.video["taps"][:, -1],
        "tokens": pair.text["tokens"],
        **targets,
    }


def check_vmrnet(bench: Bench, task: Any, model: Any, plain: Any, batch: dict[str, Tensor]) -> None:
    ours = partial(task.losses, model, move(task.load(first_epoch(task)[0]), bench.device), "train")
    step_rows.check_losses(
        bench,
        [model, plain],
        ours,
        partial(plain.losses, move(batch, bench.device), task.config.loss),
    )

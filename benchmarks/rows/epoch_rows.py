"""Whole epochs of the real trainers, loader and DeepSpeed included."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks import shapes
from benchmarks.baselines import dual_encoding as padded_dual
from benchmarks.baselines import icca as dense
from benchmarks.baselines import vmrnet as padded_vmrnet
from benchmarks.measure import Bench, Row, stepper
from benchmarks.rows import step_rows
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
from crossreel.core.data import dataset
from crossreel.core.runtime.compute.transfer import move


def _epochs(bench: Bench) -> int:
    """Each side's first epoch warms up, and the median of the rest counts."""
    return 2 if bench.tiny else 4


def _epoch_rows(
    bench: Bench,
    name: str,
    logged: Sequence[dict[str, Any]],
    against: str,
    baseline: float,
    target: float,
) -> Iterator[Row]:
    shape = -1, _epochs(bench)  # a row for each phase
    seconds = np.reshape([row["samples"] / row["samples_per_second"] for row in logged], shape)
    waits = np.reshape([row["data_wait_fraction"] for row in logged], shape)
    ours = float(np.median(seconds[:, 1:], 1).sum())
    yield bench.row(name, {"ours": ours, against: baseline}, target)
    waited = 100 * float(np.average(waits, weights=seconds))
    yield bench.row(f"{name}, data wait", {"ours": waited, "the limit": 3}, 1, unit="%")


def _plain_epoch(bench: Bench, step: Callable[..., None], batches: Any) -> float:
    def epoch() -> None:
        for batch in batches:
            step(move(batch, bench.device))

    epoch()
    return bench.seconds({"epoch": epoch}, rounds=_epochs(bench) - 1, warm_up=0)["epoch"]


class _FilePerVideo(torch.utils.data.Dataset):
    def __init__(self, task: Any, folder: Path) -> None:
        self.folder, self.rest = folder, []
        for number, query in enumerate(task.train):
            sample = vmrnet_sample(task, query)
            np.save(
                folder / f"{number}.npy", np.hstack([sample.pop("embedding"), sample.pop("tap")])
            )
            self.rest.append(sample)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        features = np.load(self.folder / f"{number}.npy")
        return {"embedding": features[:, :512], "tap": features[:, 512:], **self.rest[number]}


def vmrnet_epoch(bench: Bench) -> Iterator[Row]:
    """Charades-STA's lengths, at batch 32."""
    lengths = shapes.frame_counts("charades", 2 if bench.tiny else 384)
    data = write_videos(
        bench.scratch / "charades", "moments", lengths, 5, (32, 32), sentences([7] * len(lengths))
    )
    run, logged = train(
        bench,
        "vmrnet",
        "vmrnet_charades_sta",
        data=data,
        backbone=clip(bench, False),
        epochs=_epochs(bench),
        batch_size=32,
    )
    task, model = reopen(bench, "vmrnet", run)
    plain, batches = (
        padded_vmrnet.PaddedVMRNet(model),
        [share.batch.tolist() for share in first_epoch(task)],
    )
    loader = DataLoader(
        _FilePerVideo(task, data), batch_sampler=batches, collate_fn=padded_vmrnet.collate,
        num_workers=4 * bench.on_gpu, persistent_workers=bench.on_gpu,
    )  # fmt: skip
    check_vmrnet(bench, task, model, plain, next(iter(loader)))
    seconds = _plain_epoch(
        bench, stepper(bench, plain, partial(plain.losses, weights=task.config.loss)), loader
    )
    yield from _epoch_rows(
        bench, "VMRNet epoch, charades", logged, "a file a video, padded", seconds, 2
    )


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
        dataset.finish(data, "pairs", [stored], {"train": rows}, sampling=None, rows=samples)
    for batch, target in {16: 0.0}.items() if bench.tiny else {1024: 1.5, 4096: 3.0}.items():
        run, logged = train(
            bench, "icca", "icca_nus_wide", data=data, epochs=_epochs(bench), batch_size=batch
        )
        task, model = reopen(bench, "icca", run)
        loader = DataLoader(first_epoch(task), None, collate_fn=task.load)  # type: ignore[arg-type, var-annotated]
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
            seconds += _plain_epoch(
                bench, stepper(bench, getattr(model, phase), partial(plain, model)), loader
            )
        yield from _epoch_rows(
            bench, f"ICCA epoch, batch {batch}", logged, "dense graph", seconds, target
        )


def dual_encoding_epoch(bench: Bench) -> Iterator[Row]:
    frames, words = shapes.msrvtt_lengths(8 if bench.tiny else 1024, np.random.default_rng(0))
    texts = sentences(words, [f"w{number}" for number in range(1200)])
    data = write_videos(
        bench.scratch / "captions",
        "captions",
        frames[: len(frames) // 2].tolist(),
        2,
        (32, 32),
        texts,
    )
    small = {"model": {"gru": 8, "filters": 8, "latent": 8}} if bench.tiny else {}
    run, logged = train(
        bench,
        "dual_encoding",
        "dual_encoding_msrvtt",
        data=data,
        backbone=clip(bench, False),
        epochs=_epochs(bench),
        **small,
    )
    task, model = reopen(bench, "dual_encoding", run)
    theirs = padded_dual.with_pytorchs_gru(model)

    def plain(batch: Any) -> dict[str, Tensor]:
        return padded_dual.losses(
            theirs, padded_dual.pad(batch.videos), padded_dual.pad(batch.texts), batch
        )

    loader = DataLoader(first_epoch(task), None, collate_fn=task.load)  # type: ignore[arg-type, var-annotated]
    first = move(next(iter(loader)), bench.device)
    step_rows.check_losses(
        bench, [model, theirs], partial(task.losses, model, first, "train"), partial(plain, first)
    )
    seconds = _plain_epoch(bench, stepper(bench, theirs, plain), loader)
    yield from _epoch_rows(
        bench, "Dual Encoding epoch", logged, "padded, broadcast Jaccard", seconds, 1.5
    )

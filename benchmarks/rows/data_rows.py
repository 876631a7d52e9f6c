"""Reading and scoring."""

import tracemalloc
from collections.abc import Iterator

import numpy as np

from benchmarks.baselines import metrics as loops
from benchmarks.measure import Bench, Row, Work, require_agreement
from benchmarks.shapes import multi_labels
from crossreel.core import shards
from crossreel.core.metrics.evaluate import score
from crossreel.core.metrics.retrieval import label_precision
from crossreel.core.types import Prediction, Query


def shard_reader(bench: Bench) -> Iterator[Row]:
    """Features of QVHighlights' size, on one core. Ours reads in random order, with checksums."""
    import webdataset

    rng, samples = np.random.default_rng(0), 8 if bench.tiny else 1024
    arrays = {"embedding": rng.normal(size=(75, 512)), "taps": rng.normal(size=(75, 3, 768))}
    made = (
        shards.array_sample(str(n), {k: (a + n).astype(np.float16) for k, a in arrays.items()})
        for n in range(samples)
    )
    stored = shards.write_shards(bench.scratch / "reader", made, 64)
    order = rng.permutation(list(stored.entries)).tolist()

    def ours() -> list[float]:
        return sorted(float(stored.read_arrays([id_])[0]["taps"][-1, -1, -1]) for id_ in order)

    def default() -> list[float]:
        pipeline = webdataset.WebDataset([*map(str, stored.shards)], shardshuffle=False).decode()
        return sorted(float(sample["taps.npy"][-1, -1, -1]) for sample in pipeline)

    require_agreement([ours()], [default()], 0)
    yield bench.race("shard reader", {"ours": ours, "WebDataset's default pipeline": default}, 2)


def evaluate(bench: Bench) -> Iterator[Row]:
    """As many queries, windows and clips as QVHighlights' val split has."""
    rng, queries, predictions = np.random.default_rng(0), [], []
    for qid in range(9 if bench.tiny else 1550):
        edges = 2 * np.sort(
            rng.choice(76, 2 * min(rng.geometric(0.56), 20), replace=False)
        ).reshape(-1, 2)
        rated = {
            clip: rng.integers(0, 5, 3).tolist() for a, b in edges for clip in range(a // 2, b // 2)
        }
        queries.append(Query(qid, "", "", [(a, b) for a, b in edges.tolist()], 150, rated))
        starts = rng.choice(edges[:, 0], 10) + rng.normal(0, 5, 10)
        windows = np.column_stack(
            [starts, starts + rng.uniform(2, 60, 10), np.sort(rng.random(10))[::-1]]
        )
        predictions.append(Prediction(windows.tolist(), rng.random(75).tolist()))
    work: dict[str, Work] = {
        "ours": lambda: score(queries, predictions),
        "per-query loops": lambda: loops.moment_metrics(queries, predictions),
    }
    ours, expected = (run() for run in work.values())
    require_agreement([[ours[name] for name in expected]], [list(expected.values())], 1e-4)
    yield bench.race("evaluate", work, 10)


def mean_average_precision(bench: Bench) -> Iterator[Row]:
    rng, size = np.random.default_rng(0), 50 if bench.tiny else 2000
    labels = multi_labels(size)
    images_, texts = (
        (labels @ rng.normal(size=(21, 1024))) + rng.normal(size=(2, size, 1024)) * 9
    ).astype(np.float32)
    work: dict[str, Work] = {
        "ours": lambda: label_precision(images_, labels, texts, labels).mean_average,
        "cdist and a per-query loop": lambda: loops.mean_average_precision(
            images_, labels, texts, labels
        ),
    }
    ours, expected = (run() for run in work.values())
    require_agreement([ours], [expected], 1e-5)
    yield bench.race(f"mAP, {size} x {size}", work, 10, rounds=3)

    gallery = rng.standard_normal((94 * size, 1024), np.float32)
    gallery_labels = multi_labels(len(gallery), 1)
    tracemalloc.start()
    label_precision(images_, labels, gallery, gallery_labels)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    yield bench.row(
        f"mAP memory, {size} x {len(gallery)}", {"ours": peak, "the limit": 2000}, 1, unit="MB"
    )

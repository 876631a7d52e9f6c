"""ICCA's recipes and ablations on the test split, beside CCA and plain label classifiers.

python -m benchmarks.accuracy.icca_ablations DATA WORK_FOLDER SEEDS [ROW...]
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import crossreel
from benchmarks.rows.step_rows import CONFIGS
from crossreel.core.data.pairs.features import mean_of_each
from crossreel.core.data.pairs.sets import label_matrix
from crossreel.core.metrics.retrieval import label_precision
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.process import tune_for_throughput
from crossreel.trainers.icca import ICCAConfig, PairTask

Embeddings = dict[str, list[Tensor]]
"""For each split, the images' and the texts'."""
_SPLITS = ("train", "val", "test")
_PAPER = {"config": CONFIGS / "icca_mirflickr.yaml"}
_PAPERS_STEPS = 100 * 23_000 // 100
"""Of that recipe on MIRFlickr-25K."""
_COMMON_SPACE = {"model.pair_share": 0, "model.label_share": 0}
_ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    "no labels": {"model.pair_share": 1},
    "no pairs": {"model.pair_share": 0},
    "no teacher": {"model.teacher": False},
    "common space only": _COMMON_SPACE,
    "labels only": {"model.pair_share": 0, "model.teacher": False},
    "paper": _PAPER,
    "paper, tenfold rate": _PAPER | {"optimizer.lr": 1e-4},
    "paper's steps": _PAPER,
    "paper's steps, no teacher": _PAPER | {"model.label_share": 1, "model.teacher": False},
}
_METRICS = {"mR": ".1f", "i2t_mAP": ".3f", "t2i_mAP": ".3f"}


def cca(features: Embeddings) -> Iterator[Embeddings]:
    for ridge in (1e-3, 1e-2, 1e-1, 1, 10):
        whiteners = []
        for rows in features["train"]:
            values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
            whiteners.append(vectors * (values.clamp_min(0) + ridge).rsqrt())
        image, text = (rows @ own for rows, own in zip(features["train"], whiteners, strict=True))
        left, correlations, right = torch.linalg.svd(
            image.T @ text / len(image), full_matrices=False
        )
        for kept in (8, 32):
            maps = [
                (own @ turn * correlations)[:, :kept]
                for own, turn in zip(whiteners, (left, right.T), strict=True)
            ]
            yield {
                split: [F.normalize(r @ m) for r, m in zip(own, maps, strict=True)]
                for split, own in features.items()
            }


def classifiers(features: Embeddings, labels: Tensor, one_label_each: bool) -> Iterator[Embeddings]:
    """Logistic regression on each side, ranked by the inner product of the probabilities."""
    loss_of = F.cross_entropy if one_label_each else F.binary_cross_entropy_with_logits

    def fit(side: int, decay: float) -> dict[str, Tensor]:
        rows = features["train"][side]
        layer = torch.nn.Linear(rows.shape[1], labels.shape[1])
        solver = torch.optim.LBFGS(layer.parameters(), max_iter=150, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            solver.zero_grad()
            loss = (
                loss_of(layer(rows), labels, reduction="sum") / len(rows)
                + decay * layer.weight.square().sum()
            )
            loss.backward()
            return loss

        solver.step(objective)
        logits = {split: layer(own[side]).detach() for split, own in features.items()}
        return {
            split: own.softmax(1) if one_label_each else own.sigmoid()
            for split, own in logits.items()
        }

    images, texts = ([fit(side, decay) for decay in (1e-4, 1e-3, 1e-2, 1e-1)] for side in (0, 1))
    return (
        {split: [image[split], text[split]] for split in features}
        for image in images
        for text in texts
    )


def baselines(task: PairTask) -> dict[str, list[float]]:
    """Both get the default recipe's standardised features, and their settings are chosen on val."""
    standardise, features, labels = task.build_model().student.standardise, {}, {}
    for name in _SPLITS:
        split = task.splits[name]
        texts = mean_of_each(task.features.take("text", split.texts), np.diff(split.starts))
        raw = zip(
            standardise.values(), (task.features.take("image", split.images), texts), strict=True
        )
        features[name] = [scale(own.cpu()) for scale, own in raw]
        labels[name] = label_matrix(split.label_sets, task.label_names)[split.set_of]

    def both_ways(embedded: Embeddings, split: str) -> list[float]:
        def by_inner_product(queries: Tensor, gallery: Tensor) -> float:
            squares = gallery.square().sum(1, keepdim=True)  # equal lengths make cosine rank so
            level = torch.cat([gallery, (squares.max() - squares).sqrt()], 1).numpy()
            return label_precision(
                F.pad(queries, (0, 1)).numpy(), labels[split], level, labels[split]
            ).mean_average

        return [by_inner_product(*embedded[split]), by_inner_product(*embedded[split][::-1])]

    targets = torch.from_numpy(labels["train"]).float()
    candidates = {
        "CCA": cca(features),
        "label classifiers": classifiers(features, targets, task.widths.one_label_each),
    }
    return {
        name: both_ways(max(own, key=lambda e: sum(both_ways(e, "val"))), "test")
        for name, own in candidates.items()
    }


def main(data: str, work: str, seeds: str, *names: str) -> None:
    tune_for_throughput()
    task = PairTask(ICCAConfig(data=data), World())
    task.prepare()
    if not names or "baselines" in names:
        for name, (by_image, by_text) in baselines(task).items():
            print(f"| {name} | | {by_image:.3f} | {by_text:.3f} |", flush=True)
    for name in [name for name in _ROWS if name in (names or _ROWS)]:
        options: dict[str, Any] = _ROWS[name] | {"backbone": task.config.backbone}
        results = []
        if "steps" in name:
            options["epochs"] = math.ceil(_PAPERS_STEPS / math.ceil(len(task.costs) / 100))
        for seed in range(int(seeds)):
            run = Path(work) / f"{name} {seed}"
            if not (run / "results.json").exists():
                crossreel.train("icca", data=data, run=run, seed=seed, **options)
            results.append(json.loads((run / "results.json").read_text())["test"])
        cells = []
        for metric, form in _METRICS.items():
            own = [metrics[metric] for metrics in results]
            spread = f" ± {np.std(own, ddof=1):{form}}" if len(own) > 1 else ""
            cells.append(f"{np.mean(own):{form}}{spread}")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

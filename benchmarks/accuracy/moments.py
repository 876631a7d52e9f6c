"""The moment tables of docs/results.md, on any prepared data.

python -m benchmarks.accuracy.moments DATA BACKBONE WORK_FOLDER [ROW...] [--seeds 0 1 2]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import mannwhitneyu

import crossreel
from benchmarks.rows.step_rows import CONFIGS
from crossreel.core.data.dataset import Dataset
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.models.moments import MomentModel, Pair
from crossreel.core.models.vmrnet.zero_shot import ZeroShot
from crossreel.core.runtime.compute.world import World
from crossreel.trainers.vmrnet import VMRNetConfig, VMRNetTask
from examples.moment_detr import MomentDETRTask

_ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-prompt": {"model.prompt": "none"},
    "no-vtemo": {"model.vtemo_layers": 0},
    "one-member": {"model.members": 1},
    "blind": {"epochs": 6},
    "paper": {"config": CONFIGS / "vmrnet_charades_sta.yaml"},
    "example": {},
}
_MATCHED_VIDEOS = 25


def blinded(data: Path, folder: Path) -> Path:
    """The same queries and durations, with every frame alike."""
    seen, files = Dataset(data, "moments"), folder / "features"
    if not (folder / "data").exists():
        files.mkdir(parents=True, exist_ok=True)
        names = {query.video for split in seen.splits for query in seen.queries(split)}
        for name in names & set(seen.videos):
            np.save(files / f"{name}.npy", np.ones((seen.videos[name]["frames"], 8), np.float32))
        splits = {split: data / f"{split}.jsonl" for split in seen.splits}
        crossreel.prepare("moments", features=files, fps=seen.fps, out=folder / "data", **splits)
    return folder / "data"


def match_figures(task: VMRNetTask, model: MomentModel) -> str:
    """Each query of some val videos is asked of each of them. Does the first hit's `match` tell
    its own video? The calibration error is the mean gap over ten even bins."""
    names = sorted({query.video for query in task.queries["val"]})[:_MATCHED_VIDEOS]
    queries = [query for query in task.queries["val"] if query.video in names]
    texts = task.features.read_queries(queries)
    pairs = (
        (Pair(video, text), task.data.videos[name]["duration"])
        for name, video in zip(names, task.read_videos(names), strict=True)
        for text in texts
    )
    found = MomentPredictor(model, task.fps, torch.device("cpu")).predict(pairs, top=1)
    match = np.array([prediction.match[0] for prediction in found])
    is_own = np.array([query.video == name for name in names for query in queries])
    auroc = mannwhitneyu(match[is_own], match[~is_own]).statistic / is_own.sum() / (~is_own).sum()
    error = np.abs(np.bincount((10 * match).astype(int), match - is_own)).sum() / len(match)
    return f"AUROC {auroc:.3f}, calibration error {error:.3f}"


def zero_shot_and_match(data: Path, backbone: str, trained: list[Path]) -> None:
    """Zero-shot on all the splits together, and `match` for zero-shot and for each run."""
    task = VMRNetTask(VMRNetConfig(data=str(data), backbone=backbone), World())
    task.open(task.data.splits)
    task.queries["all"] = [query for own in task.queries.values() for query in own]
    zero_shot = ZeroShot(task.common_bank, task.fps)
    metrics = task.outcome(zero_shot, "all").metrics
    print(f"Zero-shot, all {len(task.queries['all'])} queries:", task.summary(metrics))
    print("match, zero-shot:", match_figures(task, zero_shot))
    for run in trained:
        print(f"match, {run.name}:", match_figures(task, crossreel.load_model(run)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("backbone")
    parser.add_argument("work", type=Path)
    parser.add_argument("rows", nargs="*", default=list(_ROWS), help=", ".join(_ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, help="In place of each row's own.")
    given = parser.parse_args()
    for row in given.rows:
        data = blinded(given.data, given.work / "blinded") if row == "blind" else given.data
        settings = _ROWS[row] | ({"epochs": given.epochs} if given.epochs else {})
        settings["fps"] = Dataset(data, "moments").fps  # the paper's file asks for its own
        kind, run = MomentDETRTask if row == "example" else VMRNetTask, given.work / row
        crossreel.train(
            kind, data=data, backbone=given.backbone, run=run, seeds=given.seeds, **settings
        )
        print(row, crossreel.compare(run, format="markdown"), sep="\n", flush=True)
        if row == "default":
            zero_shot_and_match(given.data, given.backbone, sorted(run.glob("seed-*")))


if __name__ == "__main__":
    main()

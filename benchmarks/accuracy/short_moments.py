"""VMRNet's recipes and ablations on generated videos whose moments are QVHighlights' own.

python -m benchmarks.accuracy.short_moments highlight_train_release.jsonl WORK_FOLDER [ROW...]
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import crossreel
from benchmarks.step_rows import CONFIGS
from crossreel.core.formats.annotations import read_queries
from crossreel.trainers import generated_videos
from crossreel.trainers.vmrnet import MomentTask

_VIDEOS = {"train": 500, "val": 100, "test": 200}
_QUERIES_A_VIDEO = 3
_COLUMNS = ["full-R1@0.5", "full-R1@0.7", "full-mAP", "short-mAP", "middle-mAP", "long-mAP"]
_ROWS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {"config": CONFIGS / "vmrnet_qvhighlights.yaml"},
    "no prompt": {"model.prompt": "none"},
    **{f"VTEMo {layers}": {"model.vtemo_layers": layers} for layers in (0, 2, 3)},
}


def generate(annotations: Path, folder: Path) -> None:
    """Each video gets the windows of three real queries, each as a ball of its own colour."""
    rng = np.random.default_rng(0)
    real = [query.windows for query in read_queries(annotations) if query.duration == 150]
    order = iter(rng.permutation(len(real)))

    def scene() -> tuple[list[generated_videos.Event], float]:
        windows = [real[next(order)] for _ in range(_QUERIES_A_VIDEO)]
        # No twins: a moment of two seconds is one frame, which shows no direction.
        return generated_videos.pick_events([[], *windows], rng)[1:], 150

    splits = generated_videos.write_scenes(folder, _VIDEOS, scene, rng)
    generated_videos.write_backbone(folder / "backbone")
    crossreel.prepare("moments", videos=folder / "videos", out=folder / "data", **splits)


def main(annotations: str, work: str, *names: str) -> None:
    folder = Path(work)
    if not (folder / "data").exists():
        generate(Path(annotations), folder)
    common = {
        "data": folder / "data",
        "backbone": folder / "backbone",
        "model": MomentTask.demo_settings["model"],
    }
    for name in names or _ROWS:
        if not (folder / name / "results.json").exists():
            crossreel.train("vmrnet", run=folder / name, **common, **_ROWS[name])
        metrics = json.loads((folder / name / "results.json").read_text())["test"]
        print(
            f"| {name} |",
            " | ".join(f"{metrics[f'MR-{key}']:.1f}" for key in _COLUMNS),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The files of a run that are read without PyTorch."""

import json
from contextlib import suppress
from typing import Any

from crossreel.core.runtime import storage
from crossreel.core.runtime.storage import Location

CONFIG, RECORD, RESULTS, LOG = "config.yaml", "run.json", "results.json", "metrics.jsonl"
REPORT, SEEDS = "report.html", "seeds.json"
RESULTS_VERSION = 2
RUN = storage.Format("crossreel run", 2, "Choose another --run.")
GROUP = storage.Format("crossreel seeds", 1, "Choose another --run.")


def read_log(run: Location) -> list[dict[str, Any]]:
    rows = []
    if storage.exists(run / LOG):
        for line in storage.read_bytes(run / LOG).splitlines():
            with suppress(ValueError):  # a kill can cut the last line
                rows.append(json.loads(line))
    return rows


def seed_folder(group: Location, seed: int) -> Location:
    return group / f"seed-{seed}"


def seeds_in(folder: Location) -> list[int]:
    """None unless the folder was made with --seeds."""
    return GROUP.read(folder / SEEDS)["seeds"] if storage.exists(folder / SEEDS) else []

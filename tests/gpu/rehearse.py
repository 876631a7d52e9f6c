"""Run the trainers and commands on the pretend GPU: rehearse.py LIBRARY SOURCES OUT [SCENE...]

Each scene leaves OUT/SCENE.json, with what it returned or its traceback.
"""

import ctypes
import sys

LIBRARY = ctypes.PyDLL(sys.argv[1])

# ruff: noqa: E402
import json
import multiprocessing
import os
import shutil
import traceback
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from tests.gpu import pretend

pretend.install(LIBRARY)

import crossreel
from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig
from crossreel.trainers.engine.deepspeed_engine import Engine, _import_deepspeed
from tests.cluster.processes import free_port
from tests.helpers import ROOT, TINY

SOURCES, OUT = map(Path, sys.argv[2:4])
BF16 = {"engine.precision": "auto", "features.precision": "auto", "epochs": 1}


def train(kind, run, options, config=None):
    places = {"data": SOURCES / kind, "backbone": SOURCES / "backbone", "run": OUT / run}
    if "TORCHELASTIC_RUN_ID" in os.environ:
        os.environ["MASTER_PORT"] = str(PORTS.pop())
    return crossreel.train(kind, config, **places | options)


def the_pretence():
    """What it refuses, and what it notes."""
    ones, refused = torch.ones(2, 2, device="cuda"), []

    def mistakes(world, stop):
        for mistake in (ones.add, torch.distributed.all_reduce):
            try:
                mistake(torch.ones(2))
            except RuntimeError as error:
                refused.append(str(error))
        with pretend.counting() as counts, torch.autocast("cuda", torch.bfloat16):
            ones.sum().item(), ones[ones > 0], torch.tensor([1.0], device="cuda"), ones.tolist()
            torch.distributed.all_reduce(ones.T.T)
            types = [str(tensor.dtype) for tensor in (ones @ ones, (ones @ ones).softmax(0))]
        return {"refused": refused, "counts": by_kind(counts), "types": types}

    return launch(mistakes, 1, ClusterConfig())


def by_kind(counts):
    kinds = {"launch": {}, "wait": {}, "collective": {}}
    for (kind, name), times in counts.most_common():
        kinds[kind][name] = times
    return kinds


def count(kind, run, config=None):
    """For each phase of a recipe, all from the start of one step to the next one's."""
    step, before = Engine.step, defaultdict(list)

    def noted(engine, *arguments):
        before[engine].append(counts.copy())
        return step(engine, *arguments)

    with pretend.counting() as counts, patch.object(Engine, "step", noted):
        train(kind, run, {"epochs": 1, "batch_size": 10, "fps": 1}, config)
    return [by_kind(steps[2] - steps[1]) for steps in before.values()]


def without_triton(kind):
    with patch.dict(os.environ, CROSSREEL_KERNELS="torch"):
        train(kind, f"torch-{kind}", TINY[kind])


def resume():
    shutil.copytree(OUT / "fp32-vmrnet", OUT / "resumed")
    return crossreel.train("vmrnet", run=OUT / "resumed", resume=True, epochs=3)


def commands():
    videos = OUT / "two videos"
    videos.mkdir()
    first, _ = (shutil.copy(path, videos) for path in sorted((SOURCES / "videos").iterdir())[:2])
    zero_shot, vmrnet = {"backbone": SOURCES / "backbone"}, OUT / "fp32-vmrnet"
    hits = [crossreel.find(first, "red ball", **how) for how in (zero_shot, {"model": vmrnet})]
    for number, (folder, how) in enumerate(
        [
            (videos, zero_shot),
            (videos, {"model": OUT / "fp32-dual_encoding", "moments": vmrnet}),
            (SOURCES / "images", {"model": OUT / "fp32-icca"}),
        ]
    ):
        crossreel.index(folder, out=OUT / f"index{number}", **how)
        hits.append(crossreel.search(OUT / f"index{number}", "red ball"))
    return [len(found) for found in hits]


def doctor():
    return {check.name: check.ok for check in crossreel.doctor()}


def variant(run, **changes):
    options = {key.replace("__", "."): value for key, value in changes.items()}
    return partial(train, "vmrnet", run, TINY["vmrnet"] | BF16 | options)


ALONE = {
    "pretence": the_pretence,
    **{f"fp32-{kind}": partial(train, kind, f"fp32-{kind}", TINY[kind]) for kind in TINY},
    **{f"torch-{kind}": partial(without_triton, kind) for kind in TINY},
    **{f"count-1-{kind}": partial(count, kind, f"count-1-{kind}") for kind in TINY},
    "resume": resume,
    "count-paper": partial(count, "vmrnet", "paper", ROOT / "configs/vmrnet_qvhighlights.yaml"),
    "from-disk": variant("from-disk", engine__accumulation=2, engine__resident_gigabytes=0),
    "stream": variant("stream", stream=True),
    "tuning": variant("tuning", tune="lora", tune_layers=1, engine__pass_size=20, batch_size=20),
    "commands": commands,
    "doctor": doctor,
}
TWO_WORKERS = {
    **{f"count-2-{kind}": partial(count, kind, f"count-2-{kind}") for kind in TINY},
    **{
        f"zero-{kind}": partial(train, kind, f"zero-{kind}", TINY[kind] | {"engine.zero": stage})
        for stage, kind in enumerate(TINY, 1)
    },
}
PORTS = [free_port() for _ in TWO_WORKERS]


def play(scenes, rank=None):
    if rank is not None:
        place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1"}
        os.environ |= {"TORCHELASTIC_RUN_ID": "rehearsal"} | {k: str(v) for k, v in place.items()}
    for name, scene in scenes.items():
        if name in sys.argv[4:] or not sys.argv[4:]:
            try:
                outcome = {"result": scene()}
            except Exception:
                outcome = {"error": traceback.format_exc()}
            if not rank or "error" in outcome:
                (OUT / f"{name}.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    from transformers import CLIPModel  # noqa: F401 (imported once, for all three processes)

    _import_deepspeed(pretend.GPU)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=play, args=(TWO_WORKERS, rank)) for rank in range(2)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    play(ALONE)

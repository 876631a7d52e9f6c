import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from benchmarks import measure
from benchmarks.measure import Disagreement, require_agreement
from tests.helpers import ROOT


def run(*names, prelude="pass"):
    program = f"import runpy, sys; {prelude}; runpy.run_module('benchmarks', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", program, *names, "--tiny", "--json"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return {row["name"] for row in json.loads(done.stdout)}


def test_gpu_rows_run_without_the_packages_of_a_cluster():
    absent = "sys.modules.update(dict.fromkeys(['ray', 'deepspeed', 'av', 'webdataset']))"
    names = run(
        "prompt_attention",
        "gcn",
        "jaccard",
        "gru",
        "vmrnet_step",
        "icca_step",
        "dual_encoding_step",
        "vmrnet_utilisation",
        prelude=absent,
    )
    assert "VMRNet step, charades, both compiled" in names


def test_cpu_rows_run_and_agree_with_their_baselines(tmp_path):
    chart = "--chart", tmp_path / "chart.png"
    runs = ["vmrnet_epoch", "icca_epoch", "dual_encoding_epoch", "backbone_pass"]
    assert "shard reader" in run(
        *runs, "pixels", "shard_reader", "evaluate", "mean_average_precision", "search", *chart
    )
    assert Image.open(chart[1]).width == 800


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg, as the baseline")
def test_prepare_agrees_with_an_ffmpeg_pipe():
    assert "prepare, one video" in run("prepare")


def test_a_row_is_against_the_fastest_baseline_and_above_one_when_ours_wins(tmp_path, monkeypatch):
    now, costs = [0.0], {"ours": 2, "slow": 20, "fast": 6}
    monkeypatch.setattr(measure.time, "perf_counter", lambda: now[0])
    work = {
        name: lambda cost=cost: now.__setitem__(0, now[0] + cost) for name, cost in costs.items()
    }
    row = measure.Bench(torch.device("cpu"), False, False, tmp_path, None).race("row", work)
    assert (row.against, row.ours, row.baseline, row.ratio) == ("fast", 2, 6, 3)


def test_a_disagreement_gives_no_speed():
    for wrong in ([1.0, 2.1], [1.0, float("nan")]):
        with pytest.raises(Disagreement):
            require_agreement([wrong], [[1.0, 2.0]], 1e-2)

"""Every trainer and command on the pretend GPU, in one process. This shows nothing about speed."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ROOT, TINY, assert_same_weights, one_thread

MOST_LAUNCHES = {"vmrnet": 700, "dual_encoding": 450, "icca": 300}
MOST_COLLECTIVES = 6


@pytest.fixture(scope="module")
def out(sources, tmp_path_factory):
    if torch.backends.cuda.is_built() or sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("needs Linux, a CPU build of PyTorch and a C++ compiler")
    folder, torch_at = tmp_path_factory.mktemp("rehearsal"), Path(torch.__file__).parent
    compiler = ["c++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_name("pretend.cpp")]
    paths = [f"-I{torch_at}/include", f"-L{torch_at}/lib", f"-Wl,-rpath,{torch_at}/lib"]
    library = folder / "pretend.so"
    subprocess.run([*compiler, *paths, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    subprocess.run(
        [sys.executable, "-m", "tests.gpu.rehearse", library, sources, folder],
        cwd=ROOT,
        env=one_thread() | {"CROSSREEL_CACHE": str(folder / "cache")},
        check=True,
        timeout=900,
    )
    return folder


def scene(out, name):
    outcome = json.loads((out / f"{name}.json").read_text())
    assert "error" not in outcome, outcome["error"]
    return outcome["result"]


def test_the_pretence_refuses_and_notes_what_a_gpu_would(out):
    seen = scene(out, "pretence")
    assert "same device" in seen["refused"][0] and "CPU tensor" in seen["refused"][1]
    assert seen["types"] == ["torch.bfloat16", "torch.float32"]  # CUDA's rule for a softmax
    assert seen["counts"]["wait"] == {"_to_copy": 2, "_local_scalar_dense": 1, "index": 1}
    assert seen["counts"]["collective"] == {"allreduce": 1}
    assert seen["counts"]["launch"]["mm"] == 2


@pytest.mark.parametrize("way", ["fp32", "torch", "zero"])
@pytest.mark.parametrize("kind", TINY)
def test_triton_its_fallback_and_two_workers_under_zero_train_as_a_cpu_does(
    out, trained, kind, way
):
    scene(out, f"{way}-{kind}")
    assert_same_weights(out / f"{way}-{kind}", trained(kind))


@pytest.mark.parametrize("name", ["resume", "from-disk", "stream", "tuning"])
def test_other_ways_to_train(out, name):
    assert scene(out, name)["val"]


def test_commands(out):
    assert all(scene(out, "commands"))
    checks = scene(out, "doctor")
    assert all(checks.values()) and "gru in triton, bfloat16" in checks


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("kind", TINY)
def test_a_default_step_makes_few_launches_and_never_waits(out, kind, workers):
    for phase in scene(out, f"count-{workers}-{kind}"):
        assert not phase["wait"]
        assert 0 < sum(phase["launch"].values()) <= MOST_LAUNCHES[kind], phase["launch"]
        assert sum(phase["collective"].values()) <= MOST_COLLECTIVES * (workers - 1)


def test_the_papers_vmrnet_never_waits_either(out):
    assert not scene(out, "count-paper")[0]["wait"]

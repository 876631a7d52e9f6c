import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[2]
SHARED_MEMORY_BYTES = 99 * 1024  # the least that any GPU from sm_80 on gives a block
# Triton 3.7, which PyTorch 2.13's CUDA build brings, spills a few registers in two kernels.
SPILLED_BYTES = 0 if Version(metadata.version("triton")) >= Version("3.9") else 32


@pytest.fixture(scope="module")
def reports():
    def report(architecture):
        command = [sys.executable, "-m", "tests.kernels.compile_report", str(architecture)]
        environment = {**os.environ, "TRITON_INTERPRET": "0"}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return architecture, [json.loads(line) for line in done.stdout.splitlines()]

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(report, [80, 90]))


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_launch_configuration_fits_and_uses_tensor_cores(reports, architecture):
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/*/in_triton.py"))
    compiled = {kernel["name"].split()[0] for kernel in reports[architecture]}
    assert compiled == set(re.findall(r"def (\w+_kernel)", sources))
    assert any(kernel["suits_wgmma"] for kernel in reports[architecture])
    for kernel in reports[architecture]:
        assert kernel["shared"] <= SHARED_MEMORY_BYTES, kernel
        assert kernel["spilled"] <= SPILLED_BYTES, kernel
        if kernel["multiplies"]:
            assert kernel["mma"] or kernel["wgmma"], kernel
            assert kernel["wgmma"] or not (architecture == 90 and kernel["suits_wgmma"]), kernel


def test_kernels_folder_does_not_hide_the_package_that_transformers_imports():
    command = [sys.executable, "-c", "from transformers import CLIPModel"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not (ROOT / "kernels/__init__.py").exists()
    assert not (ROOT / "tests/kernels/__init__.py").exists()

"""Two workers without a cluster, and the cluster files."""

import json
import re
import shlex
import shutil
import subprocess
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import pytest
import yaml

import crossreel
from crossreel.core.data.dataset import Dataset
from crossreel.core.runtime import settings
from crossreel.trainers.engine import script
from tests.helpers import BIN, ROOT, assert_same_weights, flags, logged, one_thread


def test_torchrun_on_one_shard_and_fewer_samples_than_workers(tiny, sources, tmp_path):
    (tmp_path / "one.txt").write_text("train000 1 5##red ball")
    crossreel.prepare_moments(
        videos=sources / "videos",
        train=tmp_path / "one.txt",
        val=tmp_path / "one.txt",
        out=tmp_path / "data",
        fps=1,
    )
    assert len(Dataset(tmp_path / "data", "moments").shards.shards) == 1
    options = tiny(
        "vmrnet",
        tmp_path / "two",
        data=tmp_path / "data",
        features__cache=tmp_path / "cache",
        engine__zero=2,
    )
    torchrun = [
        BIN / "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29617",
    ]
    environment = one_thread() | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(
        [*torchrun, "--", ROOT / "trainers/vmrnet.py", *flags(options)],
        env=environment,
        check=True,
        timeout=300,
    )
    crossreel.train("vmrnet", **options | {"run": tmp_path / "one"})
    assert logged(tmp_path / "two")[0]["workers"] == 2
    assert_same_weights(tmp_path / "two", tmp_path / "one")


@pytest.mark.parametrize("workers", [1, 2])
def test_a_local_run_contacts_no_outside_address(tiny, trained, tmp_path, workers):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    (tmp_path / "home").mkdir()
    environment = {
        name: value
        for name, value in one_thread().items()
        if not name.startswith(("RAY_", "GLOO_"))
    }
    environment |= {"HOME": str(tmp_path / "home"), "CUDA_VISIBLE_DEVICES": ""}
    trace = [
        "strace",
        "--follow-forks",
        "--seccomp-bpf",
        "--trace=connect,sendto,execve",
        "-o",
        tmp_path / "calls",
    ]
    train = [
        BIN / "crossreel",
        "train",
        "vmrnet",
        *flags(tiny("vmrnet", tmp_path / "run", workers=workers)),
    ]
    subprocess.run([*trace, *train], env=environment, check=True, timeout=400)
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls))
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert ("raylet" in calls) == (workers > 1)
    assert_same_weights(tmp_path / "run", trained("vmrnet"))


def assert_parses(job):
    words = shlex.split(job)
    kind, start = "vmrnet", words.index("--data")
    assert " ".join(words[:start]) in (
        "python trainers/vmrnet.py",
        "python -m crossreel train vmrnet",
    )
    config = settings.build(
        script.task_type(kind).config_type, [("job", script.parse_flags(kind, words[start:]))], ""
    )
    assert config.workers is None  # so the job takes every GPU
    return config


@pytest.mark.parametrize("name", ["one_machine", "on_premises", "aws", "gcp"])
def test_launcher_files(name):
    from ray.scripts.scripts import start

    cluster = yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text())
    jsonschema.validate(
        cluster, json.loads((resources.files("ray") / "autoscaler/ray-schema.json").read_text())
    )
    assert cluster["auth_mode"] == "token"
    assert any(
        "pip install" in line and "crossreel-source" in line for line in cluster["setup_commands"]
    )
    assert assert_parses(cluster["metadata"]["job"]).run.startswith(cluster["metadata"]["storage"])
    for line in (cluster["head_start_ray_commands"][-1], cluster["worker_start_ray_commands"][-1]):
        assert start.make_context("start", shlex.split(line.partition("ray start")[2])).params


def test_kuberay_file():
    job = yaml.safe_load((ROOT / "cluster" / "kuberay.yaml").read_text())
    jsonschema.validate(
        job, yaml.safe_load(Path(__file__).with_name("rayjob_schema.yaml").read_text())
    )
    assert assert_parses(job["spec"]["entrypoint"]).run.startswith("/shared/")
    assert (
        f"crossreel-{metadata.version('crossreel')}-"
        in yaml.safe_load(job["spec"]["runtimeEnvYAML"])["pip"][0]
    )

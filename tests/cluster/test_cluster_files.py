"""The image and the cluster files, as far as they can run with no cloud and no Docker engine."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from crossreel.core.runtime import settings
from crossreel.trainers.engine import script
from crossreel.trainers.engine.task import task_type
from tests.helpers import ROOT

DOCKERFILE = (ROOT / "cluster/nodes/Dockerfile").read_text().replace("\\\n", "")


def instructions(word):
    return re.findall(rf"^{word} (.*)", DOCKERFILE, re.MULTILINE)


def test_the_images_install_works_in_a_fresh_environment(tmp_path):
    """With no network, this environment's packages stand in for the registry."""
    for *sources, target in map(str.split, instructions("COPY")):
        for source in sources:
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, tmp_path / target, symlinks=True)
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    (install,) = (line for line in instructions("RUN") if "pip install" in line)
    make, _, install = install.partition("&&")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}
    subprocess.run(make, shell=True, cwd=tmp_path, env=variables, check=True)
    (packages,) = tmp_path.glob(".venv/lib/*/site-packages")
    for old in packages.glob("*setuptools*"):  # Python 3.11 brings one that cannot build this
        shutil.rmtree(old)
    (packages / "registry.pth").write_text(site.getsitepackages()[0])
    variables |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PACKAGES": ".[s3,serve]"}
    subprocess.run(install, shell=True, cwd=tmp_path, env=variables, check=True)
    subprocess.run([tmp_path / ".venv/bin/crossreel", "--help"], cwd="/", env=variables, check=True)
    assert (packages / "crossreel/kernels/gcn/in_triton.py").exists()
    assert {"gcc", "python3-dev", "rsync"} <= set(instructions("RUN")[0].split())  # at run time
    assert "RAY_JOB_STOP_WAIT_TIME_S=120" in instructions("ENV")


def test_the_pins_meet_every_floor():
    lines = (ROOT / "cluster/nodes/constraints.txt").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(.*)", lines, re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    stores = [*map(Requirement, extras["s3"] + extras["gcs"])]
    for wanted in [*map(Requirement, project["dependencies"]), *stores]:
        assert wanted.name not in pins or pins[wanted.name] in wanted.specifier
    assert all(store.specifier and store.name in pins for store in stores)
    assert {"torch", "ray", "deepspeed", "transformers"} <= set(pins)
    assert pins["boto3"] == pins["botocore"]


@pytest.mark.parametrize("name", ["one_machine", "on_premises", "aws", "gcp"])
def test_launcher_files(name, tmp_path):
    """Ray fills in its defaults, and a shell runs all that a node would. The programs that it
    calls only note their arguments, which Ray's own parser then reads."""
    from ray.autoscaler._private.util import prepare_config, validate_config
    from ray.scripts.scripts import start

    cluster = prepare_config(yaml.safe_load((ROOT / "cluster" / f"{name}.yaml").read_text()))
    validate_config(cluster)
    assert cluster["auth_mode"] == "token" and "crossreel" in cluster["docker"]["image"]
    for program in ("ray", "docker", "aws", "gcloud"):
        (tmp_path / program).write_text(f'#!/bin/sh\necho {program} "$@" >> "$HOME/calls"\n')
        (tmp_path / program).chmod(0o755)
    (tmp_path / "set_nccl_env.sh").touch()
    variables = {"PATH": str(tmp_path), "HOME": str(tmp_path), "RAY_HEAD_IP": "10.0.0.1"}
    for key in (key for key in cluster if key.endswith("_commands")):
        for line in cluster[key]:  # so a `pip install` over the image fails
            line = line.replace("/usr/local/gib/scripts", str(tmp_path))
            subprocess.run(["/bin/bash", "-ec", line], env=variables, check=True)

    calls = (tmp_path / "calls").read_text()
    head, worker = (
        start.make_context("start", arguments.split()).params
        for arguments in re.findall("ray start (.*)", calls)
    )
    assert head["head"] and head["disable_usage_stats"] and head["autoscaling_config"]
    assert worker["address"] == f"10.0.0.1:{head['port']}"
    if name in ("aws", "gcp"):  # which log in to the image's registry
        assert cluster["docker"]["image"].partition("/")[0] in calls


def test_the_aws_head_may_start_nodes_with_its_own_role():
    cluster = yaml.safe_load((ROOT / "cluster/aws.yaml").read_text())
    role = cluster["available_node_types"]["worker"]["node_config"]["IamInstanceProfile"]["Name"]
    rules = json.loads((ROOT / "cluster/nodes/aws_policy.json").read_text())["Statement"]
    allowed = {action: rule["Resource"] for rule in rules for action in rule["Action"]}
    assert allowed["iam:PassRole"].endswith(f"role/{role}") and "ec2:RunInstances" in allowed


def test_kuberay_file():
    job = yaml.safe_load((ROOT / "cluster" / "kuberay.yaml").read_text())
    schema = yaml.safe_load(Path(__file__).with_name("rayjob_schema.yaml").read_text())
    jsonschema.validate(job, schema)
    _, _, kind, *flags = shlex.split(job["spec"]["entrypoint"])
    layers = [("job", script.parse_flags(kind, flags))]
    config = settings.build(task_type(kind).config_type, layers, "")
    assert config.workers is None  # so the job takes every GPU
    assert config.run.startswith("/shared/")
    ray = job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"\nray=={ray}\n" in (ROOT / "cluster/nodes/constraints.txt").read_text()


def make(*arguments, **variables):
    outer = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    command = ["make", "--directory", *map(str, arguments)]
    return subprocess.run(command, env=outer | variables, capture_output=True, text=True)


def test_make_refuses_an_old_python_before_it_downloads(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py", "cluster/nodes/constraints.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 10, 12)")
    done = make(tmp_path, f"PYTHON={sys.executable}", PYTHONPATH=str(tmp_path))
    assert done.returncode and "needs Python 3.11" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_gpu_report_at_tiny_sizes(tmp_path):
    (tmp_path / "pytest.py").write_text("import a_missing_package")
    options = f"--tiny --out {tmp_path}/report.md kernel_tests jaccard"
    done = make(
        ROOT,
        "gpu-report",
        f"REPORT={options}",
        f"PYTHON={sys.executable}",
        PYTHONPATH=str(tmp_path),
    )
    assert done.returncode == 0, done.stderr
    report = (tmp_path / "report.md").read_text()
    assert "| kernel_tests | skipped: needs a_missing_package |" in report
    assert "| jaccard | passed |" in report and "Jaccard, 9 x 7 x 512" in report


def test_gpu_reports_trainers_are_given_options_that_they_take():
    from benchmarks.gpu_report import _checks

    trainers = [own[3:] for own in _checks("runs", False).values() if "train" in own]
    for kind, *flags in trainers:
        settings.build(task_type(kind).config_type, [("", script.parse_flags(kind, flags))], "")
    assert len(trainers) == 7

"""Workers without a Ray cluster, and what is done when they fail."""

import re
import shutil
import subprocess
from contextlib import closing

import pytest
import torch
from ray.train import ControllerError, WorkerGroupError
from ray.train.v2._internal import exceptions as rays

import crossreel
from crossreel import UserError
from crossreel.cluster.meeting import LostPeer
from crossreel.cluster.on_ray.ray_train import Failures
from crossreel.core.data.dataset import Dataset
from tests.cluster.hosts import Network, without_named_interfaces
from tests.cluster.processes import finish, kill_tree
from tests.helpers import (
    BIN,
    ROOT,
    assert_same_weights,
    flags,
    has_checkpoint,
    logged,
    one_thread,
    wait_until,
)


@pytest.fixture
def network(tmp_path):
    with closing(Network(tmp_path)) as made:
        yield made


def test_torchrun_on_two_hosts_until_their_link_is_cut(network, tiny, sources, tmp_path):
    """With one shard, and fewer samples than workers."""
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
        optimizer__schedule="constant",
    )
    endless = {"epochs": 9999, "checkpoint.every_steps": 2, "checkpoint.keep": 9999}
    script = [ROOT / "trainers/vmrnet.py", *flags(options | endless), "--cluster.silence_seconds=3"]
    # On the head itself, its name resolves to 127.0.1.1.
    torchrun = [BIN / "torchrun", "--nnodes=2", "--master-addr=node1"]
    nodes = [
        subprocess.Popen(
            [*host.prefix, *torchrun, f"--node-rank={rank}", "--", *script],
            env=without_named_interfaces(one_thread()) | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, host in enumerate([network.head, network.add_host()])
    ]
    try:
        wait_until(lambda: has_checkpoint(tmp_path / "two"), process=nodes[0])
        network.cut(network.hosts[1])
        for rank, node in enumerate(nodes):
            assert f"Worker {rank} on node{rank + 1} lost contact" in finish(node, status=1)
    finally:
        for node in nodes:
            kill_tree(node)
    for later in sorted((tmp_path / "two/checkpoints").glob("step-*"))[1:]:
        later.unlink()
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


def test_a_gpu_whose_driver_is_too_old_is_not_taken_for_no_gpu(monkeypatch, tiny, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="driver is too old"):
        crossreel.train("icca", **tiny("icca", tmp_path))
    assert any("driver is too old" in check.detail for check in crossreel.doctor() if not check.ok)


def test_only_missing_nodes_are_waited_for():
    failures = Failures(allowed=0)
    failures.add(ControllerError(rays.WorkerGroupStartupTimeoutError(2)), had_met=False)
    with pytest.raises(UserError, match="only has a maximum of 8"):
        too_few = rays.InsufficientClusterResourcesError("the cluster only has a maximum of 8")
        failures.add(ControllerError(too_few), had_met=False)


@pytest.mark.parametrize(("had_met", "attempts"), [(False, 3), (True, 6)])
def test_workers_that_keep_failing_end_with_their_own_error(had_met, attempts):
    failures, lost = Failures(allowed=5), WorkerGroupError("", {1: LostPeer("NCCL: no device")})
    for _ in range(attempts - 1):
        failures.add(lost, had_met)
    with pytest.raises(UserError, match="NCCL: no device"):
        failures.add(lost, had_met)

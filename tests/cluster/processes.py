"""Real processes for the cluster tests."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from tests.cluster.hosts import HEAD, Network, without_named_interfaces
from tests.helpers import BIN, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    """A real Ray head and further nodes, each with one CPU, each on a host of its own."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # socket paths must be short
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.network, self.nodes, self.drivers = Network(self.home), [], []
        self.env = without_named_interfaces(os.environ) | {
            "HOME": str(self.home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_worker_niceness": "0",  # or the other half of the tests starves the workers
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "4000",
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_ADDRESS": f"{HEAD}:6379",
        }
        self._start(self.network.head, "--head")

    def _start(self, host, *arguments):
        log = self.home / f"{host.name}.log"
        usual = [
            "--block",
            "--num-cpus=1",
            f"--node-ip-address={host.address}",
            "--object-store-memory=100000000",
        ]
        with log.open("w") as out:
            node = subprocess.Popen(
                [*host.prefix, "ray", "start", *usual, *arguments],
                env=self.env | {"PYTHONUNBUFFERED": "1"}, stdout=out, stderr=out,
            )  # fmt: skip
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()[-3000:]
        return node

    def add_node(self, set_up="true"):
        host = self.network.add_host()
        host.shell(set_up)
        return self._start(host, f"--address={HEAD}:6379")

    def start(self, *command):
        """A driver on the head node."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        pipes["pipesize"] = 1 << 20  # it is read only at the end, and a full pipe stalls the driver
        command = [*self.network.head.prefix, *map(str, command)]
        self.drivers.append(subprocess.Popen(command, env=self.env, **pipes))
        return self.drivers[-1]

    def run(self, *command, status=0):
        driver = self.start(*command)
        return finish(driver, status)

    def submit(self, *arguments):
        return self.run("ray", "job", "submit", *arguments)

    def workers(self, node):
        members = psutil.Process(node.pid).children(recursive=True)
        found = []
        for member in members:
            with suppress(psutil.NoSuchProcess):
                found += [member] * ("RayTrainWorker" in " ".join(member.cmdline()))
        return found

    def close(self):
        for node in reversed(self.nodes + self.drivers):
            kill_tree(node)
        self.network.close()
        shutil.rmtree(self.home, ignore_errors=True)


def finish(driver, status=0):
    try:
        output = driver.communicate(timeout=480)[0]
    finally:
        kill_tree(driver)
    assert driver.returncode == status, output[-6000:]
    return output

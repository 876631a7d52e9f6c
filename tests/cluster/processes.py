"""Real processes for the cluster tests."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from tests.helpers import BIN, ROOT, wait_until

HEAD = "127.0.0.2"  # Ray would replace 127.0.0.1 by the address of the machine's network


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    """A real Ray head and further nodes, each with one CPU, on loopback."""

    def __init__(self):
        self.home = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # socket paths must be short
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.port, self.dashboard, self.nodes = free_port(), free_port(), []
        self.drivers, self.hosts = [], count(2)
        self.env = os.environ | {
            "HOME": str(self.home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_ADDRESS": f"{HEAD}:{self.port}",
        }
        self._start("--head", f"--port={self.port}", f"--dashboard-port={self.dashboard}")

    def _start(self, *arguments, prefix=()):
        log = self.home / f"node{len(self.nodes)}.log"
        usual = [
            "--block",
            "--num-cpus=1",
            f"--node-ip-address=127.0.0.{next(self.hosts)}",
            "--object-store-memory=100000000",
        ]
        usual += [f"--dashboard-agent-listen-port={free_port()}"]
        with log.open("w") as out:
            node = subprocess.Popen(
                [*prefix, "ray", "start", *usual, *arguments],
                cwd=ROOT, env=self.env | {"PYTHONUNBUFFERED": "1"}, stdout=out, stderr=out,
            )  # fmt: skip
        self.nodes.append(node)
        wait_until(lambda: "Ray runtime started" in log.read_text(), process=node)
        return node

    def add_node(self, prefix=()):
        return self._start(f"--address={HEAD}:{self.port}", prefix=prefix)

    def start(self, *command):
        """A driver on the head node."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.drivers.append(subprocess.Popen([*map(str, command)], cwd=ROOT, env=self.env, **pipes))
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
        shutil.rmtree(self.home, ignore_errors=True)


def finish(driver, status=0):
    try:
        output = driver.communicate(timeout=480)[0]
    finally:
        kill_tree(driver)
    assert driver.returncode == status, output[-6000:]
    return output

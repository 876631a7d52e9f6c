"""Data, caches, checkpoints and results on a real S3 server, SeaweedFS."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import pytest
import s3fs

from tests.cluster.processes import finish, free_port, kill_tree
from tests.helpers import BIN, assert_same_weights, command, flags, logged, wait_until


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        parts = ("master", "volume", "filer")
        self.ports = [
            f"-{part}.port{kind}={free_port()}" for part in parts for kind in ("", ".grpc")
        ]
        self.ports += [
            f"-s3.port={self.port}",
            f"-s3.port.grpc={free_port()}",
            "-s3.port.iceberg=0",
        ]
        keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "tester-secret"}
        endpoint = f"http://127.0.0.1:{self.port}"
        self.env = (
            os.environ | keys | {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
        )
        self.files = s3fs.S3FileSystem(
            key="tester", secret="tester-secret", endpoint_url=endpoint, use_listings_cache=False
        )

    def start(self):
        where = [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            f"-dir={self.folder}",
            "-master.telemetry=false",
        ]
        sizes = ["-master.volumeSizeLimitMB=64", "-volume.max=50"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                ["weed", "server", "-s3", *where, *sizes, *self.ports],
                env=self.env,
                cwd=self.folder,
                stderr=log,
            )

    def is_writable(self):
        with suppress(Exception):
            self.files.makedirs("bucket", exist_ok=True)
            return self.files.pipe("bucket/ready", b"yes") or True


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    started = Server(tmp_path_factory.mktemp("store"))
    started.start()
    try:
        wait_until(started.is_writable, process=started.process)
        yield started
    finally:
        kill_tree(started.process)


def test_a_whole_run_on_s3_survives_a_restart_of_the_server(
    server, sources, tiny, trained, tmp_path
):
    splits = {split: sources / f"{split}.jsonl" for split in ("train", "val", "test")}
    prepare = {"videos": sources / "videos", "out": "s3://bucket/data", "fps": 1, **splits}
    assert command("prepare", "moments", *flags(prepare), env=server.env).returncode == 0
    long = {"epochs": 12, "checkpoint__every_steps": 3}
    options = tiny(
        "vmrnet",
        "s3://bucket/run",
        data="s3://bucket/data",
        cluster__local_cache_gigabytes=0,
        **long,
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    driver = subprocess.Popen(
        [BIN / "crossreel", "train", "vmrnet", *flags(options)], env=server.env, **pipes
    )
    wait_until(lambda: server.files.glob("bucket/run/checkpoints/*"), process=driver)
    kill_tree(server.process)
    time.sleep(3)
    assert driver.poll() is None
    server.start()
    finish(driver)

    server.files.get("bucket/run", str(tmp_path / "run"), recursive=True)
    # Features round differently on one thread, and such a worker may have filled the shared cache.
    local = trained("vmrnet", features__cache=tmp_path / "features", **long)
    assert_same_weights(tmp_path / "run", local, exactly=True)
    assert logged(tmp_path / "run")[-1]["epoch"] == 12
    assert server.files.glob("bucket/data/cache/frames-*/*.tar")
    found = command(
        "find",
        sources / "videos/val000.mp4",
        "red",
        "--model=s3://bucket/run",
        "--json",
        env=server.env,
    )
    assert json.loads(found.stdout)


def test_missing_credentials_are_named_at_once(tmp_path):
    """Nothing is sent without them, so this needs no server."""
    anonymous = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    anonymous |= {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "HOME": str(tmp_path)}
    anonymous["AWS_EC2_METADATA_DISABLED"] = "true"
    program = "from crossreel.core.runtime.storage import *; read_bytes(locate('s3://bucket/a'))"
    done = subprocess.run(
        [sys.executable, "-c", program], env=anonymous, capture_output=True, text=True, timeout=200
    )
    assert "UserError" in done.stderr and "Give every node credentials" in done.stderr

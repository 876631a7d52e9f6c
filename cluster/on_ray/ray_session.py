"""A connection to Ray: the job's cluster, or a private one on this machine."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from crossreel.cluster import environment
from crossreel.core.runtime.compute.parallel import usable_cores
from crossreel.core.runtime.errors import UserError, first_line


@contextmanager
def connected() -> Iterator[bool]:
    """Gives whether the cluster is a private one."""
    if ray.is_initialized():  # the calling program's own
        yield False
        return
    with ExitStack() as stack:
        if environment.has_ray_cluster():
            _join()
        else:
            stack.enter_context(_private_cluster())
        stack.callback(ray.shutdown)
        yield not environment.has_ray_cluster()


def _join() -> None:
    try:
        ray.init(logging_level="ERROR")
    except ConnectionError as error:
        raise UserError(
            f"Cannot join the Ray cluster at {os.environ['RAY_ADDRESS']}: {first_line(error)}. "
            "Start it, or unset RAY_ADDRESS."
        ) from error


@contextmanager
def _private_cluster() -> Iterator[None]:
    """Even with usage statistics off, a Ray head posts one report, and asks cloud metadata
    addresses unless its home folder says which provider it is on."""
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    if Path("/sys/class/net/lo").exists():
        quiet |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    real_home = {"HOME": str(Path.home())}
    with tempfile.TemporaryDirectory() as home, environment.variables(quiet):
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with environment.variables({"HOME": home}):
            ray.init(
                address="local",
                num_cpus=usable_cores(),
                include_dashboard=False,
                object_store_memory=200 << 20,  # batches never pass through it
                logging_level="ERROR",
                runtime_env={"env_vars": real_home},
            )
        yield


def beside_driver() -> dict[str, Any]:
    """Options for an actor that must outlive any worker's node."""
    node = ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node}}

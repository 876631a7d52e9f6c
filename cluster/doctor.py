"""`crossreel doctor`: will training work here, and on this cluster?"""

import platform
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import yaml

from crossreel.cluster import environment
from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig, StopRequest
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import UserError
from crossreel.core.runtime.storage import Location
from crossreel.kernels import dispatch, gcn, gru, jaccard, prompt_attention

_PACKAGES = ("crossreel", "torch", "triton", "deepspeed", "ray", "transformers", "av")
_COLLECTIVE_VALUES = 1 << 23


@dataclass
class Check:
    name: str
    ok: bool
    detail: str


def examine(shared: Location | None) -> list[Check]:
    """`shared` is a folder or URL that all the nodes should be able to write."""
    checks = _versions()
    probe = shared and shared / f"doctor-{uuid.uuid4().hex}"
    try:
        if probe:
            storage.write_bytes(probe / "driver", b"")
        config = ClusterConfig(max_failures=0, wait_minutes=2)
        work = partial(_examine_workers, probe, checks, _nodes_asked_for())
        return checks + launch(work, None, config, every_node=True)
    except (UserError, RuntimeError) as error:
        return [*checks, Check("workers and storage", False, str(error))]
    finally:
        if probe and storage.exists(probe):
            storage.remove(probe)


def _versions() -> list[Check]:
    return [Check("python", True, platform.python_version()), *map(_version, _PACKAGES)]


def _nodes_asked_for() -> int:
    """By the file that `ray up` left on the head, counting the nodes that can train."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if not environment.has_ray_cluster() or not file.exists():
        return 1
    cluster = yaml.safe_load(file.read_bytes())
    kinds = cluster.get("available_node_types", {})
    head_trains = kinds.get(cluster.get("head_node_type"), {}).get("resources", {}).get("CPU") != 0
    return head_trains + sum(kind.get("min_workers", 0) for kind in kinds.values())


def _version(package: str) -> Check:
    try:
        return Check(package, True, metadata.version(package))
    except metadata.PackageNotFoundError:
        return Check(
            package, package == "triton" and not torch.cuda.is_available(), "not installed"
        )


def _examine_workers(
    probe: Location | None, versions: list[Check], nodes: int, world: World, stop: StopRequest
) -> list[Check]:
    device = world.device
    name = hardware.name_of(device)
    bf16 = hardware.uses_bf16("auto", device)
    own = [Check("device", True, f"{name} on {socket.gethostname()}, {'bf16' if bf16 else 'fp32'}")]
    if others := [f"{v.name} {v.detail}" for v in _versions() if v not in versions]:
        own.append(Check("versions", False, f"unlike the driver's: {', '.join(others)}"))
    for dtype in [torch.float32, torch.bfloat16][: 1 + bf16]:
        own += _kernel_checks(device, dtype)
    if probe:
        sees = storage.exists(probe / "driver")
        if sees:
            storage.write_bytes(probe / str(world.rank), b"")
        own.append(
            Check("storage", sees, f"{probe.parent} is {'' if sees else 'not '}shared and writable")
        )
    checks = [
        Check(
            f"worker {rank}: {check.name}" if world.size > 1 else check.name, check.ok, check.detail
        )
        for rank, theirs in enumerate(world.gather(own))
        for check in theirs
    ]
    if world.nodes < nodes:
        detail = "Wait for them to start, or see `ray monitor FILE` for why they do not"
        checks.append(Check("nodes", False, f"{world.nodes} of {nodes} have joined. {detail}"))
    if world.size > 1:
        checks.append(_collective(world))
    if world.nodes > 1 and not probe:
        checks.append(
            Check(
                "storage", False, "not checked: give --storage the folder or URL for data and runs"
            )
        )
    return checks


def _collective(world: World) -> Check:
    values = torch.full((_COLLECTIVE_VALUES,), world.rank + 1.0, device=world.device)
    float(world.sum(values)[0])  # the first call also connects
    started = time.perf_counter()
    right = bool((world.sum(values) == world.size * (world.size + 1) / 2).all())
    rate = values.nbytes / (time.perf_counter() - started) / 1e9
    return Check(
        "all-reduce", right, f"{world.size} workers on {world.nodes} node(s), {rate:.2f} GB/s"
    )


def _kernel_checks(device: torch.device, dtype: torch.dtype) -> Iterator[Check]:
    backend = dispatch.preferred(device)
    for operation in (prompt_attention.ATTENTION, gcn.GCN, jaccard.JACCARD, gru.GRU):
        fault = operation.fault(backend, device, dtype)
        name = f"{operation.name} in {backend}, {str(dtype).removeprefix('torch.')}"
        yield Check(name, not fault, fault or "its output and gradients match the definition")

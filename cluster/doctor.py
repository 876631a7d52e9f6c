"""`crossreel doctor`: will training work here, and on this cluster?"""

import platform
import socket
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch

from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig, StopRequest
from crossreel.core.runtime import hardware, storage
from crossreel.core.runtime.errors import UserError, first_line
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.world import World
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
    checks = [Check("python", True, platform.python_version()), *map(_version, _PACKAGES)]
    probe = shared and shared / f"doctor-{uuid.uuid4().hex}"
    try:
        if probe:
            storage.write_bytes(probe / "driver", b"")
        config = ClusterConfig(max_failures=0, wait_minutes=2)
        return checks + launch(partial(_examine_workers, probe), None, config, every_node=True)
    except (UserError, RuntimeError) as error:
        return [*checks, Check("workers and storage", False, first_line(error))]
    finally:
        if probe and storage.exists(probe):
            storage.remove(probe)


def _version(package: str) -> Check:
    try:
        return Check(package, True, metadata.version(package))
    except metadata.PackageNotFoundError:
        return Check(
            package, package == "triton" and not torch.cuda.is_available(), "not installed"
        )


def _examine_workers(probe: Location | None, world: World, stop: StopRequest) -> list[Check]:
    device = world.device
    name = hardware.name_of(device)
    bf16 = hardware.uses_bf16("auto", device)
    own = [Check("device", True, f"{name} on {socket.gethostname()}, {'bf16' if bf16 else 'fp32'}")]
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

"""`crossreel doctor`: will training work here, and on this cluster?"""

import platform
import socket
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from crossreel.cluster.launch import launch
from crossreel.cluster.workers import ClusterConfig, StopRequest
from crossreel.core.runtime import hardware, storage
from crossreel.core.runtime.errors import UserError, first_line
from crossreel.core.runtime.storage import Location
from crossreel.core.runtime.world import World
from crossreel.kernels import gcn, gru, jaccard, prompt_attention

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
    own += _kernel_checks(device, torch.float32) + (
        _kernel_checks(device, torch.bfloat16) if bf16 else []
    )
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


def _kernel_checks(device: torch.device, dtype: torch.dtype) -> list[Check]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).pow(3).to(device, dtype)

    frames, prompts = (
        torch.tensor(o, dtype=torch.int32, device=device) for o in ([0, 75, 186], [0, 1, 12])
    )
    labels = (random(300, 9) > 0.3).float()

    def attend(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda query, *rest: function(4 * query, frames, rest[:2], prompts, rest[2:])

    cases: dict[str, tuple[Any, Any, list[Tensor]]] = {
        "prompt attention": (
            attend(prompt_attention.prompt_attention),
            attend(prompt_attention.reference),
            [random(rows, 4, 32) for rows in (186, 186, 186, 12, 12)],
        ),
        "GCN aggregation": (
            lambda h, x: gcn.Graph(h, labels, 0.5).aggregate(x),
            lambda h, x: gcn.reference(h, labels, 0.5) @ x,
            [random(300, 70), random(300, 50) - 0.25],
        ),
        "Jaccard": (jaccard.jaccard, jaccard.reference, [random(40, 100), random(70, 100)]),
        "GRU": (
            partial(gru.bidirectional_gru, offsets=prompts, steps=11),
            partial(gru.reference, offsets=prompts, steps=11),
            [random(12, 2, 120), (random(2, 120, 40) - 0.25) / 2, random(2, 120)],
        ),
    }
    return [_compare(f"{name}, {str(dtype)[6:]}", *case) for name, case in cases.items()]


def _compare(
    name: str, ours: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: list[Tensor]
) -> Check:
    def results(function: Callable[..., Tensor], leaves: list[Tensor]) -> list[Tensor]:
        output = function(*(leaf.requires_grad_() for leaf in leaves))
        return [output.detach(), *torch.autograd.grad(output.square().sum(), leaves)]

    try:
        pairs = zip(
            results(ours, inputs),
            results(reference, [x.detach().double() for x in inputs]),
            strict=True,
        )
    except Exception as error:  # whatever a compiler or a driver raises is the finding
        return Check(name, False, first_line(error))
    worst = float(torch.stack([(got - exact).norm() / exact.norm() for got, exact in pairs]).max())
    limit = 1e-4 if inputs[0].dtype == torch.float32 else 5e-2
    return Check(name, worst < limit, f"output and gradients within {worst:.0e} of the reference")

"""How workers that have started become one World, and notice when one is cut off."""

import ipaddress
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from crossreel.cluster import environment
from crossreel.cluster.workers import ClusterConfig
from crossreel.core.runtime.compute.world import World
from crossreel.core.runtime.errors import UserError, first_line, require
from crossreel.core.runtime.progress import logger
from crossreel.kernels import dispatch

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# Workers finish their shares of the backbone pass hours apart. A lost one is noticed sooner.
_WAIT_FOR_PEERS = timedelta(hours=24)
_FROM_GLOO = re.compile(r"gloo/transport|Gloo connect")


class LostPeer(UserError):
    """The workers could not reach each other. Starting them again may succeed."""


def is_lost_peer(error: Exception) -> bool:
    return isinstance(error, LostPeer | dist.DistError) or bool(_FROM_GLOO.search(str(error)))


def check_device() -> None:
    """PyTorch takes a GPU that it cannot use for no GPU, and training would crawl on the CPU."""
    try:
        dispatch.preferred(torch.device("cpu"))
    except ValueError as error:
        raise UserError(str(error)) from error
    if torch.cuda.is_available():
        return
    require(
        not torch.cuda.device_count(),  # which asks the driver, and not CUDA
        f"{socket.gethostname()} has a GPU, but PyTorch's CUDA {torch.version.cuda} cannot start "
        "on it. Usually the driver is too old: see nvidia-smi. Upgrade it, install a PyTorch "
        "built for an older CUDA, or set CUDA_VISIBLE_DEVICES= to use the CPU.",
    )
    if "CUDA_VISIBLE_DEVICES" not in os.environ and any(Path("/dev").glob("nvidia[0-9]*")):
        logger.warning("This PyTorch cannot see the machine's GPU, so the CPU does the work.")


@contextmanager
def joined(
    store: dist.Store, rank: int, size: int, device: torch.device, config: ClusterConfig,
    head: str = "127.0.0.1", node: str | None = None,
) -> Iterator[World]:  # fmt: skip
    """The World of the workers that share `store`, which is served at the address `head`."""
    # DeepSpeed reads these, and takes its GPU from LOCAL_RANK.
    place = {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(device.index or 0)}
    try:
        # Gloo would bind to what the host's name resolves to, which on Ubuntu is 127.0.1.1.
        interface = _interface_to_peers(store, rank, size, head)
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            place[name] = os.environ.get(name) or interface
        with environment.variables(place):
            if device.type == "cuda":
                torch.cuda.set_device(device)
            backend = "nccl" if device.type == "cuda" else "gloo"
            with _hanging_up_after(config.silence_seconds):
                store = dist.PrefixStore("default_pg", store)
                dist.init_process_group(backend, None, _COLLECTIVE_TIMEOUT, size, rank, store)
                world = World(device=device) if size == 1 else _world(rank, size, device, node)
            yield world
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise
        cause = " ".join(re.sub(r"\[\S*gloo\S*\]|This is typically.*", "", str(error)).split())
        raise LostPeer(
            f"Worker {rank} on {socket.gethostname()} lost contact with the others: "
            f"{cause[:500].rstrip('.')}. Check the nodes and the network between them. The same "
            "command goes on from the last checkpoint."
        ) from error
    finally:
        if dist.is_initialized():
            if sys.exception() and device.type == "cuda" and dist.group.WORLD is not None:
                dist.group.WORLD.abort()  # or NCCL would wait for workers that may be gone
            dist.destroy_process_group()


def _world(rank: int, size: int, device: torch.device, node: str | None) -> World:
    control = dist.new_group(backend="gloo", timeout=_WAIT_FOR_PEERS)
    nodes = World(rank, size, device, control=control).gather(node or socket.gethostname())
    world = World(rank, size, device, len(set(nodes)), control)
    world.sum(torch.zeros(1, device=device))  # NCCL connects on first use, and should fail early
    return world


def _interface_to_peers(store: dist.Store, rank: int, size: int, head: str) -> str:
    """The interface that routes to the head. The head's own workers route to another node."""

    def is_local(address: str) -> bool:
        return ipaddress.ip_address(address).is_loopback

    own = _address_towards(head)
    store.set(f"crossreel/address/{rank}", own)
    if is_local(own):
        addresses = (store.get(f"crossreel/address/{other}").decode() for other in range(size))
        own = _address_towards(next((a for a in addresses if not is_local(a)), "127.0.0.1"))
    interfaces = psutil.net_if_addrs().items()
    return next(n for n, all_ in interfaces for a in all_ if a.address.partition("%")[0] == own)


def _address_towards(host: str) -> str:
    """Connecting a datagram socket looks the route up, and sends nothing."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    except OSError as error:
        raise LostPeer(
            f"{socket.gethostname()} cannot reach {host}: {first_line(error)}. Check the network."
        ) from error


@contextmanager
def _hanging_up_after(seconds: int) -> Iterator[None]:
    """Have the kernel probe the connections that the block opens. A cut link or a node without
    power closes nothing, so Gloo would wait for hours. A busy worker's kernel still answers."""

    def connections() -> set[int]:
        if not hasattr(socket, "TCP_USER_TIMEOUT"):  # only Linux has it
            return set()
        return {own.fd for own in psutil.Process().net_connections("tcp") if own.raddr}

    before = connections()
    yield
    for descriptor in connections() - before:
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                connection.setsockopt(socket.IPPROTO_TCP, option, 1 + seconds // 6)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)

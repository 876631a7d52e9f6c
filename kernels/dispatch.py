"""What the operations share: the choice between Triton and PyTorch, and the check behind it."""

import importlib
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import torch
from torch import Tensor

Backend: TypeAlias = Literal["triton", "torch"]
SETTING = "CROSSREEL_KERNELS"
CHOICES = ("auto", *get_args(Backend))


class Example(NamedTuple):
    """A small call of an operation. `run` takes a backend, and then the inputs."""

    run: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    shapes: list[tuple[int, ...]]


@dataclass(frozen=True)
class Operation:
    """A folder here, whose `in_triton.py` and `in_torch.py` compute the same steps."""

    name: str
    example: Callable[[torch.device], Example]

    def __post_init__(self) -> None:
        OPERATIONS[self.name] = self

    def backend(self, tensor: Tensor) -> Backend:
        return choose(self.name, tensor.device, tensor.dtype)

    def step(self, allocate: Callable[..., Any]) -> dict[Backend, Callable[..., Any]]:
        """A custom op for each backend, which torch.compile calls as it is.

        `allocate` makes the list of outputs. The backend's function of the same name takes the
        same arguments, then the outputs, and fills them.
        """
        name = allocate.__name__.lstrip("_")

        def run(backend: Backend, *inputs: Any) -> list[Tensor]:
            # Imported on first use, because Triton exists only on Linux.
            module = importlib.import_module(f"crossreel.kernels.{self.name}.in_{backend}")
            outputs = allocate(*inputs)
            getattr(module, name)(*inputs, *outputs)
            return outputs

        ops: dict[Backend, Callable[..., Any]] = {}
        for backend in get_args(Backend):
            op = torch.library.custom_op(
                f"crossreel::{self.name}_{name}_{backend}",
                partial(run, backend),
                mutates_args=(),
                schema=torch.library.infer_schema(allocate, mutates_args=()),
                # PyTorch's paths read lengths on the host, which a CUDA graph cannot replay.
                tags=[torch.Tag.cudagraph_unsafe] if backend == "torch" else None,
            )
            op.register_fake(allocate)
            ops[backend] = op
        return ops

    def fault(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> str | None:
        """What is wrong with the output or the gradients of the example, if anything."""
        try:
            # A new thread is free of the caller's autocast, inference mode and tracing.
            with ThreadPoolExecutor(1) as thread:
                error = thread.submit(self._error, backend, device, dtype).result()
        except Exception as failure:  # whatever a compiler or a driver raises is the finding
            return f"{type(failure).__name__}: {' '.join(str(failure).split())[-200:]}"
        limit = 1e-3 if dtype.itemsize > 2 else 5e-2
        return None if error < limit else f"it is off by {error:.0e}, against its definition"

    def _error(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> float:
        def results(function: Callable[..., Tensor], wanted: torch.dtype) -> list[Tensor]:
            leaves = [tensor.to(device, wanted).requires_grad_() for tensor in inputs]
            output = function(*leaves)
            upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]

        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # a new thread would otherwise open GPU 0
        run, reference, shapes = self.example(device)
        generator = torch.Generator().manual_seed(0)  # leaves the run's own draws alone
        inputs = [torch.rand(shape, generator=generator).pow(3).to(dtype) for shape in shapes]
        pairs = zip(
            results(partial(run, backend), dtype), results(reference, torch.float64), strict=True
        )
        errors = [(got - exact).norm() / exact.norm() for got, exact in pairs]
        return float(torch.stack(errors).max())


OPERATIONS: dict[str, Operation] = {}


def preferred(device: torch.device) -> Backend:
    """The backend to try first. Triton's interpreter runs the kernels on a CPU, for tests."""
    setting = os.environ.get(SETTING) or "auto"
    if setting not in CHOICES:
        raise ValueError(f"{SETTING} is '{setting}'. Use one of: {', '.join(CHOICES)}.")
    has_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
    return "triton" if has_triton and setting != "torch" else "torch"


@torch.compiler.assume_constant_result
def choose(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    backend = preferred(device)
    if backend == "torch" or os.environ.get(SETTING) == "triton":
        return backend
    return "triton" if _triton_works(name, device, dtype) else "torch"


@cache
def _triton_works(name: str, device: torch.device, dtype: torch.dtype) -> bool:
    if fault := OPERATIONS[name].fault("triton", device, dtype):
        _warn_once(name, fault)
    return not fault


_warned: set[str] = set()


def _warn_once(name: str, fault: str) -> None:
    if name not in _warned:
        _warned.add(name)
        logging.getLogger(__name__).warning(
            "The Triton kernels for %s do not work here (%s). PyTorch's slower path takes over. "
            "Triton needs gcc and Python's headers; `crossreel doctor` checks it.",
            name,
            fault,
        )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The autocast type where autocast is on, as for a matmul."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type for sums: at least float32."""
    return torch.promote_types(dtype, torch.float32)

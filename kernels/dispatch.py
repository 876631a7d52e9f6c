"""What the kernels share: when Triton runs, and in which type."""

import importlib
import os
from types import ModuleType

import torch
from torch import Tensor


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The autocast type where autocast is on, as for a matrix product."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


def triton_module(operation: str) -> ModuleType:
    """Imported on first use, because Triton exists only on Linux."""
    return importlib.import_module(f"crossreel.kernels.{operation}_triton")

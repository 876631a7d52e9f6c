"""What this machine computes on, and in which precision."""

from typing import Literal, TypeAlias

import torch

Precision: TypeAlias = Literal["auto", "bf16", "fp32"]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"


def uses_bf16(precision: Precision, device: torch.device) -> bool:
    """`auto` takes bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_onednn_matmul(torch.bfloat16)


def has_onednn_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN has AVX-512 kernels for the type on this CPU. In fp32 on AMD's, those are
    up to twice as fast as the ones that PyTorch picks, while its AVX2 kernels are slower."""
    if dtype == torch.bfloat16:
        return torch.cpu._is_avx512_bf16_supported()
    return dtype == torch.float32 and torch.cpu._is_avx512_supported()


def autocast(device: torch.device, bf16: bool) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=bf16)

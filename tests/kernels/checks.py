"""Comparisons that every kernel's tests use."""

import os

import pytest
import torch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


def skip_unless_runnable(dtype):
    if dtype == torch.bfloat16 and os.environ.get("TRITON_INTERPRET"):
        pytest.skip("Triton's interpreter cannot multiply bf16; this runs on a GPU")


def relative_error(actual, expected):
    scale = expected.double().square().mean().sqrt().clamp_min(1e-3)
    return float((actual.double() - expected).square().mean().sqrt() / scale)


def assert_matches_reference(operation, reference, inputs, tolerance):
    """The output and every gradient, against the reference in float64."""
    ours = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output, expected = operation(*ours), reference(*exact)
    upstream = torch.randn(output.shape[::-1], device=output.device, dtype=output.dtype)
    upstream = upstream.permute(*reversed(range(output.ndim)))  # not contiguous
    pairs = zip(
        [output, *torch.autograd.grad(output, ours, upstream)],
        [expected, *torch.autograd.grad(expected, exact, upstream.double())],
        strict=True,
    )
    for position, (actual, wanted) in enumerate(pairs):
        assert actual.shape == wanted.shape
        if actual.numel():
            error = relative_error(actual.detach(), wanted.detach())
            assert error < tolerance, f"result {position} is off by {error:.1e}"

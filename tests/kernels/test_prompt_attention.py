import random
from functools import partial

import pytest
import torch

from crossreel.kernels.prompt_attention import prompt_attention, reference
from tests.kernels.checks import DTYPES, TOLERANCE, assert_matches_reference, skip_unless_runnable

MODES = ["prompted", "self", "cross"]


def make_case(mode, frame_lengths, prompt_lengths, device, dtype=torch.float32, heads=2, width=32):
    """Inputs, and a way to call an implementation on them."""
    torch.manual_seed(0)
    frames, prompts = (
        torch.tensor([0, *lengths], device=device).cumsum(0).int()
        for lengths in (frame_lengths, prompt_lengths)
    )
    rows = [sum(frame_lengths)] * (1 if mode == "cross" else 3)
    rows += [sum(prompt_lengths)] * (0 if mode == "self" else 2)
    inputs = [torch.randn(count, heads, width, device=device).to(dtype) for count in rows]

    def call(function, query, *rest):
        of_frames = None if mode == "cross" else rest[:2]
        return function(query, frames, of_frames, prompts, None if mode == "self" else rest[-2:])

    return inputs, call


def check(inputs, call, tolerance=None, operation=prompt_attention):
    tolerance = tolerance or TOLERANCE[inputs[0].dtype]
    assert_matches_reference(partial(call, operation), partial(call, reference), inputs, tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_ragged_and_awkward_lengths(device, mode, dtype):
    skip_unless_runnable(dtype)
    check(*make_case(mode, [63, 1, 111, 64, 5, 5, 5], [1, 17, 0, 70, 3, 2, 0], device, dtype))


@pytest.mark.parametrize("mode", MODES)
def test_a_long_run_of_equal_lengths_in_bf16(device, mode):
    skip_unless_runnable(torch.bfloat16)
    check(*make_case(mode, [37] * 9 + [5], [1, 33, 4] * 3 + [2], device, torch.bfloat16))


@pytest.mark.parametrize("width", [8, 24, 64, 128])
def test_head_widths(device, width):
    check(*make_case("prompted", [33, 7], [2, 5], device, heads=3, width=width))


@pytest.mark.parametrize("mode", ["prompted", "cross"])
def test_every_prompt_empty(device, mode):
    check(*make_case(mode, [9, 40], [0, 0], device))


def test_samples_without_frames(device):
    check(*make_case("prompted", [0, 12, 0, 0, 32, 0], [3, 1, 0, 2, 1, 4], device))


def test_more_samples_than_one_search_step(device):
    check(*make_case("self", [2] * 131, [0] * 131, device, heads=1, width=16))


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes(device, seed):
    rng = random.Random(seed)
    frames = [rng.choice([1, 2, 31, 32, 33, 65]) for _ in range(rng.randint(1, 4))]
    check(*make_case(rng.choice(MODES), frames, [rng.randint(0, 20) for _ in frames], device))


@pytest.mark.parametrize("layout", ["fused", "heads first", "strided"])
def test_non_contiguous_inputs(device, layout):
    inputs, call = make_case("prompted", [20, 37], [4, 1], device)
    rearrange = {
        "fused": lambda t: torch.stack([t, t, t], 1)[:, 1],
        "heads first": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    }[layout]
    inputs = [rearrange(tensor) for tensor in inputs]
    assert not any(tensor.is_contiguous() for tensor in inputs)
    check(inputs, call)


def test_large_scores_stay_finite(device):
    inputs, call = make_case("prompted", [3, 40], [1, 3], device)
    check([tensor * 8 for tensor in inputs], call, tolerance=1e-3)  # scores near 200


def test_autocast(device):
    inputs, call = make_case("prompted", [20, 37], [4, 1], device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16

    def operation(*arguments):
        with torch.autocast(device.type, dtype):
            output = prompt_attention(*arguments)
        assert output.dtype == dtype
        return output

    check(inputs, call, TOLERANCE[dtype], operation)


@pytest.mark.parametrize("mode", MODES)
def test_compiles_into_one_graph(device, mode, compile_whole):
    check(*make_case(mode, [20, 37], [4, 1], device), operation=compile_whole(prompt_attention))


def test_mismatched_shapes_are_refused():
    query, offsets = torch.zeros(4, 2, 16), torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match="shape"):
        prompt_attention(query, offsets, (query[:3], query[:3]))
    with pytest.raises(ValueError, match="offsets"):
        prompt_attention(query, offsets, None, None, (query, query))

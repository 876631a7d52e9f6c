import random

import pytest
import torch

from crossreel.kernels.gru import bidirectional_gru, reference
from tests.kernels.checks import DTYPES, TOLERANCE, assert_matches_reference, skip_unless_runnable


def check(device, lengths, width, dtype=torch.float32, spare=0, operation=bidirectional_gru):
    """`spare` adds as many rows after the last sequence."""
    torch.manual_seed(0)
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    driven = torch.randn(3 * width, 2, sum(lengths) + spare).permute(2, 1, 0)  # not contiguous
    inputs = driven, torch.randn(2, 3 * width, width) / width**0.5, torch.randn(2, 3 * width)
    assert_matches_reference(
        lambda *parts: operation(*parts, offsets),
        lambda *parts: reference(*parts, offsets),
        [tensor.to(device, dtype) for tensor in inputs],
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ragged_lengths_and_an_awkward_width(device, dtype):
    skip_unless_runnable(dtype)
    check(device, [3, 5, 1, 0, 5, 2], 71, dtype)


def test_more_sequences_than_a_tile_and_spare_rows(device):
    check(device, [1, 2] * 17 + [4], 5, spare=3)


@pytest.mark.parametrize("seed", range(3))
def test_random_shapes(device, seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 6) for _ in range(rng.randint(1, 5))]
    check(device, lengths, rng.choice([1, 16, 32, 33]), spare=rng.randint(0, 2))


def test_compiles_into_one_graph(device, compile_whole):
    check(device, [3, 5], 8, spare=1, operation=compile_whole(bidirectional_gru))


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="3 width"):
        bidirectional_gru(
            torch.zeros(4, 2, 6), torch.zeros(2, 9, 3), torch.zeros(2, 9), torch.tensor([0, 4])
        )

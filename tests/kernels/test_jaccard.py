import pytest
import torch

from crossreel.kernels.jaccard import jaccard, reference
from tests.kernels.checks import DTYPES, TOLERANCE, assert_matches_reference


def make_case(device, rows, columns, width, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.rand(count, width).to(device, dtype) for count in (rows, columns)]


@pytest.mark.parametrize("shape", [(1, 2, 3), (17, 33, 21), (35, 3, 63)], ids=str)
def test_awkward_shapes(device, shape):
    assert_matches_reference(jaccard, reference, make_case(device, *shape), 1e-5)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_half_precision(device, dtype):
    assert_matches_reference(
        jaccard, reference, make_case(device, 9, 18, 20, dtype), TOLERANCE[dtype]
    )


def test_large_tiles(device):
    first, second = make_case(device, 1030, 1021, 2)
    torch.testing.assert_close(jaccard(first, second), reference(first, second))


def test_ties_share_the_gradient(device):
    inputs = [(3 * rows).ceil() for rows in make_case(device, 9, 18, 20)]
    assert_matches_reference(jaccard, reference, inputs, 1e-5)


def test_non_contiguous_inputs(device):
    first, second = make_case(device, 9, 36, 20)
    assert_matches_reference(jaccard, reference, [first.T.contiguous().T, second[::2]], 1e-5)


def test_zero_rows_score_zero(device):
    assert not jaccard(torch.zeros(2, 5, device=device), torch.zeros(3, 5, device=device)).any()


def test_autocast_keeps_full_precision(device):
    operation = torch.autocast(device.type, torch.bfloat16)(jaccard)
    assert_matches_reference(operation, reference, make_case(device, 9, 18, 20), 1e-5)


def test_compiles_into_one_graph(device, compile_whole):
    assert_matches_reference(compile_whole(jaccard), reference, make_case(device, 9, 18, 20), 1e-5)

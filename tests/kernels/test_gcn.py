import os

import pytest
import torch

from crossreel.kernels.gcn import Graph, reference
from tests.kernels.checks import DTYPES, TOLERANCE, assert_matches_reference, skip_unless_runnable


def make_case(device, nodes, features=40, labels=7, width=33, dtype=torch.float32):
    torch.manual_seed(0)
    inputs = [torch.randn(nodes, features).relu(), torch.randn(nodes, width)]
    marks = (torch.rand(nodes, labels) > 0.6).float()
    return [tensor.to(device, dtype) for tensor in inputs], marks.to(device)


def two_layers(labels, alpha=0.5, relu=True):
    """Ours and the dense definition. Both layers share the graph, as in the model."""

    def ours(features, values):
        graph = Graph(features, labels, alpha)
        return graph.aggregate(graph.aggregate(values, relu))

    def dense(features, values):
        matrix = reference(features, labels, alpha)
        return matrix @ ((matrix @ values).relu() if relu else matrix @ values)

    return ours, dense


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "nodes", [1, 17, 63, 211]
)  # in PyTorch, the first two take the dense order
def test_matches_the_dense_definition(device, nodes, dtype):
    skip_unless_runnable(dtype)
    inputs, labels = make_case(device, nodes, dtype=dtype)
    # In half precision, a value that rounds across zero would flip the ReLU's gradient.
    pair = two_layers(labels, relu=dtype == torch.float32)
    assert_matches_reference(
        *pair, inputs, 3 * TOLERANCE[dtype] if nodes > 1 else 30 * TOLERANCE[dtype]
    )


def test_nodes_in_several_splits_and_widths_over_a_tile(device, monkeypatch):
    if os.environ["CROSSREEL_KERNELS"] == "triton":
        monkeypatch.setattr("crossreel.kernels.gcn.in_triton._ROWS_PER_SPLIT", 64)
    inputs, labels = make_case(device, 150, features=70, width=66)
    assert_matches_reference(*two_layers(labels), inputs, 3e-5)


@pytest.mark.parametrize("alpha", [0.0, 0.2, 1.0])
def test_any_share_of_labels(device, alpha):
    inputs, labels = make_case(device, 50)
    assert_matches_reference(*two_layers(labels, alpha), inputs, 3e-5)


def test_non_contiguous_inputs(device):
    inputs, labels = make_case(device, 50)
    inputs = [tensor.T.contiguous().T for tensor in inputs]
    assert_matches_reference(*two_layers(labels.T.contiguous().T), inputs, 3e-5)


def test_empty_nodes_change_nothing_and_stay_finite(device):
    (features, values), labels = make_case(device, 60)
    features[50:], labels[50:] = 0, 0
    padded = Graph(features.requires_grad_(), labels, 0.5).aggregate(values)
    padded.square().sum().backward()
    torch.testing.assert_close(
        padded[:50], Graph(features[:50], labels[:50], 0.5).aggregate(values[:50])
    )
    assert features.grad.isfinite().all()


def test_autocast(device):
    inputs, labels = make_case(device, 80)
    ours, dense = two_layers(labels, relu=False)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    assert_matches_reference(
        torch.autocast(device.type, dtype)(ours), dense, inputs, 3 * TOLERANCE[dtype]
    )


@pytest.mark.parametrize("nodes", [17, 80])
def test_compiles_into_one_graph(device, nodes, compile_whole):
    inputs, labels = make_case(device, nodes)
    ours, dense = two_layers(labels)
    assert_matches_reference(compile_whole(ours), dense, inputs, 3e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_both_backends_sum_the_same_shapes_in_the_same_order(device, dtype):
    """Or a worker whose Triton does not work would hang the others."""
    (features, values), labels = make_case(device, 20, dtype=dtype)
    summed = []

    def total(tensor):
        summed.append((tensor.shape, tensor.dtype))
        if tensor.requires_grad:
            tensor.register_hook(total)
        return tensor

    graph = Graph(features.requires_grad_(), labels, 0.5, total)
    graph.aggregate(graph.aggregate(values.requires_grad_())).sum().backward()
    sums, pooled = ((48,), torch.float32), ((48, 33), torch.float32)
    assert summed == [sums, *[pooled] * 4, sums]


def test_memory_kept_for_the_backward_pass_is_linear():
    def saved_bytes(nodes):
        (features, values), labels = make_case("cpu", nodes)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), id):
            two_layers(labels)[0](features.requires_grad_(), values.requires_grad_())
        return sum(sizes)

    assert saved_bytes(8000) <= 8 * saved_bytes(1000)

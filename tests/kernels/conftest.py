import pytest
import torch


@pytest.fixture(params=["triton", "torch"])
def device(request, monkeypatch):
    """Each backend in turn. Without a GPU, the Triton kernels run in Triton's interpreter."""
    monkeypatch.setenv("CROSSREEL_KERNELS", request.param)  # so that no fault is covered up
    native = request.param == "triton" and torch.cuda.is_available()
    if request.param == "triton" and not native:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return torch.device("cuda" if native else "cpu")


@pytest.fixture(autouse=True)
def poison_new_tensors(monkeypatch):
    """An output element that a kernel fails to write shows up as NaN."""
    new_empty = torch.Tensor.new_empty

    def poisoned(tensor, *shape, **options):
        empty = new_empty(tensor, *shape, **options)
        return empty.fill_(torch.nan) if empty.is_floating_point() else empty

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def compile_whole(device, poison_new_tensors, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "new_empty")  # the poisoning wrapper cannot be traced
    torch._dynamo.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    return lambda function: torch.compile(function, fullgraph=True, backend=backend)

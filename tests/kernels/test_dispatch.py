"""A kernel that cannot compile, or is wrong, costs speed and not the run."""

import pytest
import torch

from crossreel.kernels import dispatch
from crossreel.kernels.jaccard import jaccard, reference

KERNELS = (
    "crossreel.kernels.jaccard.in_triton"  # by name: it must be imported under the interpreter
)


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler.")


def wrong(first, second, *rest):
    rest[-1].fill_(1)


@pytest.fixture
def rows(monkeypatch):
    """Inputs for which Triton is tried, in a process that has not tried it yet."""
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.delenv(dispatch.SETTING, raising=False)
    monkeypatch.setattr(dispatch, "_warned", set())
    dispatch._triton_works.cache_clear()
    yield torch.rand(2, 5, 7, device="cuda" if torch.cuda.is_available() else "cpu")
    dispatch._triton_works.cache_clear()


@pytest.mark.parametrize(
    ("step", "broken", "cause"),
    [("min_sums", no_compiler, "C compiler"), ("step_sums", wrong, "off by")],
)
def test_pytorch_takes_over_with_one_message(monkeypatch, caplog, rows, step, broken, cause):
    monkeypatch.setattr(f"{KERNELS}.{step}", broken)
    for _ in range(2):
        torch.testing.assert_close(jaccard(*rows), reference(*rows))
    (message,) = filter(None, caplog.messages)
    assert cause in message and "jaccard" in message


@pytest.mark.parametrize("mode", ["inference", "compiled"])
def test_a_sound_kernel_is_kept_whatever_mode_first_uses_it(caplog, rows, mode):
    state = torch.get_rng_state()
    if mode == "compiled":
        torch._dynamo.reset()
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch.Tensor, "new_empty")  # the poisoning wrapper cannot be traced
            torch.compile(jaccard, fullgraph=True, backend="aot_eager")(*rows)
    else:
        with torch.inference_mode(), torch.autocast(rows.device.type, torch.bfloat16):
            jaccard(*rows)
    assert dispatch._triton_works.cache_info().currsize == 1
    assert dispatch.choose("jaccard", rows.device, rows.dtype) == "triton"
    assert not any(caplog.messages) and torch.equal(state, torch.get_rng_state())


def test_a_setting_forces_either_backend(monkeypatch, caplog, rows):
    monkeypatch.setattr(f"{KERNELS}.min_sums", no_compiler)
    monkeypatch.setenv(dispatch.SETTING, "torch")
    torch.testing.assert_close(jaccard(*rows), reference(*rows))
    assert not any(caplog.messages)
    monkeypatch.setenv(dispatch.SETTING, "triton")
    with pytest.raises(RuntimeError, match="C compiler"):
        jaccard(*rows)
    monkeypatch.setenv(dispatch.SETTING, "off")
    with pytest.raises(ValueError, match="auto, triton, torch"):
        jaccard(*rows)

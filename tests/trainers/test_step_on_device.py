"""What keeps a GPU busy, as far as a CPU can show it. tests/gpu counts launches and waits."""

from functools import partial

import pytest
import torch

import crossreel
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.features import DeviceBudget, ResidentFeatures, StoredFeatures
from tests.helpers import TINY, assert_same_weights, logged


@pytest.mark.parametrize("kind", TINY)
def test_features_kept_on_the_device_train_the_same(trained, kind):
    assert_same_weights(trained(kind, engine__resident_gigabytes=1), trained(kind), exactly=True)


def test_only_features_that_fit_are_kept(sources):
    stored = StoredFeatures(Dataset(sources / "vmrnet", "moments").shards)
    budget = DeviceBudget.on(torch.device("cpu"), 1.5 * stored.nbytes / 1e9)
    assert isinstance(budget.features(stored, []), ResidentFeatures)
    assert budget.features(stored, []) is stored
    assert DeviceBudget.on(torch.device("cpu"), None).features(stored, []) is stored


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in TINY), ("vmrnet", {"stream": True})], ids=str
)
def test_a_compiled_run_trains_like_an_eager_one(
    monkeypatch, tiny, trained, tmp_path, kind, changes
):
    """Both passes are traced whole, but for a streaming run's image tower. Generating code for
    them takes minutes on a CPU."""
    if not torch.cuda.is_available():
        trace = partial(torch.compile, fullgraph=not changes, backend="aot_eager")
        monkeypatch.setattr(torch, "compile", lambda step, mode: trace(step))
    torch._dynamo.reset()
    crossreel.train(kind, **tiny(kind, tmp_path, engine__compile=True, **changes))
    compiled, eager = (
        [row["loss"] for row in logged(run)] for run in (tmp_path, trained(kind, **changes))
    )
    assert compiled == pytest.approx(eager, rel=1e-3)

"""What keeps a GPU busy, as far as a CPU can show it."""

from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import crossreel
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.features import DeviceBudget, ResidentFeatures, StoredFeatures
from crossreel.trainers.engine.deepspeed_engine import Engine
from tests.helpers import ROOT, TINY, assert_same_weights, logged

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Records the operations for which the host and a GPU would wait on each other."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            copies_a_list = op is aten.lift_fresh.default and args[0].ndim > 0
            waits = copies_a_list or not reads.isdisjoint(op.tags)
        self.found += [op] * waits
        return op(*args, **kwargs or {})


class Reads(TorchFunctionMode):
    """The same, for calls that reach no operation on a CPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.found += [function] * (function.__name__ in ("tolist", "numpy", "cpu"))
        return function(*args, **kwargs or {})


def test_the_watch_sees_each_kind_of_wait():
    ones = torch.ones(2)
    with Waits() as waits, Reads() as reads:
        ones.sum().item(), ones[ones > 0], torch.tensor([1.0]), ones.tolist()
    assert (len(waits.found), len(reads.found)) == (3, 1)


@pytest.mark.parametrize(
    ("kind", "recipe"), [*((kind, None) for kind in TINY), ("vmrnet", "vmrnet_qvhighlights")]
)
def test_a_step_never_waits_for_the_device(monkeypatch, tiny, tmp_path, kind, recipe):
    step, found = Engine.step, []

    def watched(engine, batches, rate):
        with Waits() as waits, Reads() as reads:
            terms = step(engine, batches, rate)
        found.append(waits.found + reads.found)
        return terms

    monkeypatch.setattr(Engine, "step", watched)
    config = recipe and ROOT / "configs" / f"{recipe}.yaml"
    crossreel.train(kind, config, **tiny(kind, tmp_path, epochs=1, model__dropout=0.1))
    assert len(found) >= 4 and not any(found), found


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

"""`--tune`, on one worker. tests/cluster has it on two."""

import json

import numpy as np
import pytest
import torch
import transformers

import crossreel
from crossreel.core.data import tuned_features
from crossreel.core.inference.saved_model import SavedModel
from tests.helpers import assert_same_weights, last_checkpoint, logged

KINDS = ["vmrnet", "dual_encoding", "icca"]
LORA = {"tune": "lora", "tune_layers": 2, "optimizer__backbone_lr": 1e-3, "epochs": 1}
FULL = LORA | {"tune": "full"}


@pytest.mark.parametrize("kind", KINDS)
def test_both_towers_are_tuned_saved_alone_and_used(trained, sources, kind):
    run = trained(kind, **LORA)
    tuned = {n: w for n, w in last_checkpoint(run).weights.items() if n.startswith("backbone.")}
    assert all(".lora_" in name and (".2." in name or ".3." in name) for name in tuned)
    for side in ("vision", "text"):
        assert any(w.any() for name, w in tuned.items() if side in name and "lora_B" in name)
    results = json.loads((run / "results.json").read_text())
    assert crossreel.evaluate(data=sources / kind, model=run) == pytest.approx(
        results["test"], abs=0.02
    )


@pytest.mark.parametrize("kind", KINDS)
def test_passes_change_no_weight(trained, kind):
    assert_same_weights(trained(kind, **LORA, engine__pass_size=5), trained(kind, **LORA))


def test_cached_frozen_layers_train_like_those_run_in_every_step(
    tiny, trained, tmp_path, monkeypatch
):
    cached = trained("dual_encoding", **FULL)
    monkeypatch.setattr(tuned_features, "cache_limit", lambda: 0)
    options = tiny("dual_encoding", tmp_path / "run", **FULL, features__cache=tmp_path / "cache")
    crossreel.train("dual_encoding", **options)
    assert not list(tmp_path.glob("cache/*states*"))
    ours, theirs = (logged(run)[-1]["loss"] for run in (tmp_path / "run", cached))
    assert ours == pytest.approx(theirs, rel=5e-3)
    assert logged(trained("dual_encoding", **FULL, augment=True))[-1]["loss"] != pytest.approx(
        ours, rel=1e-4
    )


def test_accumulation_divides_the_towers_work_and_keeps_the_objective(trained):
    whole = trained("dual_encoding", **LORA)
    assert_same_weights(trained("dual_encoding", **LORA, engine__accumulation=2), whole)


def test_a_tuned_backbone_exports_as_a_plain_transformers_folder(trained, sources, tmp_path):
    run, out = trained("vmrnet", **LORA), tmp_path / "tuned"
    crossreel.export_backbone(run, out=out)
    model, original = map(transformers.AutoModel.from_pretrained, (out, sources / "backbone"))
    encoder = SavedModel.open(run).encoder(torch.device("cpu"))
    ids = transformers.AutoTokenizer.from_pretrained(out)(["red ball"], return_tensors="pt")[
        "input_ids"
    ]
    exported, before = (
        torch.nn.functional.normalize(own.get_text_features(input_ids=ids).pooler_output)[
            0
        ].detach()
        for own in (model, original)
    )
    np.testing.assert_allclose(
        next(encoder.encode_texts(["red ball"]))[0]["embedding"], exported, atol=1e-3
    )
    assert not torch.allclose(exported, before, atol=1e-3)
    assert crossreel.evaluate(data=sources / "vmrnet", backbone=out)
    with pytest.raises(crossreel.UserError, match="did not tune"):
        crossreel.export_backbone(trained("vmrnet"), out=tmp_path / "other")

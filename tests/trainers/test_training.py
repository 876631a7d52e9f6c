"""In-process training, on the real DeepSpeed engine."""

import json
import shutil
import signal
import subprocess
import sys
from itertools import groupby

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import crossreel
from crossreel import UserError
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.runtime import settings
from crossreel.trainers.engine.config import OptimizerConfig
from crossreel.trainers.engine.schedule import learning_rate
from crossreel.trainers.engine.task import task_type
from tests.helpers import ROOT, assert_same_weights, flags, interrupted, last_checkpoint, logged

KINDS = ["vmrnet", "icca", "dual_encoding"]
DROPOUT = {"model__dropout": 0.2}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_writes_what_the_docs_promise(trained, kind, tmp_path):
    run = trained(kind)
    rows, results = logged(run), json.loads((run / "results.json").read_text())
    assert {
        "step",
        "epoch",
        "loss",
        "samples_per_second",
        "data_wait_fraction",
        "flops_per_second",
    } <= rows[0].keys()
    assert results["val"] == SavedModel.open(run).facts["val"]
    assert results["test"].keys() == results["val"].keys()
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])
    crossreel.train(kind, config=run / "config.yaml", run=tmp_path / "again")
    assert_same_weights(tmp_path / "again", run, exactly=True)


@pytest.mark.parametrize(
    ("kind", "zero", "step"),
    [
        ("vmrnet", 0, 2),
        ("vmrnet", 1, 4),
        ("vmrnet", 3, 6),
        ("icca", 0, 3),
        ("icca", 2, 8),
        ("icca", 0, 10),
        ("dual_encoding", 2, 5),
    ],
)
def test_resume_after_ctrl_c_is_exact_with_dropout(
    monkeypatch, tiny, trained, tmp_path, kind, zero, step
):
    options = tiny(kind, tmp_path, engine__zero=zero, **DROPOUT)
    interrupted(monkeypatch, kind, options, step)
    assert last_checkpoint(tmp_path).position.step == step
    crossreel.train(kind, **options)
    whole = trained(kind, engine__zero=zero, **DROPOUT)
    assert_same_weights(tmp_path, whole, exactly=True)
    assert [row["step"] for row in logged(tmp_path)] == [row["step"] for row in logged(whole)]


def test_sigkill_during_a_checkpoint_write_loses_nothing(tiny, trained, tmp_path):
    options = tiny("vmrnet", tmp_path, checkpoint__every_steps=3, **DROPOUT)
    program = """
import os, pathlib, sys
from crossreel.cli import main
sync = os.fsync
def die_in_the_second_checkpoint(file):
    names = [path.suffix for path in pathlib.Path(sys.argv[1]).glob("checkpoints/*")]
    if sorted(names) == [".partial", ".safetensors"]:
        os.ftruncate(file, 1000)
        os.kill(os.getpid(), 9)
    sync(file)
os.fsync = die_in_the_second_checkpoint
main(["train", "vmrnet", *sys.argv[2:]])
"""
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path, *flags(options)], capture_output=True
    )
    assert done.returncode == -signal.SIGKILL, done.stderr
    crossreel.train("vmrnet", **options)
    assert_same_weights(tmp_path, trained("vmrnet", engine__zero=0, **DROPOUT), exactly=True)
    assert sorted(path.name[5:14] for path in (tmp_path / "checkpoints").iterdir()) == [
        "000000006",
        "000000008",
    ]


def test_a_damaged_last_checkpoint_is_named_and_passed_over(
    monkeypatch, tiny, trained, tmp_path, capsys
):
    options = tiny("vmrnet", tmp_path, checkpoint__every_steps=2)
    interrupted(monkeypatch, "vmrnet", options, 5)
    last = max((tmp_path / "checkpoints").iterdir())
    last.write_bytes(last.read_bytes()[:-1] + b"x")
    crossreel.train("vmrnet", **options)
    said = capsys.readouterr().err
    assert f"{last} is damaged" in said and "Resuming from step 4" in said
    assert_same_weights(tmp_path, trained("vmrnet"), exactly=True)


def test_a_full_disk_is_named_and_the_last_checkpoint_loads(tiny, trained, tmp_path):
    options = tiny("vmrnet", tmp_path / "run", checkpoint__every_steps=2)
    size = max((trained("vmrnet") / "checkpoints").iterdir()).stat().st_size * 2
    disk, kept = tmp_path / "run", tmp_path / "kept"
    disk.mkdir()
    mount = ["unshare", "--mount", "sh", "-c"]
    if subprocess.run([*mount, f"mount -t tmpfs none {disk}"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to make a small disk")
    script = f'mount -t tmpfs -o size={size} none {disk} && "$@"; '
    script += f"status=$?; cp -a {disk} {kept}; exit $status"
    train = [sys.executable, ROOT / "trainers/vmrnet.py", *flags(options)]
    done = subprocess.run([*mount, script, "-", *train], capture_output=True, text=True)
    assert done.returncode == 2 and "No space left on device" in done.stderr, done.stderr
    assert "Traceback" not in done.stderr
    crossreel.train("vmrnet", run=kept, resume=True)
    assert_same_weights(kept, trained("vmrnet"), exactly=True)


def test_a_non_finite_loss_never_reaches_a_checkpoint(tiny, tmp_path):
    options = tiny("vmrnet", tmp_path, optimizer__lr=1e30, checkpoint__every_steps=1)
    with pytest.raises(UserError, match="no longer finite"):
        crossreel.train("vmrnet", **options)
    saved = last_checkpoint(tmp_path)
    assert saved.position.step == 1
    assert all(
        tensor.isfinite().all() for tensor in (saved.weights | saved.optimizer_state).values()
    )


def test_another_run_never_overwrites_or_continues_this_one(tiny, trained, sources, tmp_path):
    run = shutil.copytree(trained("vmrnet"), tmp_path / "run")
    other = tmp_path / "other"
    crossreel.prepare_moments(
        videos=sources / "videos", train=sources / "train.jsonl", out=other, fps=1
    )
    for changes, message in (
        ({}, "finished run"),
        ({"model__width": 32, "resume": True}, r"model\.width was 16 and is now 32"),
        ({"data": other, "resume": True}, "other data"),
        ({"epochs": 3}, "epochs was 2 and is now 3"),
        ({"run": sources}, "never overwritten"),
    ):
        with pytest.raises(UserError, match=message):
            crossreel.train("vmrnet", **tiny("vmrnet", **{"run": run} | changes))
    assert_same_weights(run, trained("vmrnet"), exactly=True)
    crossreel.train("vmrnet", run=run, resume=True, epochs=3)
    assert last_checkpoint(run).position.step == 12


@pytest.mark.parametrize("kind", KINDS[1:])
def test_accumulation_is_refused_where_it_would_change_the_objective(tiny, tmp_path, kind):
    with pytest.raises(UserError, match="accumulation would change"):
        crossreel.train(kind, **tiny(kind, tmp_path, engine__accumulation=2))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("zero", [0, 3])
def test_bf16_trains_like_fp32(trained, kind, zero):
    losses = [
        logged(run)[-1]["loss"]
        for run in (trained(kind), trained(kind, engine__precision="bf16", engine__zero=zero))
    ]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.05)
    assert torch.nn.functional.linear is torch._C._nn.linear  # which ZeRO 3 replaces


def test_streamed_features_agree_with_cached_ones(trained):
    cached, streamed = trained("vmrnet"), trained("vmrnet", stream=True)
    assert [row["loss"] for row in logged(streamed)] == pytest.approx(
        [row["loss"] for row in logged(cached)], rel=2e-3
    )
    assert SavedModel.open(streamed).weights.keys() == SavedModel.open(cached).weights.keys()
    assert logged(trained("vmrnet", augment=True))[0]["loss"] != logged(streamed)[0]["loss"]


def test_unfrozen_layers_are_trained_saved_and_used(trained, sources):
    run = trained("vmrnet", model__unfrozen_layers=1, optimizer__lr=0.01, engine__zero=3)
    tuned = {
        name: weight
        for name, weight in SavedModel.open(run).weights.items()
        if name.startswith("vision.")
    }
    assert tuned and all(".layers.3." in name for name in tuned)
    untouched = crossreel.Finder(backbone=sources / "backbone").encoder.vision.tower
    assert not torch.equal(
        tuned["vision.tower.encoder.layers.3.mlp.fc1.weight"],
        untouched.encoder.layers[3].mlp.fc1.weight,
    )
    line = json.loads((run / "predictions_val.jsonl").read_text().splitlines()[0])
    best = crossreel.find(sources / "videos" / line["vid"], line["query"], model=run)[0]
    np.testing.assert_allclose(
        [best.start, best.end, best.score], line["pred_relevant_windows"][0], atol=0.02
    )


def test_training_starts_from_a_run_on_subtitles(tiny, sources, tmp_path):
    for number in range(3):
        (tmp_path / f"train00{number}.srt").write_text(
            "1\n00:00:02,000 --> 00:00:07,000\nred ball\n"
        )
    crossreel.prepare_moments(
        videos=sources / "videos", train=tmp_path, out=tmp_path / "data", fps=1
    )
    crossreel.train("vmrnet", **tiny("vmrnet", tmp_path / "first", data=tmp_path / "data", seed=5))
    crossreel.train(
        "vmrnet",
        **tiny("vmrnet", tmp_path / "second", init_from=tmp_path / "first", optimizer__lr=1e-9),
    )
    first, second = (SavedModel.open(tmp_path / name).weights for name in ("first", "second"))
    torch.testing.assert_close(first["embed_frames.weight"], second["embed_frames.weight"])
    assert not torch.equal(first["mean_query"], second["mean_query"])
    with pytest.raises(UserError, match="another architecture"):
        crossreel.train(
            "vmrnet",
            **tiny("vmrnet", tmp_path / "third", init_from=tmp_path / "first", model__width=32),
        )


def test_test_labels_change_neither_the_embeddings_nor_the_chosen_model(
    tiny, trained, sources, tmp_path
):
    rows = [json.loads(line) for line in (sources / "pairs.jsonl").read_text().splitlines()]
    for number, row in enumerate(rows):
        row["labels"] = [f"new{number % 2}"] if row["split"] == "test" else row["labels"]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    crossreel.prepare_pairs(source=tmp_path / "pairs.jsonl", images=sources, out=tmp_path / "data")
    results = crossreel.train("icca", **tiny("icca", tmp_path / "run", data=tmp_path / "data"))
    assert results["test"] != json.loads((trained("icca") / "results.json").read_text())["test"]
    ours, original = crossreel.PairEncoder(tmp_path / "run"), crossreel.PairEncoder(trained("icca"))
    assert ours.saved.facts == original.saved.facts  # the step, and the weights' checksum
    images = sorted(sources.glob("images/test*"))
    np.testing.assert_array_equal(ours.encode_images(images), original.encode_images(images))


def test_label_vectors_from_glove_or_the_backbone(tiny, trained, tmp_path):
    (tmp_path / "glove.txt").write_text(
        "".join(f"{w} {n} 1\n" for n, w in enumerate(["blue", "green", "red", "white", "yellow"]))
    )
    run = trained("icca", label_vectors=tmp_path / "glove.txt")
    assert SavedModel.open(run).weights["teacher.label_vectors"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert SavedModel.open(trained("icca", label_vectors="backbone")).weights[
        "teacher.label_vectors"
    ].shape == (5, 64)


def test_collapsed_embeddings_are_reported(tiny, sources, tmp_path, capsys):
    (tmp_path / "val.txt").write_text(
        "".join(f"val00{number}#enc#0 red ball\n" for number in range(3))
    )
    crossreel.prepare_captions(
        videos=sources / "videos",
        train=sources / "train.jsonl",
        val=tmp_path / "val.txt",
        out=tmp_path / "data",
        fps=1,
    )
    results = crossreel.train(
        "dual_encoding", **tiny("dual_encoding", tmp_path / "run", data=tmp_path / "data")
    )
    assert "collapsed" in capsys.readouterr().err
    assert results["val"]["t2v_R@1"] == 33.33


@pytest.mark.parametrize("recipe", sorted(path.name for path in (ROOT / "configs").iterdir()))
def test_the_papers_recipes_train(tiny, tmp_path, recipe):
    kind = next(kind for kind in KINDS if recipe.startswith(kind))
    wanted = settings.read_yaml(ROOT / "configs" / recipe)
    options = tiny(kind, tmp_path, epochs=6, fps=None)
    crossreel.train(kind, config=ROOT / "configs" / recipe, **options)
    used = settings.read_yaml(tmp_path / "config.yaml")
    recipe_only = {key: value for key, value in wanted.items() if key not in options}
    config_type = task_type(kind).config_type
    assert settings.build(config_type, [("", used), ("", recipe_only)], "") == settings.build(
        config_type, [("", used)], ""
    )
    for _, rows in groupby(logged(tmp_path), key=lambda row: row["phase"]):
        losses = [row["loss"] for row in rows if row["step"] % 4 == 0]
        assert losses[-1] < 0.98 * losses[0], losses


def test_plateau_halves_after_three_flat_epochs():
    config = OptimizerConfig(lr=1, schedule="plateau")
    rates = [learning_rate(config, 0, 9, [1, 2, 2, 1, 2][:epochs]) for epochs in (4, 5)]
    assert rates == pytest.approx([0.99**4, 0.5 * 0.99**5])

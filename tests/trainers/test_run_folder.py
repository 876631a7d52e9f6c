"""A run's files always describe the model that is stored with them."""

import errno
import json
import shutil
import uuid

import pytest
import torch

import crossreel
from crossreel import UserError
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.runtime import claim, settings, storage
from crossreel.trainers.engine.config import OptimizerConfig
from crossreel.trainers.engine.deepspeed_engine import _parameter_groups
from crossreel.trainers.engine.schedule import rates
from crossreel.trainers.vmrnet import MomentTask
from tests.helpers import assert_same_weights, at_step, interrupted, last_checkpoint, logged


class Killed(BaseException):
    """Like SIGKILL, leaves no chance to save."""


def fail(error):
    def action(*_):
        raise error

    return action


def stated(run):
    return settings.read_yaml(run / "config.yaml")


def test_a_second_launch_into_one_url_is_refused(monkeypatch, tiny):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.05)
    run = f"memory://{uuid.uuid4().hex}"

    def second():
        with pytest.raises(UserError, match="being written now"):
            crossreel.train("icca", run=run, resume=True, optimizer={"lr": 1e-5})

    with at_step(monkeypatch, 1, second):
        crossreel.train("icca", **tiny("icca", run))
    assert b"lr: 0.003" in storage.read_bytes(storage.locate(run) / "config.yaml")


def test_workers_whose_run_was_taken_over_write_no_model(monkeypatch, tiny, tmp_path):
    def take_over():
        record = json.loads((tmp_path / "run.json").read_text())
        (tmp_path / "run.json").write_text(json.dumps(record | {"launch": "another"}))

    with at_step(monkeypatch, 1, take_over), pytest.raises(UserError, match="another launch"):
        crossreel.train("vmrnet", **tiny("vmrnet", tmp_path))
    assert not {"model", "checkpoints"} & set(storage.names_in(tmp_path))


def test_interrupted_added_epochs_leave_no_old_figures(monkeypatch, trained, tmp_path):
    run = shutil.copytree(trained("vmrnet"), tmp_path / "run")
    interrupted(monkeypatch, "vmrnet", {"run": run, "resume": True, "epochs": 4}, 5)
    assert not [*run.glob("results*"), *run.glob("predictions*")]
    assert crossreel.train("vmrnet", run=run)["val"] == SavedModel.open(run).facts["val"]
    assert sum(row["samples"] for row in logged(run)) == 4 * 40


@pytest.mark.parametrize("teacher_kept", [True, False])
def test_added_epochs_train_the_teacher_on_and_the_student_anew(trained, tmp_path, teacher_kept):
    constant = {"optimizer__schedule": "constant"}
    run = shutil.copytree(trained("icca", **constant), tmp_path / "run")
    if not teacher_kept:
        next(run.glob("checkpoints/phase-*")).unlink()
    crossreel.train("icca", run=run, resume=True, epochs=3)
    whole = trained("icca", epochs=3, **constant)
    assert_same_weights(run, whole, exactly=True)
    assert [row["loss"] for row in logged(run)] == [row["loss"] for row in logged(whole)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"optimizer.lr": 1e-5}, "no step left"), ({"epochs": 1}, "only rise")],
)
def test_a_setting_that_would_not_be_used_is_not_recorded(trained, tmp_path, changes, message):
    run = shutil.copytree(trained("icca"), tmp_path / "run")
    with pytest.raises(UserError, match=message):
        crossreel.train("icca", run=run, resume=True, **changes)
    assert stated(run) == stated(trained("icca")) and (run / "results.json").exists()


def test_the_best_model_never_comes_from_discarded_steps(monkeypatch, tiny, tmp_path):
    scores = iter([5, 1, 9, 2, 3])  # the third epoch is lost, and done again
    monkeypatch.setattr(MomentTask, "score", lambda *_: next(scores))
    options = tiny("vmrnet", tmp_path, epochs=4, checkpoint__every_steps=10)
    first = []
    with (
        at_step(monkeypatch, 5, lambda: first.append(SavedModel.open(tmp_path))),
        at_step(monkeypatch, 14, fail(Killed)),
        pytest.raises(Killed),
    ):
        crossreel.train("vmrnet", **options)
    assert SavedModel.open(tmp_path).facts["epoch"] == 3
    crossreel.train("vmrnet", run=tmp_path, resume=True, optimizer={"lr": 1e-5})
    assert SavedModel.open(tmp_path).facts == first[0].facts


@pytest.mark.parametrize(
    ("method", "call", "error", "raised", "step"),
    [
        ("load", 4, FileNotFoundError(), FileNotFoundError, 3),
        ("load", 4, OSError(errno.EROFS, "Read-only file system"), UserError, 3),
        ("losses", 3, MemoryError(), MemoryError, 2),
        ("score", 2, KeyError(), KeyError, 8),
    ],
)
def test_any_failure_saves_the_finished_steps(
    monkeypatch, tiny, trained, tmp_path, method, call, error, raised, step
):
    real, calls = getattr(MomentTask, method), iter(range(1, 99))

    def failing(*arguments, **options):
        return (fail(error) if next(calls) == call else real)(*arguments, *options.values())

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(MomentTask, method, failing)
        crossreel.train("vmrnet", **tiny("vmrnet", tmp_path))
    assert last_checkpoint(tmp_path).position.step == step
    crossreel.train("vmrnet", run=tmp_path)
    assert_same_weights(tmp_path, trained("vmrnet"), exactly=True)
    for ours, whole in zip(logged(tmp_path), logged(trained("vmrnet")), strict=True):
        assert ours.keys() == whole.keys() and ours["loss"] == pytest.approx(whole["loss"])


def test_a_cache_that_cannot_be_written_is_replaced(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CROSSREEL_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert storage.user_cache().parent == tmp_path
    assert storage.user_cache().stat().st_mode & 0o077 == 0


def test_init_from_takes_that_runs_architecture(trained, sources, tmp_path):
    source = trained("vmrnet")
    options = {"data": sources / "vmrnet", "epochs": 1, "features.precision": "fp32"}
    crossreel.train("vmrnet", run=tmp_path, init_from=source / "model", **options)
    ours, theirs = SavedModel.open(tmp_path).config, SavedModel.open(source).config
    assert (ours["model"], ours["backbone"]) == (theirs["model"], theirs["backbone"])


def test_the_untrained_model_is_kept_if_no_epoch_beats_it(monkeypatch, tiny, tmp_path):
    scores = iter([3, 1, 2])
    monkeypatch.setattr(MomentTask, "score", lambda *_: next(scores))
    results = crossreel.train("vmrnet", **tiny("vmrnet", tmp_path, keep_untrained=True))
    facts = SavedModel.open(tmp_path).facts
    assert (facts["epoch"], facts["step"], facts["val"]) == (0, 0, results["val"])


def test_the_backbone_moves_at_its_own_rate(trained):
    def moved(**changes):
        options = {"model__unfrozen_layers": 1, "epochs": 1} | changes
        return SavedModel.open(trained("vmrnet", **options)).weights

    start, end = moved(optimizer__lr=1e-12, optimizer__backbone_lr=1e-12), moved()
    steps = {name: (end[name] - start[name]).abs().max() for name in end}
    assert 0 < max(s for name, s in steps.items() if name.startswith("vision.")) <= 4e-5
    assert max(steps.values()) > 1e-3
    config = OptimizerConfig(schedule="constant")
    assert [rates(config, step, 100, []).backbone for step in (0, 50)] == pytest.approx(
        [1e-6, 1e-5]
    )


def test_weight_decay_spares_norms_and_biases():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3))
    groups = _parameter_groups(dict(model.named_parameters()), OptimizerConfig())
    assert [p.shape for g in groups if g["weight_decay"] for p in g["params"]] == [(3, 2)]

"""Seeds, comparisons and trackers."""

import json
import shutil
import statistics

import pytest

import crossreel
from crossreel import UserError
from crossreel.cli import main
from tests.helpers import assert_same_weights, flags, interrupted, logged

METRIC = "MR-full-mAP"


@pytest.fixture(scope="module")
def group(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "a_b&c|d"
    main(["train", "vmrnet", *flags(tiny("vmrnet", run)), "--seeds", "0", "1"])
    return run


def test_each_seed_is_the_run_that_it_would_be_alone(group, trained):
    assert_same_weights(group / "seed-0", trained("vmrnet"), exactly=True)
    assert logged(group / "seed-0")[0]["loss"] != logged(group / "seed-1")[0]["loss"]


def test_stopped_seeds_go_on_and_share_one_feature_pass(monkeypatch, tiny, group, tmp_path, capsys):
    run = tmp_path / "run"
    monkeypatch.setenv("CROSSREEL_CACHE", str(tmp_path / "cache"))
    options = tiny("vmrnet", run, seeds=[0, 1])
    interrupted(monkeypatch, "vmrnet", options, 3)
    found = crossreel.train("vmrnet", run=run, resume=True)
    assert found["groups"][0]["seeds"] == [0, 1]
    assert_same_weights(run / "seed-1", group / "seed-1")
    before, _, after = capsys.readouterr().err.partition("Train epoch")
    assert "Encoding" in before and "Encoding" not in after
    for changes, message in (
        ({"seeds": [2], "batch_size": 5}, "batch_size was 13"),
        ({"seeds": [2, 2]}, "different whole numbers"),
        ({"seed": 2}, "not --seed"),
        ({"seeds": [2], "run": run / "seed-0"}, "one seed"),
    ):
        with pytest.raises(UserError, match=message):
            crossreel.train("vmrnet", **{"run": run} | changes)


def test_compare_gives_means_spreads_differences_and_curves(group, trained, capsys):
    other = trained("vmrnet", model__dropout=0.2, engine__zero=0)
    capsys.readouterr()
    main(["compare", str(group), str(other), str(group / "seed-1"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found == crossreel.compare([group, other])
    seeds, alone = found["groups"]
    each = [json.loads(file.read_text()) for file in sorted(group.glob("*/results.json"))]
    values = [own["test"][METRIC] for own in each]
    assert seeds["test"][METRIC]["mean"] == pytest.approx(statistics.mean(values), abs=1e-4)
    assert seeds["test"][METRIC]["std"] == pytest.approx(statistics.stdev(values), abs=1e-4)
    assert alone["test"][METRIC]["std"] is None and seeds["baselines"] == each[0]["baselines"]
    assert [own["settings"] for own in (seeds, alone)] == [{"model.dropout": d} for d in (0, 0.2)]
    assert alone["curves"][METRIC]["mean"] == [row[f"val/{METRIC}"] for row in logged(other)]


@pytest.mark.parametrize(
    ("form", "name", "sign"),
    [("text", "a_b&c|d", "±"), ("markdown", r"a\_b\&c\|d", "±"), ("latex", r"a\_b\&c$|$d", "pm")],
)
def test_tables_keep_names_as_text(group, form, name, sign):
    table = str(crossreel.compare(group, format=form))
    assert all(part in table for part in (name, sign, "zero-shot", "chance"))


def test_the_comparison_page_overlays_curves_and_replaces_only_itself(
    group, trained, tmp_path, page
):
    for _ in range(2):
        crossreel.compare(group, trained("vmrnet", stream=True), html=tmp_path / "all.html")
    page.goto((tmp_path / "all.html").as_uri())
    assert page.locator(".chart").first.locator("polyline").count() == 2
    assert group.name in page.inner_text(".legend")
    with pytest.raises(UserError, match="not a comparison"):
        crossreel.compare(group, html=group / "seed-0" / "report.html")


def test_unfinished_runs_are_named_and_other_folders_refused(group, tmp_path, capsys):
    copy = shutil.copytree(group, tmp_path / "copy")
    (copy / "seed-1" / "results.json").unlink()
    assert crossreel.compare(copy)["groups"][0]["seeds"] == [0]
    assert "seed-1" in capsys.readouterr().err
    with pytest.raises(UserError, match="holds no run"):
        crossreel.compare(tmp_path)


def test_mlflow_gets_a_resumed_runs_log_as_one_run(monkeypatch, tiny, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    client = pytest.importorskip("mlflow").MlflowClient()
    options = tiny("vmrnet", tmp_path / "run", tracker="mlflow")
    interrupted(monkeypatch, "vmrnet", options, 5)
    found = crossreel.train("vmrnet", **options)
    (run,) = client.search_runs([client.get_experiment_by_name("crossreel").experiment_id])
    history = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")]
    assert history == [(row["step"], row["loss"]) for row in logged(tmp_path / "run")]
    assert run.data.metrics["best/test/MR-full-R1_at_0.5"] == found["test"]["MR-full-R1@0.5"]
    assert (run.info.status, run.data.params["model.width"]) == ("FINISHED", "16")


def test_weights_and_biases_gets_the_log_offline(monkeypatch, tiny, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    wandb = pytest.importorskip("wandb")
    crossreel.train("vmrnet", **tiny("vmrnet", tmp_path / "run", tracker="wandb"))
    wandb.teardown()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    for text in ("model.width", "best/test/", *(row["loss"] for row in logged(tmp_path / "run"))):
        assert str(text).encode() in file.read_bytes()

"""crossreel as a library: models to load, and a model of one's own."""

import json

import numpy as np
import pytest
import torch

import crossreel
from tests.helpers import ROOT, TINY, command, logged

EXAMPLE = ROOT / "examples" / "moment_detr.py"


@pytest.mark.parametrize("kind", TINY)
def test_evaluate_gives_a_runs_own_figures(trained, sources, kind):
    results = json.loads((trained(kind) / "results.json").read_text())
    assert crossreel.evaluate(data=sources / kind, model=trained(kind)) == results["test"]
    with pytest.raises(crossreel.UserError, match="no dev split"):
        crossreel.evaluate(data=sources / kind, model=trained(kind), split="dev")


def test_a_loaded_moment_model_gives_what_find_gives(trained, sources):
    finder, model = crossreel.Finder(trained("vmrnet")), crossreel.load_model(trained("vmrnet"))
    video = finder.encode(sources / "videos" / "val000.mp4")
    inputs = model.collate([crossreel.Pair(video.features.arrays, *finder.encode_queries(["red"]))])
    with torch.no_grad():
        (found,) = model.decode(model(inputs), inputs, [video.features.duration], 1.0, 5)
    assert found.windows[0][:2] == [video.find("red")[0].start, video.find("red")[0].end]


def test_a_loaded_dual_encoder_trains_in_a_plain_loop(trained):
    model, rng = crossreel.load_model(trained("dual_encoding")).train(), np.random.default_rng(0)
    videos, texts = [rng.random((n, 64), np.float32) for n in (3, 5)], ["red ball", "blue ball"]
    before = model.video_spaces.norm.running_mean.clone()
    model(model.collate(videos, texts, rng.random((2, 64), np.float32))).trace().backward()
    assert not torch.equal(model.video_spaces.norm.running_mean, before)
    assert model.video_spaces.project.weight.grad.any()


def test_a_loaded_student_gives_the_pair_encoders_scores(trained):
    model, encoder = crossreel.load_model(trained("icca")), crossreel.PairEncoder(trained("icca"))
    images, texts = np.random.default_rng(0).random((2, 3, 64))
    expected = encoder.encode_texts(texts) @ encoder.encode_images(images).T
    np.testing.assert_allclose(model(model.collate(images, texts)).detach(), expected, atol=1e-5)


def test_a_model_from_outside_trains_evaluates_and_finds(sources, tmp_path):
    from examples import moment_detr

    model = {"width": 16, "heads": 2, "dropout": 0, "input_dropout": 0}
    data = {"data": sources / "vmrnet", "backbone": sources / "backbone", "run": tmp_path}
    results = crossreel.train("moment_detr", **data, model=model, epochs=8, optimizer={"lr": 3e-3})
    losses = [row["loss"] for row in logged(tmp_path) if "loss" in row]
    assert losses[-1] < 0.8 * losses[0]
    assert isinstance(crossreel.load_model(tmp_path), moment_detr.MomentDETR)
    line = json.loads((tmp_path / "predictions_val.jsonl").read_text().splitlines()[0])
    best = crossreel.find(sources / "videos" / line["vid"], line["query"], model=tmp_path)[0]
    assert [best.start, best.end] == pytest.approx(line["pred_relevant_windows"][0][:2], abs=0.05)

    arguments = "evaluate", "--data", sources / "vmrnet", "--model", tmp_path, "--json"
    assert "Add --plugin" in command(*arguments).stderr  # a model file never names code to run
    assert json.loads(command(*arguments, "--plugin", EXAMPLE).stdout) == results["test"]

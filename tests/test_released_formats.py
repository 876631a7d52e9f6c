"""What users stored with a release opens, whole, and gives the answers that it gave then.

`released/version_1.tar.xz` was written by commit 0f59cca, from generated videos and a tiny
backbone. Each stopped run is its finished namesake, interrupted in mid-epoch. Never remake it.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import crossreel
from tests.helpers import assert_same_weights

KINDS = ["vmrnet", "icca", "dual_encoding"]


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parent / "released" / "version_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name in ("answers.json", "config.json", "config.yaml", "index.json", "run.json"):
        for file in tmp_path.rglob(name):  # as if it had been written here
            file.write_text(file.read_text().replace("/srv/released", str(tmp_path)))
    return tmp_path


@pytest.fixture
def answers(stored):
    return json.loads((stored / "answers.json").read_text())


def assert_same_results(results, run):
    for split, metrics in json.loads((run / "results.json").read_text()).items():
        assert {name: results[split][name] for name in metrics} == pytest.approx(metrics, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stopped_run_resumes_to_the_weights_that_it_would_have_reached(stored, kind):
    results = crossreel.train(kind, run=stored / "stopped" / kind, resume=True)
    assert_same_weights(stored / "stopped" / kind, stored / "finished" / kind)
    assert_same_results(results, stored / "finished" / kind)


@pytest.mark.parametrize(
    ("run", "data"),
    [*zip(KINDS, KINDS, strict=True), ("dual_encoding_bigfile", "bigfile"), ("icca_mat", "mat")],
)
def test_a_model_scores_on_its_data_as_it_did(stored, run, data):
    model = stored / "finished" / run
    splits = json.loads((model / "results.json").read_text())
    results = {
        s: crossreel.evaluate(data=stored / "data" / data, split=s, model=model) for s in splits
    }
    assert_same_results(results, model)


def test_models_find_the_same_moments(stored, answers):
    for name, windows in answers["find"].items():
        video, model = stored / "videos" / "val000.mp4", stored / "finished" / name
        found = crossreel.find(video, answers["query"], model=model)
        np.testing.assert_allclose([[m.start, m.end, m.score] for m in found], windows, atol=0.011)


def test_a_student_gives_the_same_scores(stored, answers):
    encoder = crossreel.PairEncoder(stored / "finished" / "icca")
    texts = encoder.encode_texts([answers["query"], "a blue ball"])
    images = encoder.encode_images(sorted(stored.glob("images/test*")))
    np.testing.assert_allclose(texts @ images.T, answers["pair_scores"], atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_gives_the_same_best_hit(stored, answers, kind):
    best = crossreel.search(stored / "indexes" / kind, answers["query"])[0]
    before = answers["search"][kind][0]
    if kind == "dual_encoding":  # it ranks the videos, and today's zero-shot rule places the moment
        before = {"video": before["video"]}
    for name, value in before.items():
        assert getattr(best, name) == pytest.approx(value, abs=0.011), name


@pytest.mark.parametrize("kind", [*KINDS, "zero_shot"])
def test_an_index_is_whole_and_needs_no_new_encoding(stored, answers, kind, capsys):
    folder = stored / ("images" if kind == "icca" else "videos")
    crossreel.index(folder, out=stored / "indexes" / kind)
    assert " 0 encoded" in capsys.readouterr().err
    hits = crossreel.search(stored / "indexes" / kind, answers["query"], top=200)
    files = {getattr(hit, "video", None) or hit.image for hit in hits}
    assert files == {str(file) for file in folder.iterdir() if file.suffix != ".txt"}

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossreel
from benchmarks.baselines import metrics as plain
from crossreel.core.metrics import retrieval
from crossreel.core.metrics.evaluate import score
from crossreel.core.types import Prediction, Query

windows = st.tuples(st.integers(0, 20), st.integers(1, 40)).map(lambda w: (w[0], w[0] + w[1]))
cases = st.tuples(
    st.lists(windows, min_size=1, max_size=3, unique=True),
    st.lists(st.tuples(windows, st.sampled_from([0.1, 0.5, 0.9])), min_size=1, max_size=12),
    st.dictionaries(
        st.integers(0, 5), st.lists(st.integers(0, 4), min_size=3, max_size=3), min_size=1
    ),
    st.lists(st.sampled_from([-1.0, 0.0, 0.5, 1.0]), min_size=1, max_size=8),
)


def test_official_qvhighlights_figures(shared_data):
    folder = shared_data / "qvhighlights"
    official = json.loads((folder / "sample_val_preds_metrics_raw.json").read_text())["brief"]
    ours = crossreel.evaluate(
        predictions=folder / "sample_val_preds.jsonl",
        annotations=folder / "highlight_val_release.jsonl",
    )
    assert {name: ours[name] for name in official} == official


@given(st.lists(cases, min_size=1, max_size=4))
def test_equal_to_the_protocol_written_as_loops(listed):
    queries = [Query(0, "", "", truth, 12.0, rated) for truth, _, rated, _ in listed]
    predictions = [
        Prediction([[*w, s] for w, s in found], saliency) for _, found, _, saliency in listed
    ]
    ours, expected = score(queries, predictions), plain.moment_metrics(queries, predictions)
    assert {name: ours[name] for name in expected} == pytest.approx(expected, abs=0.011)


def test_mismatched_files_are_refused_and_absent_queries_miss(tmp_path):
    (tmp_path / "a.txt").write_text("v 0 4##a\nv 4 8##b\n")

    def evaluate(**line):
        (tmp_path / "p.jsonl").write_text(
            json.dumps({"pred_relevant_windows": [[0, 4, 1]], **line})
        )
        return crossreel.evaluate(predictions=tmp_path / "p.jsonl", annotations=tmp_path / "a.txt")

    assert evaluate(qid=0, vid="v.mp4")["MR-full-R1@0.7"] == 50
    for line in ({"qid": 2}, {"qid": 0, "vid": "other"}):
        with pytest.raises(crossreel.UserError, match="same split"):
            evaluate(**line)


@pytest.mark.parametrize("labels", [3, 70])
def test_map_equals_the_usual_loop_across_blocks(monkeypatch, labels):
    monkeypatch.setattr(retrieval, "_SCORES_PER_PRODUCT", 1000)
    monkeypatch.setattr(retrieval, "_SCORES_PER_SORT", 300)
    rng = np.random.default_rng(0)
    arrays = [
        rng.normal(size=(37, 8)),
        rng.random((37, labels)) < 0.1,
        rng.normal(size=(90, 8)),
        rng.random((90, labels)) < 0.1,
    ]
    ours = retrieval.label_precision(*arrays, k=10)
    assert ours.mean_average == pytest.approx(plain.mean_average_precision(*arrays))
    assert ours.mean_average_at_k == pytest.approx(plain.mean_average_precision(*arrays, k=10))


def test_precision_recall_by_hand():
    gallery = np.array([[1, 0.1], [1, 0.2], [1, 0.3], [1, 0.4]])
    found = retrieval.label_precision(
        np.eye(2)[:1], np.ones((1, 1)), gallery, np.array([[1], [0], [0], [1]])
    )
    assert found.at_recall == [1.0] * 10 + [0.5] * 10


def test_constant_scores_give_chance_even_with_relevant_items_first():
    labels = np.repeat(np.eye(10), 200, 0)
    found = retrieval.label_precision(np.ones((200, 4)), labels[:200], np.ones((2000, 4)), labels)
    assert found.mean_average == pytest.approx(0.1, abs=0.02)
    ranks = retrieval.first_hit_ranks(np.zeros((200, 200)), np.eye(200, dtype=bool))
    assert retrieval.recall_metrics(ranks) == {"R@1": 0.5, "R@5": 2.5, "R@10": 5.0, "MedR": 100.5}

"""report.html in a browser, and the figures and mistakes on it."""

import json
import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossreel
from crossreel.core.data.dataset import Dataset
from crossreel.core.inference.timeline import clock
from crossreel.core.types import MISS, Outcome, Prediction, Query
from crossreel.trainers.reports import live, results
from crossreel.trainers.reports.mistakes import contents, ranking
from crossreel.trainers.reports.mistakes.moments import MomentReview
from tests.helpers import at_step, check_report, interrupted, logged, wait_until

KINDS = ["vmrnet", "icca", "dual_encoding"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_has_a_report_while_running_when_stopped_and_when_finished(
    monkeypatch, tiny, tmp_path, page, kind
):
    run, running = tmp_path / "run", tmp_path / "running.html"
    report = run / "report.html"

    def watch(row):
        if any(name.startswith("val/") for name in row) and not running.exists():
            wait_until(lambda: "best on val so far" in report.read_text(), 60)
            shutil.copy(report, running)

    monkeypatch.setattr(live, "SECONDS_BETWEEN_WRITES", 0.01)
    monkeypatch.setattr(live, "_MOST_OF_THE_TIME", 0.5)
    stop = 14 if kind == "icca" else 6
    interrupted(monkeypatch, kind, tiny(kind, run, on_log=watch), stop)
    check_report(page, running, "Running")
    check_report(page, report, "Stopped")
    assert f"step {stop} of" in page.inner_text("#status")
    assert "--resume" in page.inner_text("#message")

    found = crossreel.train(kind, run=run)
    check_report(page, report, "Finished")
    assert f"epoch {found['chosen']['epoch']}" in page.inner_text("#chosen")
    for split in ("val", "test"):
        for name in ("model", "zero-shot", "chance"):
            row = page.locator(f"#{split} tr", has=page.get_by_text(name, exact=True))
            figures = found[split] if name == "model" else found["baselines"][name][split]
            shown = map(float, row.locator("td span").all_inner_texts())
            assert [*shown] == pytest.approx([figures[m] for m in found["headline"]], abs=0.006)
            for metric, (low, high) in found["intervals"][name][split].items():
                assert low - 0.01 <= figures[metric] <= high + 0.01
        assert (run / f"predictions_{split}.jsonl").read_text()
    assert page.locator(".counts").count() and page.locator(".card img").count()
    times = page.locator("#times th").all_inner_texts()
    assert {"start-up", "steps", "final evaluation"} <= set(times)
    terms = {name[5:] for row in logged(run) for name in row if name.startswith("loss/")}
    assert terms <= set(page.locator("dt").all_inner_texts())
    if kind == "icca":
        assert {"The teacher's loss", "The student's loss"} <= set(
            page.locator(".chart figcaption").all_inner_texts()
        )


def test_added_epochs_replace_the_final_page_and_divergence_is_told(trained, tmp_path, page):
    run = shutil.copytree(trained("vmrnet"), tmp_path / "run")
    with pytest.raises(crossreel.UserError, match="no longer finite"):
        crossreel.train("vmrnet", run=run, resume=True, epochs=4, optimizer={"lr": 1e30})
    check_report(page, run / "report.html", "Failed")
    assert "no longer finite" in page.inner_text("#message") and not page.locator("#test").count()
    assert "step 8: optimizer.lr was 0.003" in page.inner_text("body")


def test_a_slow_report_does_not_hold_up_the_steps(monkeypatch, tiny, tmp_path):
    render, stepping, stuck, done = live.render, *(threading.Event() for _ in range(3))

    def slow(*arguments):
        if stepping.is_set() and not done.is_set():
            stuck.set()
            released.append(done.wait(60))
        return render(*arguments)

    released = []
    monkeypatch.setattr(live, "SECONDS_BETWEEN_WRITES", 0.01)
    monkeypatch.setattr(live, "_MOST_OF_THE_TIME", 1)
    monkeypatch.setattr(live, "render", slow)
    with (
        at_step(monkeypatch, 1, lambda: stepping.set() or stuck.wait(60)),
        at_step(monkeypatch, 8, done.set),
    ):
        crossreel.train("vmrnet", **tiny("vmrnet", tmp_path))
    assert released == [True]


def test_times_add_up_to_the_run(tiny, tmp_path, page):
    started = time.perf_counter()
    crossreel.train("vmrnet", **tiny("vmrnet", tmp_path))
    elapsed = time.perf_counter() - started
    page.goto((tmp_path / "report.html").as_uri())
    total = float(page.locator("#times progress").first.get_attribute("max"))
    assert 0.5 * elapsed < total <= elapsed


def test_users_text_stays_text_and_keeps_its_direction(sources, tiny, tmp_path, page):
    texts = ["<script>document.title='run'</script><img src=x>", "كرة حمراء 2"]
    lines = [f"val00{number} 1 5##{text}\n" for number, text in enumerate(texts)]
    (tmp_path / "val.txt").write_text("".join(lines), encoding="utf-8")
    splits = {"train": sources / "train.jsonl", "val": tmp_path / "val.txt"}
    crossreel.prepare_moments(videos=sources / "videos", out=tmp_path / "data", fps=1, **splits)
    crossreel.train("vmrnet", **tiny("vmrnet", tmp_path / "named", data=tmp_path / "data"))
    check_report(page, tmp_path / "named" / "report.html", "Finished")
    assert page.title() == "named"
    assert sorted(page.locator(".card figcaption").all_inner_texts()) == texts
    assert page.locator(".card figcaption:dir(rtl)").all_inner_texts() == texts[1:]
    assert page.locator(".card .note:dir(ltr) > bdi").count() == 2


def test_the_most_confident_mistakes_come_from_different_videos():
    cases = [  # a video, the first window and its score; the truth is 10 to 20
        ("a", 40, 50, 0.9),
        ("a", 0, 60, 0.8),
        ("b", 12, 14, 0.2),
        ("c", 17, 27, 0.7),
        ("d", 10, 20, 0.99),
    ]
    queries = [Query(n, f"q{n}", case[0], [(10, 20)]) for n, case in enumerate([*cases, ("e",)])]
    answers = [*(Prediction([list(case[1:])], []) for case in cases), MISS]
    data = SimpleNamespace(parts={}, videos={name: {"duration": 60} for name in "abcd"})
    wrong, right = MomentReview(data, queries, answers).findings().sections
    assert [card.query for card in wrong.cards] == ["q0", "q3", "q2"]
    assert [card.query for card in right.cards] == ["q4"]
    kinds = ["Elsewhere", "Shifted", "Too short"]
    assert [card.note.partition(",")[0] for card in wrong.cards] == kinds
    assert list(wrong.counts.values()) == [1] * 6


@pytest.mark.parametrize(
    ("window", "seconds"), [((2.5, 5.2), [3, 4, 5]), ((4, 12), [5, 7, 9, 11]), ((3.2, 3.4), [3])]
)
def test_frames_come_from_inside_the_window(sources, window, seconds):
    data = Dataset(sources / "vmrnet", "moments")
    frames = contents(data, data.queries("val")[0].video, window)
    assert [frame.text for frame in frames] == [*map(clock, seconds)]


def test_a_transcripts_words_stand_in_for_frames(tmp_path):
    cues = [f"00:0{n}.000 --> 00:0{n + 2}.000\nline {n}\n\n" for n in (0, 3, 6)]
    (tmp_path / "a.vtt").write_text("WEBVTT\n\n" + "".join(cues))
    (tmp_path / "q.txt").write_text("a 3 5##three")
    splits = {"train": tmp_path / "q.txt", "val": tmp_path / "q.txt"}
    crossreel.prepare_moments(transcripts=tmp_path, out=tmp_path / "data", **splits)
    said = contents(Dataset(tmp_path / "data", "moments"), "a", (2.5, 5.5))
    assert [item.text for item in said] == ["line 3"]


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 30))
def test_answers_agree_with_a_plain_sort(seed, queries, gallery):
    rng = np.random.default_rng(seed)
    scores, right = rng.normal(size=(queries, gallery)), rng.random((queries, gallery)) < 0.2
    for answer in ranking.answers(queries, gallery, lambda rows: (scores[rows], right[rows])):
        order = np.argsort(-scores[answer.query])
        hits = np.flatnonzero(right[answer.query, order])
        assert answer.found == order[:10].tolist()
        assert answer.rank == (hits[0] + 1 if len(hits) else 0)


def test_the_predictions_file_gives_the_recall(trained):
    run = trained("dual_encoding")
    lines = [*map(json.loads, (run / "predictions_val.jsonl").read_text().splitlines())]
    recall = json.loads((run / "results.json").read_text())["val"]["t2v_R@5"]
    assert 100 * np.mean([line["rank"] <= 5 for line in lines]) == pytest.approx(recall, abs=0.01)


def test_intervals_resample_videos_and_a_gain_of_one_query_is_no_result():
    def outcome(hits, groups):
        return Outcome({"R": hits.mean()}, groups, {"R": hits})

    def intervals(**outcomes):
        found = results.assemble({"val": outcomes})["intervals"]
        return {name: own["val"]["R"] for name, own in found.items()}

    hits, videos = np.repeat([0.0, 100.0] * 50, 4), np.repeat(np.arange(100), 4)
    better = np.append(100, hits[1:])
    found = intervals(model=outcome(better, videos), chance=outcome(hits, videos))
    assert found["chance"] == pytest.approx([50 - 9.8, 50 + 9.8], abs=1.5)  # 1.96 standard errors
    assert found["gain over chance"][0] == 0 < found["gain over chance"][1] <= 1
    alone = intervals(model=outcome(hits, np.arange(400)))
    assert alone["model"] == pytest.approx([50 - 4.9, 50 + 4.9], abs=0.8)

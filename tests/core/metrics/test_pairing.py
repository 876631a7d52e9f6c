import json
from itertools import permutations

import pytest

from crossreel import UserError
from crossreel.core.metrics.evaluate import evaluate_files

ROWS = [("x/a.1", "opens", 0, 5), ("x/a.1", "waves", 10, 15), ("x/a.2", "waves", 20, 25)]


@pytest.fixture
def recall(tmp_path):
    def recall(rows, more_headings="", predicted=ROWS, split=None):
        lines = (
            {"qid": n, "query": text, "vid": f"{video}.mp4", "pred_relevant_windows": [[a, b, 1]]}
            for n, (video, text, a, b) in enumerate(predicted)
        )
        (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
        table = "\n".join(",".join(map(str, row)) for row in rows)
        (tmp_path / "a.csv").write_text(f"video,query,start,end{more_headings}\n{table}")
        return evaluate_files(tmp_path / "p.jsonl", tmp_path / "a.csv", None, split)[
            "MR-full-R1@0.7"
        ]

    return recall


def test_the_order_of_rows_does_not_matter(recall):
    assert {recall(rows) for rows in permutations(ROWS)} == {100}


def test_another_query_is_never_scored_in_a_querys_place(recall):
    reworded = [("x/a.1", "a door opens", 0, 5), *ROWS[1:]]
    with pytest.raises(UserError, match="has no 'a door opens'"):
        recall(ROWS, predicted=reworded)
    with_ids = [(*row, n) for n, row in enumerate(ROWS)]
    assert recall(with_ids, ",qid", reworded) == 100
    with pytest.raises(UserError, match="has no qid 0 'waves'"):
        recall(with_ids, ",qid", [ROWS[1]])


def test_only_the_predicted_split_is_scored(recall):
    rows = [(*row, split) for row, split in zip(ROWS, ["train", "val", "val"], strict=True)]
    assert recall(rows, ",split", ROWS[1:]) == recall(rows, ",split", split="val") == 100
    assert recall(rows, ",split", ROWS[2:]) == 50
    with pytest.raises(UserError, match="covers the train and val rows"):
        recall(rows, ",split")

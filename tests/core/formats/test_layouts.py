"""Published data sets, in the shapes of their releases, and users' own columns."""

import csv
import datetime
import io
import json
import tarfile
import tracemalloc

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import crossreel
from crossreel import UserError
from crossreel.core.formats import records
from crossreel.core.formats.annotations import parse_queries, read_moment_splits, read_queries
from crossreel.core.formats.captions import read_captions
from crossreel.core.types import Query

sharing_a_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
WANTED = [("v", "a door opens", [(5, 10)]), ("v", "she sits", [(10, 25)])]
TEXTS = [text for _, text, _ in WANTED]


def seen(queries):
    return [(query.video, query.text, query.windows) for query in queries]


def each(make):
    return [make(text, *windows[0]) for _, text, windows in WANTED]


def ego4d(queries):
    clip = {"clip_uid": "v", "clip_start_sec": 0, "clip_end_sec": 480, "video_start_sec": 100}
    clip["annotations"] = [{"language_queries": queries, "annotation_uid": "a"}]
    return {"description": "NLQ", "videos": [{"video_uid": "w", "split": "val", "clips": [clip]}]}


def ego4d_query(text, start, end):
    whole = {"video_start_sec": start + 100, "video_end_sec": end + 100, "video_start_frame": 9}
    return {"query": text, "clip_start_sec": start, "clip_end_sec": end, **whole}


PUBLISHED = {
    "TACoS": {
        "v": {"timestamps": [[147, 294], [294, 735]], "sentences": TEXTS, "fps": 29.4}
        | {"num_frames": 900}
    },
    "DiDeMo": [
        {"video": "v", "description": text, "times": times, "annotation_id": n, "num_segments": 6}
        for n, (text, times) in enumerate(
            zip(TEXTS, ([[0, 0], [1, 1], [1, 1], [1, 2]], [[2, 4]] * 4), strict=True)
        )
    ],
    "YouCook2": {
        "database": {
            "v": {
                "duration": 99.5,
                "subset": "training",
                "annotations": each(lambda t, a, b: {"segment": [a, b], "id": 0, "sentence": t}),
            },
            "bare": {"duration": 5, "subset": "training", "annotations": []},
        }
    },
    "TVR": each(lambda t, a, b: {"vid_name": "v", "ts": [a, b], "desc": t, "desc_id": a}),
    "Ego4D": ego4d([*each(ego4d_query), {"clip_start_sec": 1, "clip_end_sec": 2}]),
    "by video": {"v": each(lambda t, a, b: {"text": t, "startTime": a, "endTime": b})},
    "by query": {
        f"q{n}": row
        for n, row in enumerate(each(lambda t, *w: {"movie": "v", "sentence": t, "timestamps": w}))
    },
    "parallel": {"video": "v", "captions": TEXTS, "start": [5, 10], "end": [10, 25]},
    "described": {
        "video": "v",
        "description": "the whole video",
        "events": each(lambda t, a, b: {"caption": t, "from": a, "to": b}),
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_moments(write, name):
    assert seen(read_queries(write("a.json", PUBLISHED[name]))) == WANTED


def test_a_video_may_have_any_name(write):
    names = ["events", "test", "data", "v"]
    for row in ({"sentences": ["q"]}, {"duration": 9, "annotations": [{"sentence": "q"}]}):
        splits = read_moment_splits({"train": write("a.json", dict.fromkeys(names, row))})
        assert [query.video for query in splits["train"]] == names


def test_ego4d_on_whole_videos_and_its_unannotated_test_split(write):
    columns = "video=video_uid,start=video_start_sec,end=video_end_sec"
    whole = read_queries(write("a.json", PUBLISHED["Ego4D"]), columns)
    assert seen(whole)[0] == ("w", "a door opens", [(105, 110)])
    assert seen(read_queries(write("t.json", ego4d([{"query": "q"}])))) == [("v", "q", [])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "msvd.csv",
            "VideoID,Start,End,WorkerID,Source,AnnotationTime,Language,Description\n"
            "abcdefghij-,5,15,1,clean,9,English,one\nabcdefghij-,5,15,2,clean,9,French,un\n"
            "abcdefghij-,5,15,3,clean,9,English,\nabcdefghij-,5,15,4,clean,9,English,two\n",
        ),
        ("msvd.txt", "# A comment\n#\n\nabcdefghij-_5_15 one\nabcdefghij-_5_15 two\n"),
        ("vatex.json", [{"videoID": "abcdefghij-_5_15", "enCap": ["one", "two"], "chCap": ["一"]}]),
        ("by_id.json", {"abcdefghij-_5_15": ["one", "two"]}),
        ("numbered.csv", "video,caption_1,caption_2,caption_3\nabcdefghij-_5_15,one,two,\n"),
        ("pandas.csv", ",video,captions\n0,abcdefghij-_5_15,\"['one', 'two']\"\n"),
        (
            "msrvtt.json",
            {"video_id": "abcdefghij-_5_15", "caption": ["one", "two"], "url": "", "category": 1}
            | {"start time": 137.7, "end time": 149.4},
        ),
    ],
)
def test_published_captions_describe_whole_clips(write, name, content):
    captions = read_captions({"train": write(name, content)})["train"]
    assert seen(captions) == [("abcdefghij-_5_15", text, []) for text in ("one", "two")]


def test_a_hugging_face_video_folder(write, tmp_path):
    write("train/metadata.jsonl", {"file_name": "1.mp4", "text": "one"})
    write("validation/metadata.csv", "file_name,caption\n1.mp4,two")
    (tmp_path / "test").mkdir()
    table = pyarrow.table({"file_name": ["1.mp4"], "text": ["three"]})
    pyarrow.parquet.write_table(table, tmp_path / "test" / "metadata.parquet")
    assert {split: seen(own) for split, own in read_captions({"train": tmp_path}).items()} == {
        "train": [("train/1.mp4", "one", [])],
        "val": [("validation/1.mp4", "two", [])],
        "test": [("test/1.mp4", "three", [])],
    }


@pytest.mark.parametrize(
    ("headings", "cells", "columns"),
    [
        ("startTime,endTime", "90,120", None),
        ("start_s,end_s", "90,120", None),
        ("start_timestamp,stop_timestamp,start_frame,stop_frame", "00:01:30.00,2:00,1,2", None),
        ("From,To", "90,120", None),
        ("Time In,Time Out", "1:30,2:00", None),
        ("clip_start,clip_end,duration", "90,120,30", None),
        ("Start (mm:ss),End (mm:ss)", "1:30,2:00", None),
        ("start (ms),end (ms)", "90000,120000", None),
        ("Start [min],End [min]", "1.5,2:00", None),
        ("start,end,unit", "90000,120000,ms", None),
        ("start_frame,end_frame,fps", "2250,3000,25", None),
        ("start_frame,end_frame", "2250,3000", "fps=25"),
        ("start,end,fps", "90,120,25", "unit=s"),
        ("timestamp", '"[90, 120]"', None),
        ("time", "1:30 - 2:00", None),
        ("a,b", "90000,120000", "start=a, end=b, unit=ms"),
        ("start,duration", "90,30", "length=duration"),
        ("start,end,offset", "90,120,0", "ignore=offset"),
    ],
)
def test_times_under_any_heading(write, headings, cells, columns):
    path = write("a.csv", f"video,caption,{headings}\nv,q,{cells}")
    assert read_captions({"train": path}, columns=columns)["train"] == [
        Query("", "q", "v", [(90, 120)])
    ]


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("video,query,a_time,b_time\nv,q,1,2", None, "'a_time' looks like a time"),
        ("video,query,inicio,fin\nv,q,1,2\nv,r,0:03,0:09", None, "'inicio' and 'fin'"),
        ('{"vid": "v", "query": "q", "gt": [1, 2]}', None, "windows=gt"),
        ("video,query,start,end_ms\nv,q,1,2000", None, "only one time has a unit"),
        ('{"vid": "v", "ts": [9, 20], "events": [{"text": "q", "ts": [1, 2]}]}', None, "around it"),
        ("video,query,start,end,offset\nv,q,1,2,60", None, "'offset' may change"),
        ("video,query,start,end,start2,end2\nv,q,1,2,3,4", None, "'start2' may change"),
        ("video,query,start,end,start\nv,q,1,2,3", None, "'start.1' may change"),
        ("video,query,start,end,is_negative\nv,q,1,2,1", None, "'is_negative' may change"),
        ("video,query,start,duration\nv,q,1,2", None, "no column gives the end"),
        ("video,query,start_frame,end_frame\nv,q,1,2", None, "need a frame rate"),
        ("video,query,start,end,fps\nv,q,30,60,30", None, "may be frame numbers"),
        ("video,caption,sentence\nv,q,r", None, "could both be the query"),
        ("video,query,start,end,subset\nv,q,1,2,kitchen", None, "the split 'kitchen'"),
        ("video,query,start,end\nv,q,1,2\nv,q,none,", None, "line 3.*also said to be absent"),
        ("video,query,start,end\nv,q,1,none", None, "'none' is not a time"),
        ("video_id,start,end,what\nv,1,2,q", None, "line 1: 'query' is missing.*end, what"),
        ("Title\nfoo;bar\nv;q", None, "line 2: 'video' is missing; there is foo, bar"),
        ("video,query\nv,q", "strat=a", "Did you mean 'start'"),
        ("video,query\nv,q", "start=x,end=y", "names 'x'"),
        ("video,query,start,end\nv,q,1,2", "unit=beats", "the unit 'beats'"),
        ('{"v": {"timestamps": [[1, 2]], "sentences": ["a", "b"]}}', None, "2 sentences"),
        ('{"v": {"timestamps": [], "sentences": ["a", "b"]}}', None, "2 sentences"),
        ('{"v": {"sentences": ["a"]}, "w": {"sentnces": ["b"]}}', None, "w: 'query' is missing"),
    ],
    ids=range(24),
)
def test_what_would_change_the_meaning_is_refused_by_name(write, text, columns, message):
    with pytest.raises(UserError, match=message):
        read_queries(write("a.txt", text), columns)


def test_files_that_are_not_text_are_named_for_what_they_are(write, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(write("a.csv", "video,query\nv,q"), "a.csv")
    (tmp_path / "renamed.csv").write_bytes((tmp_path / "a.tar").read_bytes())
    for path, message in {
        tmp_path / "a.tar": "is an archive",
        tmp_path / "renamed.csv": "binary data",
        write("a.xls", ""): "Save it as .xlsx",
        write("a.xlsx", "video,query"): "as an Excel workbook",
    }.items():
        with pytest.raises(UserError, match=message):
            read_queries(path)


def test_absent_moments_differ_from_unlabelled_ones_and_are_stored(write):
    table = "video,query,start,end\nv,a,None,none\nv,b,,\nv,c,1,2"
    lines = [{"relevant_windows": []}, {}, {"relevant_windows": [[1, 2]]}]
    lines = [{"vid": "v", "query": text} | line for text, line in zip("abc", lines, strict=True)]
    queries = read_queries(path := write("a.csv", table))
    assert [query.absent for query in queries] == [True, False, False]
    assert read_queries(write("a.json", lines)) == queries
    assert parse_queries(path, "\n".join(json.dumps(q.to_json()) for q in queries)) == queries
    assert [query.text for query in read_captions({"train": path})["train"]] == ["b", "c"]


def test_files_supply_their_own_splits(write):
    def texts(**files):
        return {s: [q.text for q in own] for s, own in read_moment_splits(files).items()}

    mixed = write("a.csv", "video,query,Subset\nu,a,training\nv,b,Validation\nw,c,test\nx,d,")
    val = write("val.csv", "video,query,split\ny,e,val")
    assert texts(train=mixed) == {"train": ["d", "a"], "val": ["b"], "test": ["c"]}
    assert texts(train=mixed, val=val) == {"train": ["d", "a"], "val": ["e"], "test": ["c"]}
    assert texts(train=mixed, val=mixed) == texts(train=mixed)
    assert texts(train=mixed, test=val)["test"] == ["e"]
    with pytest.raises(UserError, match="no train queries, only val"):
        texts(train=val)
    row = [{"video": "v", "query": "a"}]
    assert texts(train=write("a.json", {"train": row, "dev": row})) == {
        "train": ["a"],
        "val": ["a"],
    }


def test_one_mapping_serves_a_test_file_with_no_times(write):
    files = {"train": write("a.csv", "c,w,a,b\nv,q,1,2"), "test": write("b.csv", "c,w\nv,r")}
    splits = read_moment_splits(files, "video=c,query=w,start=a,end=b")
    assert seen(splits["train"] + splits["test"]) == [("v", "q", [(1, 2)]), ("v", "r", [])]


def test_excel_cells_mean_what_they_show(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the labels"])
    for title in ("train", "val"):
        sheet = book.create_sheet(title)
        for row in (["Batch 3"], [], ["Video", "Query", "Start", "End"]):
            sheet.append(row)
        sheet.append([7, "typed 1:15", datetime.time(1, 15), datetime.time(0, 1, 20, 500_000)])
        sheet.append(["v", 1984, 0, datetime.timedelta(hours=1, seconds=2)])
        sheet["A4"].number_format, sheet["C4"].number_format = "000", "h:mm"
    book.save(path := tmp_path / "a.xlsx")
    wanted = [("007", "typed 1:15", [(75, 80.5)]), ("v", "1984", [(0, 3602)])]
    splits = read_moment_splits({"train": path})
    assert {split: seen(own) for split, own in splits.items()} == {"train": wanted, "val": wanted}
    for cell, message in [
        ("=C5+1", "row 5: a formula"),
        (datetime.timedelta(hours=25, minutes=30), "row 5: '25.5 hours'"),
        (datetime.date(2020, 1, 5), "row 5: '2020-01-05"),
    ]:
        sheet["D5"] = cell
        sheet["D5"].number_format = "d-mmm" if "2020" in message else "[h]:mm:ss"
        book.save(path)
        with pytest.raises(UserError, match=message):
            read_queries(path)


HEADINGS = {
    "video": ["video", "vid", "Video ID", "videoName", "FILE_NAME", "clip", "source"],
    "query": ["query", "Caption", "sentence", "narration", "what"],
    "start": ["start", "startTime", "Start (s)", "begin_sec", "from", "t0", "start (ms)", "t_a"],
    "end": ["end", "endTime", "End (s)", "stop_sec", "to", "t1", "end (ms)", "t_b"],
}


@sharing_a_folder
@given(
    st.fixed_dictionaries({name: st.sampled_from(own) for name, own in HEADINGS.items()}),
    st.permutations([*HEADINGS, "annotator"]),
    st.permutations([("v", "a, b", 1.5, 4.0), ("v", "a, b", 8.0, 9.25), ("w", 'a "c"', 0.0, 70.0)]),
    st.sampled_from([",", ";", "\t", "|", "json"]),
)
def test_any_order_heading_or_separator_gives_the_same_queries(write, names, order, rows, form):
    scale = {name: 1000 if "(ms)" in names[name] else 1 for name in ("start", "end")}
    listed = []
    for video, text, start, end in rows:
        row = {
            "video": video,
            "query": text,
            "start": start * scale["start"],
            "end": end * scale["end"],
        }
        listed.append({names.get(name, name): row.get(name, "A") for name in order})
    buffer = io.StringIO()
    if form == "json":
        buffer.write("\n".join(map(json.dumps, listed)))
    else:
        csv.writer(buffer, delimiter=form).writerows([listed[0], *(r.values() for r in listed)])
    path = write("a.txt", buffer.getvalue())
    try:
        queries = read_queries(path)
    except UserError as error:
        assert "--columns" in str(error)
        mapping = ",".join(f"{name}={own}" for name, own in names.items())
        queries = read_queries(path, f"{mapping},unit=s")
    assert sorted((q.video, q.text, sorted(q.windows)) for q in queries) == [
        ("v", "a, b", [(1.5, 4), (8, 9.25)]),
        ("w", 'a "c"', [(0, 70)]),
    ]


@sharing_a_folder
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-1, 3) | st.sampled_from(["", "a", "[1]", 0.5]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(
                st.sampled_from(
                    [
                        "vid",
                        "query",
                        "sentences",
                        "start",
                        "end",
                        "ts",
                        "fps",
                        "videos",
                        "train",
                        "k",
                    ]
                ),
                inner,
            )
        ),
        max_leaves=8,
    ),
    st.sampled_from([{}, {"vid": "v"}, {"vid": "v", "query": "q"}]),
)
def test_any_json_gives_queries_or_a_message(write, value, base):
    try:
        assert read_queries(write("a.json", [base | value if isinstance(value, dict) else value]))
    except UserError as error:
        assert "a.json" in str(error)


def test_a_table_takes_little_more_than_its_queries(write, monkeypatch):
    rows = (f"video{n:06},a person opens door number {n} slowly,{n}.5,7.25\n" for n in range(3000))
    path = write("a.csv", "video,query,start,end\n" + "".join(rows))
    tracemalloc.start()
    queries = read_queries(path)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(queries) == 3000 and peak < 1.6 * kept and peak < 3000 * records._BYTES_PER_ROW
    monkeypatch.setattr(records, "memory_bytes", lambda: 100 * records._BYTES_PER_ROW)
    with pytest.raises(UserError, match="over 100 rows do not fit in memory"):
        read_queries(path)


def test_perfect_predictions_on_frame_numbers_score_100(write):
    lines = [{"qid": n, "pred_relevant_windows": [[*w[2][0], 1]]} for n, w in enumerate(WANTED)]
    files = {
        "predictions": write("p.json", lines),
        "annotations": write("a.json", PUBLISHED["TACoS"]),
    }
    assert crossreel.evaluate(**files)["MR-full-R1@0.7"] == 100

import csv
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossreel import UserError
from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.captions import read_captions
from crossreel.core.formats.text_files import parse_seconds
from crossreel.core.types import Query, window_fault

sentences = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=30)
sentences = sentences.map(lambda text: " ".join(text.split())).filter(bool)
times = st.integers(0, 400_000).map(lambda hundredths: hundredths / 100)
rows = st.lists(
    st.tuples(
        st.from_regex(r"[0-9A-Za-z_][0-9A-Za-z_.-]{0,8}", fullmatch=True), sentences, times, times
    ),
    min_size=1,
    max_size=6,
    unique_by=lambda row: row[:2],
)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("annotations")

    def read(text, name="a.txt", encoding="utf-8"):
        (folder / name).write_bytes(text.encode(encoding))
        return read_queries(folder / name)

    return read


def expected(listed):
    return [Query(n, text, video, [(a, b)]) for n, (video, text, a, b) in enumerate(listed)]


@given(rows, st.sampled_from(",;\t"), line_ends, encodings, st.booleans(), st.booleans())
def test_tables_as_spreadsheets_save_them(
    read, listed, delimiter, line_end, encoding, title, clock
):
    def time(seconds):
        text = (
            f"{int(seconds // 3600)}:{int(seconds // 60 % 60):02d}:{seconds % 60:06.3f}"
            if clock
            else str(seconds)
        )
        return text.replace(".", ",") if delimiter == ";" else text

    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=line_end)
    writer.writerows(
        [["Batch ## 3", "", "", ""], []] * title + [["Video", " QUERY", "Start (s)", "end "]]
    )
    for video, text, start, end in listed:
        writer.writerows([[video, text, time(start), time(end)], [""] * 4])
    assert read(buffer.getvalue(), "a.csv", encoding) == expected(listed)


@given(rows, line_ends, encodings)
def test_json_lines_and_charades_round_trip(read, listed, line_end, encoding):
    lines = [json.dumps(query.to_json(), ensure_ascii=False) for query in expected(listed)]
    assert read((2 * line_end).join(lines), encoding=encoding) == expected(listed)
    lines = [f"{video} {start} {end}##{text}" for video, text, start, end in listed]
    assert read(line_end.join(lines), encoding=encoding) == expected(listed)


@given(
    st.text(st.sampled_from('{}[]":,;#\n 01.avideoqry-\\'), max_size=60),
    st.sampled_from(["", "video,query,start,end\n", "a 1 2##b\n", '{"query":"q","vid":"v",']),
)
def test_any_text_gives_queries_or_a_message(read, text, start):
    try:
        assert read(start + text)
    except UserError as error:
        assert "a.txt" in str(error)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"query": "a", "vid": "v"}\n{"query": "a", "vid": \n', "line 2"),
        ('{"query": "a"}', "line 1: 'video' is missing"),
        ('{"query": "a", "vid": "v", "relevant_windows": [[1, NaN]]}', "not a time"),
        ('{"qid": 1, "query": "a", "vid": "v"}\n' * 2, "already used"),
        ("v 1 2##a\nv 1##b", "line 2"),
        ("video,query,start,end\nv,a man, a dog,1,2", "line 2: 5 cells"),
        ('video,query,start,end\nv,"open,1,2\nw,b,1,2', "line 2"),
        ('video,query,start,end\nv,a,"1,234",2000', "decimal comma or a thousands"),
        ("video,query,start (%),end (%)\nv,a,10,20", "start \\(%\\)"),
        ("v,a,1,2", "no header"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("", "no queries"),
    ],
    ids=range(12),
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def test_an_unknown_encoding_is_not_guessed(read):
    with pytest.raises(UserError, match=r"line 2.*UTF-8"):
        read("video,query\nv,café", encoding="cp1252")


def test_times():
    typed = ["75.5", "75,5", "1:15.5", "00:01:15,500", " 75.5 s", "7.55e1"]
    assert {parse_seconds(text) for text in typed} == {75.5}


@pytest.mark.parametrize(
    ("cells", "window"),
    [
        ("12,345;1200", (12.345, 1200)),
        ("1,5;1.200", (1.5, 1200)),
        ("1.5;1.200", (1.5, 1.2)),
        ("1 200,5;1.200,75", (1200.5, 1200.75)),
        ("1;1,200.5", (1, 1200.5)),
    ],
)
def test_a_tables_own_conventions_decide_its_separators(read, cells, window):
    assert read(f"video;query;start;end\nv;a;{cells}")[0].windows == [window]


def test_rows_of_one_query_are_its_windows_and_ids_keep_their_zeros(read):
    (query,) = read("video,query,start,end\n007,a,1,2\n007,a,5,6")
    assert (query.video, query.windows) == ("007", [(1, 2), (5, 6)])


def test_activitynet(read):
    document = {
        "v_1": {"duration": 9.5, "timestamps": [[0, 2], [3, 9]], "sentences": ["A.", " B."]}
    }
    assert read(json.dumps(document, indent=1))[1] == Query(1, "B.", "v_1", [(3, 9)], 9.5)


def test_subtitles(read):
    srt = "1\n00:00:01,500 --> 00:00:04,000\n<i>Hello</i>\nthere\n\n"
    srt += "2\n00:00:05,000 --> 00:00:06,000\nA &amp; B\n"
    vtt = "WEBVTT\n\nNOTE x\n\n00:01.500 --> 00:04.000 align:start\n<v Al>Hello there\n\n"
    vtt += "id\n00:05.000 --> 00:06.000\nA &amp; B"
    wanted = expected([("talk.1", "Hello there", 1.5, 4), ("talk.1", "A & B", 5, 6)])
    assert read(srt, "talk.1.srt") == read(vtt, "talk.1.en.vtt") == wanted


def test_caption_forms_agree(tmp_path):
    captions = [("video0", "a dog runs"), ("video0", "a dog, running"), ("video1", "a cat")]
    sentences = [{"video_id": video, "caption": text} for video, text in captions]
    videos = [{"video_id": "video0", "split": "train"}, {"video_id": "video1", "split": "validate"}]
    files = {
        "all.json": json.dumps({"videos": videos, "sentences": sentences}),
        "a.csv": "key,vid_key,video_id,sentence\n"
        + "".join(f'r,m,{v},"{t}"\n' for v, t in captions),
        "a.caption.txt": "".join(f"{v}#enc#{n} {t}\n" for n, (v, t) in enumerate(captions)),
        "ids.csv": "video_id\nvideo0\nvideo1\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    for name in files:
        splits = read_captions({"train": tmp_path / name}, tmp_path / "all.json")
        assert [(q.video, q.text) for part in splits.values() for q in part] == captions
        assert list(splits) == (["train", "val"] if name == "all.json" else ["train"])


def test_published_files_load_whole(shared_data):
    for split, count in (("train", 7218), ("val", 1550), ("test", 1542)):
        assert (
            len(read_queries(shared_data / f"qvhighlights/highlight_{split}_release.jsonl"))
            == count
        )
    counts = {}
    for split in ("train", "test"):
        cleaned = read_queries(shared_data / f"charades_sta/charades_{split}_release.jsonl")
        durations = {query.video: query.duration for query in cleaned}
        queries = read_queries(shared_data / f"charades_sta/charades_sta_{split}.txt")
        faults = Counter(window_fault(q.windows[0], durations.get(q.video, 1e9)) for q in queries)
        # The cleaned file, which gives the durations, lacks the videos of the three rows that
        # start past the end. Those rows are among the reversed, and also count as overruns.
        late = sum(query.video not in durations for query in queries)
        counts[split] = len(queries), faults["reversed"], late, faults["overrunning"] + late
    assert counts == {"train": (12408, 4, 3, 1805), "test": (3720, 0, 0, 562)}

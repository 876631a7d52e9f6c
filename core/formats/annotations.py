"""Moment annotations: QVHighlights, Charades-STA, ActivityNet Captions, tables and subtitles."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES, read_cues, video_of
from crossreel.core.formats.text_files import parse_id, parse_seconds, parse_text, reading
from crossreel.core.media.listing import list_files
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.text import read_text
from crossreel.core.types import Query, Window

_COLUMNS = {
    "video": ("vid", "video_id", "video_name", "file", "filename", "file_name"),
    "query": ("text", "sentence", "caption", "description"),
    "start": ("start_time", "start_sec", "start_seconds", "begin"),
    "end": ("end_time", "end_sec", "end_seconds", "stop"),
    "qid": ("query_id",),
}


def read_queries(path: Path) -> list[Query]:
    """Read any supported form. `path` may also be a folder of subtitles."""
    if path.is_dir():
        names = list_files(path, SUBTITLE_SUFFIXES)
        queries = [query for name in names for query in _subtitles(path / name, name)]
    elif path.suffix.lower() in SUBTITLE_SUFFIXES:
        queries = list(_subtitles(path, path.name))
    else:
        queries = parse_queries(path, read_text(path))
    require(queries, f"{path} holds no queries. Check that it is the right file.")
    return _numbered(queries)


def parse_queries(path: Path, text: str) -> list[Query]:
    if text_files.is_json(path, text):
        return list(_json(path, text))
    first = text.lstrip().partition("\n")[0][:2000]
    if not first or ("##" in first.lstrip("#") and path.suffix.lower() not in (".csv", ".tsv")):
        return list(_charades(path, text))
    return _table(path, text)


def _numbered(queries: list[Query]) -> list[Query]:
    """Give queries with no id their position, and refuse an id that is used twice."""
    places: dict[str, str] = {}
    for position, query in enumerate(queries):
        if query.qid == "":
            query.qid = position
        require(
            str(query.qid) not in places,
            f"{query.place}: qid {query.qid} is already used at {places.get(str(query.qid))}. "
            "Give each query its own.",
        )
        places[str(query.qid)] = query.place
    return queries


def _window(pair: Any, decimal_comma: bool = False) -> Window:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"the window {pair!r} is not [start, end]")
    return parse_seconds(pair[0], decimal_comma), parse_seconds(pair[1], decimal_comma)


def _json(path: Path, text: str) -> Iterator[Query]:
    for place, value in text_files.json_values(path, text):
        if isinstance(value, dict) and value and all(isinstance(v, dict) for v in value.values()):
            yield from _activitynet(path, value)
            continue
        with reading(place, "an object with query, vid and relevant_windows"):
            yield _qvhighlights(value, place)


def _qvhighlights(line: dict[str, Any], place: str) -> Query:
    qid = line.get("qid", "")
    query = Query(
        qid if isinstance(qid, int) or qid == "" else parse_id(qid, "qid"),
        parse_text(line["query"], "query"),
        parse_id(line["vid"], "vid"),
        [_window(pair) for pair in line.get("relevant_windows") or []],
        None if line.get("duration") is None else parse_seconds(line["duration"]),
        place=place,
    )
    if line.get("saliency_scores"):
        clips, scores = line["relevant_clip_ids"], line["saliency_scores"]
        if len(clips) != len(scores) or len({len(row) for row in scores}) > 1 or min(clips) < 0:
            raise ValueError("saliency_scores needs one row, of equal length, for each clip id")
        query.saliency = {
            int(clip): [float(score) for score in row]
            for clip, row in zip(clips, scores, strict=True)
        }
    return query


def _activitynet(path: Path, videos: dict[str, Any]) -> Iterator[Query]:
    for video, facts in videos.items():
        place = f"{path}, video {video}"
        with reading(place, "ActivityNet Captions: duration, timestamps and sentences"):
            duration = parse_seconds(facts["duration"]) if "duration" in facts else None
            if len(facts["timestamps"]) != len(facts["sentences"]):
                raise ValueError("timestamps and sentences differ in number")
            for pair, sentence in zip(facts["timestamps"], facts["sentences"], strict=True):
                text = parse_text(sentence, "sentence")
                yield Query("", text, video, [_window(pair)], duration, place=place)


def _charades(path: Path, text: str) -> Iterator[Query]:
    for place, line in text_files.numbered_lines(path, text):
        with reading(place, "'VIDEO START END##sentence'"):
            head, separator, sentence = line.partition("##")
            if not separator or len(head.split()) < 3:
                raise ValueError("a part is missing")
            video, *times = head.rsplit(None, 2)
            yield Query("", parse_text(sentence, "sentence"), video, [_window(times)], place=place)


def _table(path: Path, text: str) -> list[Query]:
    """Rows with one video, query and qid are one query with several windows."""
    queries: dict[tuple[str, str, str], Query] = {}
    rows = list(text_files.table_rows(path, text, _COLUMNS, ("video", "query")))
    times = [row.cells.get(column, "") for row in rows for column in ("start", "end")]
    decimal_comma = bool(rows) and text_files.uses_decimal_commas(times, rows[0].delimiter)
    for row in rows:
        with reading(row.place, "the columns video, query, start and end"):
            cells = row.cells
            video, sentence = parse_id(cells["video"], "video"), parse_text(cells["query"], "query")
            qid = cells.get("qid", "")
            query = queries.setdefault(
                (video, sentence, qid), Query(qid, sentence, video, place=row.place)
            )
            if cells.get("start") or cells.get("end"):
                window = _window((cells["start"], cells["end"]), decimal_comma)
                if window not in query.windows:
                    query.windows.append(window)
    return list(queries.values())


def _subtitles(path: Path, name: str) -> Iterator[Query]:
    for cue in read_cues(path):
        yield Query("", cue.text, video_of(name), [(cue.start, cue.end)], place=cue.place)

"""Moment annotations: tables, the published data sets' JSON, and subtitles."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from crossreel.core.formats import text_files
from crossreel.core.formats.columns import SPLIT_NAMES, UNITS, Columns, Layout, Plan, Schema
from crossreel.core.formats.records import Records
from crossreel.core.formats.splits import assign_splits, metadata_files, parse_split
from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES, read_cues, video_of
from crossreel.core.formats.text_files import parse_id, parse_seconds, reading, unpacked
from crossreel.core.media.listing import list_files
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say
from crossreel.core.types import Query, Window

MOMENTS = Schema(
    {
        "video": (
            "vid",
            "video",
            "video_id video_name file filename",
            "vid_name video_path video_file video_uid movie path filepath",
            "clip clip_id clip_name youtube_id",
        ),
        "query": (
            "query",
            "text sentence caption description",
            "queries texts sentences captions descriptions desc en_cap narration",
            "question prompt ch_cap",
        ),
        "start": ("start start_time begin", "from onset in t0"),
        "end": ("end end_time stop", "to until finish out t1"),
        "length": (),
        "windows": (
            "relevant_windows",
            "windows window timestamps timestamp ts segment segments span spans",
            "time times time_range",
        ),
        "qid": ("qid", "query_id", "desc_id"),
        "duration": ("duration", "video_duration"),
        "split": SPLIT_NAMES,
        "absent": ("absent is_absent",),
        "unit": ("unit units time_unit",),
        "fps": ("fps frame_rate", "video_fps"),
        "num_frames": ("num_frames", "total_frames frame_count"),
        "saliency_scores": ("saliency_scores",),
        "relevant_clip_ids": ("relevant_clip_ids",),
    },
    file="video",
    text="query",
    layouts={
        "QVHighlights": Layout("relevant_windows -unit", "windows=relevant_windows,unit=s"),
        "TACoS": Layout("timestamps fps num_frames -duration", "unit=frames,duration=num_frames"),
        "DiDeMo": Layout("times description video annotation_id", "qid=annotation_id"),
        "Ego4D": Layout(
            "clip_uid video_uid",
            "video=clip_uid,start=clip_start_sec,end=clip_end_sec",
            has_blanks=True,
        ),
        # In these two, the times say where in a YouTube video the clip was cut from.
        "MSVD": Layout(
            "video_id start end worker_id language description",
            "video=VideoID+Start+End,ignore=AnnotationTime+WorkerID+Source+Language",
            only=("language", "English"),
            has_blanks=True,
        ),
        "MSR-VTT": Layout(
            "video_id start_time end_time url category", "ignore=start time+end time"
        ),
    },
)
_SECONDS_IN = {"s": 1.0, "ms": 0.001, "min": 60.0}
_DIDEMO_CHUNK_SECONDS = 5.0
_ABSENT = re.compile(r"none|absent|never|nowhere|no|no match|not (present|found|shown|there)", re.I)
_FLAGS = {"": False, "none": False, "0": False, "false": False, "no": False}
_FLAGS |= {"1": True, "true": True, "yes": True}
_GROUPED = re.compile(r"\s*[1-9]\d{0,2}[.,]\d{3}(?!\d)")


def read_queries(path: Path, columns: str | None = None) -> list[Query]:
    """All the queries of a file in any supported form, or of a folder, whatever their splits."""
    mapping = Columns(MOMENTS, columns)
    queries = [query for _, query in number_queries(read_rows(path, mapping))]
    require(queries, f"{path} holds no queries. Check that it is the right file.")
    mapping.require_all_seen([path])
    return queries


def read_moment_splits(
    files: dict[str, Path], columns: str | None = None
) -> dict[str, list[Query]]:
    """Each split's queries. A file that names its own splits also supplies those not given."""
    mapping = Columns(MOMENTS, columns)
    splits = assign_splits(files, lambda path: number_queries(read_rows(path, mapping)), "queries")
    mapping.require_all_seen(files.values())
    return splits


def parse_queries(path: Path, text: str) -> list[Query]:
    """Read back lines of `Query.to_json`."""
    queries = []
    with reading(str(path), "the lines that `crossreel prepare` wrote"):
        for place, line in text_files.json_values(path, text):
            windows = line.get("relevant_windows")
            query = Query(line["qid"], line["query"], line["vid"], place=place)
            query.windows = [(float(start), float(end)) for start, end in windows or ()]
            query.duration, query.absent = line.get("duration"), windows == []
            if scores := line.get("saliency_scores"):
                query.saliency = dict(zip(line["relevant_clip_ids"], scores, strict=True))
            queries.append(query)
    return queries


def read_rows(path: Path, columns: Columns) -> list[tuple[str, Query]]:
    """(the split that the file names, if any; the query), with only the ids that it gives."""
    with text_files.within_memory(path):
        if path.suffix.lower() in SUBTITLE_SUFFIXES and not path.is_dir():
            return _subtitles(path.parent, [path.name])
        if not path.is_dir():
            return _Reader(Records(path, columns)).rows()
        rows, listed = _subtitles(path, list_files(path, SUBTITLE_SUFFIXES)), metadata_files(path)
        if rows and listed:
            say(f"{path}: its subtitles are read. To read {listed[0][0]} instead, name that file.")
        for file, prefix, split in [] if rows else listed:
            for own, query in read_rows(file, columns):
                query.video = prefix + query.video
                rows.append((own or split, query))
        return rows


def number_queries(rows: list[tuple[str, Query]]) -> list[tuple[str, Query]]:
    """Give queries with no id their position, and refuse an id that a split uses twice."""
    has_ids = any(query.qid != "" for _, query in rows)
    places: dict[tuple[str, str], str] = {}
    for position, (split, query) in enumerate(rows):
        if query.qid == "":
            query.qid = position
        if has_ids:
            if (key := (split, str(query.qid))) in places:
                raise UserError(
                    f"{query.place}: qid {query.qid} is already used at {places[key]}. "
                    "Give each query its own."
                )
            places[key] = query.place
    return rows


def _subtitles(folder: Path, names: list[str]) -> list[tuple[str, Query]]:
    """A cue that two files share, as a video's .srt and .vtt do, counts once."""
    videos = {name: video_of(name) for name in names}
    cues = {(videos[name], *cue[:3]): cue for name in names for cue in read_cues(folder / name)}
    return [
        ("", Query("", text, video, [(start, end)], place=cue.place))
        for (video, start, end, text), cue in cues.items()
    ]


class _Reader:
    """Turns the records of one file into queries."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._maybe_frames, self._has_fractions = "", False

    def rows(self) -> list[tuple[str, Query]]:
        rows: list[tuple[str, Query]] = []
        merged: dict[tuple[Any, ...], Query] = {}
        for place, fields, plan in self._records:
            # Where a row has room for one window only, a query's other windows take more rows.
            merges = self._records.is_table or ("start" in fields and not self._records.line_form)
            with reading(place, "a video, a query, and its start and end"):
                split = parse_split(fields.get("split"))
                for query in self._queries(place, fields, plan):
                    first = query
                    if merges and not plan.layout:
                        first = merged.setdefault(
                            (query.video, query.text, query.qid, split), query
                        )
                    if first is query:
                        rows.append((split, query))
                    else:
                        first.windows += [w for w in query.windows if w not in first.windows]
                        first.absent |= query.absent
                    if first.absent and first.windows:
                        raise ValueError("this query has a window, and is also said to be absent")
        require(
            self._has_fractions or not self._maybe_frames,
            f"{self._maybe_frames}, and all the times are whole numbers, so they may be frame "
            "numbers. Say which with --columns unit=frames or --columns unit=s.",
        )
        return rows

    def _queries(self, place: str, fields: dict[str, Any], plan: Plan) -> Iterator[Query]:
        video = sys.intern(parse_id(fields["video"], "video"))
        texts = text_files.parse_texts(fields["query"], "query", self._records.is_table)
        pairs = _pairs(fields)
        absent = pairs == [] or ("absent" in fields and _flag(fields["absent"]))
        if plan.layout == "DiDeMo" and pairs:
            windows = [_most_voted_chunks(pairs)]
        else:
            windows = [self._window(pair, place, fields, plan) for pair in pairs or ()]
        duration = self._duration(windows, fields, plan)
        own_windows = [windows]
        is_list = isinstance(fields["query"], list)
        in_parallel = isinstance(fields.get("start"), list) or pairs == []
        if is_list and (
            in_parallel or len(windows) > 1 or _is_list_of_lists(fields.get("windows"))
        ):
            if len(windows) != len(texts):
                raise ValueError(f"there are {len(windows)} windows for {len(texts)} sentences")
            own_windows = [[window] for window in windows]
        elif len(texts) != 1:
            own_windows = [windows.copy() for _ in texts]
        qid = fields.get("qid") if len(texts) == 1 else None
        if qid is None or qid == "":
            qid = ""
        elif not isinstance(qid, int):
            qid = parse_id(qid, "qid")
        for text, own in zip(texts, own_windows, strict=True):
            yield Query(qid, text, video, own, duration, _saliency(fields), place, absent)

    def _window(self, pair: Any, place: str, fields: dict[str, Any], plan: Plan) -> Window:
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(
                f"the window {pair!r:.60} is not [start, end]; if the column holds something "
                "else, pass it over with --columns 'ignore=COLUMN'"
            )
        last = "length" if "length" in fields else "end"
        names = ("start", last) if "start" in fields else ("windows", "windows")
        start_unit = plan.units[names[0]] or fields.get("unit")
        end_unit = plan.units[names[1]] or fields.get("unit")
        start = self._seconds(pair[0], start_unit, fields)
        end = self._seconds(pair[1], end_unit, fields)
        if not (start_unit or end_unit) and (doubt := fields.keys() & {"fps", "num_frames"}):
            self._maybe_frames = self._maybe_frames or f"{place}: there is '{min(doubt)}'"
            self._has_fractions |= bool(start % 1 or end % 1) or ":" in str(pair)
        return start, round(start + end, 6) if last == "length" else end

    def _seconds(self, time: Any, unit: Any, fields: dict[str, Any]) -> float:
        is_text = isinstance(time, str)
        grouped = is_text and _GROUPED.match(time)
        number = parse_seconds(time, bool(grouped) and self._records.decimal_comma)
        if not unit or unit == "s" or (is_text and (":" in time or time.endswith("s"))):
            return number
        if (known := UNITS.get(str(unit).lower())) is None:
            raise ValueError(f"the unit '{unit}' is none of s, ms, min and frames")
        return round(number / _fps(fields) if known == "frames" else number * _SECONDS_IN[known], 6)

    def _duration(self, windows: list[Window], fields: dict[str, Any], plan: Plan) -> float | None:
        """The video's length, where that is surely what the field holds."""
        stated = fields.get("duration")
        if stated is None or stated == "" or ("start" in fields and not windows):
            return None
        unit = plan.units["duration"]
        if not unit and {fields.get("unit"), *plan.units.values()} - {"s", "", None}:
            return None
        duration = self._seconds(stated, unit, fields)
        is_one = not _is_list_of_lists(fields.get("windows"))
        for start, end in windows:
            if abs(end - start - duration) <= 1 and (start > 1 or "start" in fields) and is_one:
                return None  # the window's own length
        return duration


def _pairs(fields: dict[str, Any]) -> list[Any] | None:
    """A row's windows as written: an empty list if it says there are none, None if it is blank."""
    if "start" in fields:
        start, end = fields["start"], fields["length" if "length" in fields else "end"]
        if isinstance(start, list):
            return list(zip(start, end, strict=True))
        filled = [time for time in (start, end) if time is not None and time != ""]
        if not filled:
            return None
        says_absent = all(isinstance(time, str) and _ABSENT.fullmatch(time) for time in filled)
        return [] if says_absent else [(start, end)]
    value = unpacked(fields.get("windows"))
    if value is None or value == "":
        return None
    if isinstance(value, str):
        ranges = [] if _ABSENT.fullmatch(value) else value.split(";")
        return [re.split(r"\s*(?:-+>|[-–—]|\bto\b)\s*", text.strip()) for text in ranges]
    return value if value == [] or _is_list_of_lists(value) else [value]


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _flag(value: Any) -> bool:
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise ValueError(f"'{value}' under 'absent' is neither yes nor no")
    return flag


def _fps(fields: dict[str, Any]) -> float:
    stated = str(fields.get("fps", "")).replace(",", ".")
    if not re.fullmatch(r"[1-9]\d*/[1-9]\d*|\d+\.?\d*", stated) or not Fraction(stated):
        raise ValueError("frame numbers need a frame rate; give it as in --columns fps=25")
    return float(Fraction(stated))


def _most_voted_chunks(votes: list[Any]) -> Window:
    """Each of DiDeMo's annotators names a first and a last chunk. A tie goes to the earliest."""
    first, last = Counter(sorted(map(tuple, votes))).most_common(1)[0][0]
    return first * _DIDEMO_CHUNK_SECONDS, (last + 1) * _DIDEMO_CHUNK_SECONDS


def _saliency(fields: dict[str, Any]) -> dict[int, list[float]] | None:
    if not (scores := unpacked(fields.get("saliency_scores"))):
        return None
    clips = unpacked(fields["relevant_clip_ids"])
    if len(clips) != len(scores) or len({len(row) for row in scores}) > 1 or min(clips) < 0:
        raise ValueError("saliency_scores needs one row, of equal length, for each clip id")
    return {int(clip): list(map(float, row)) for clip, row in zip(clips, scores, strict=True)}

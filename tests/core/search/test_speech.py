"""What is said: subtitles, transcripts, and exact words."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crossreel
from crossreel import Library, UserError
from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.formats.subtitles import Cue
from crossreel.core.media.tracks import SPEECH_RATE
from crossreel.core.search.query import Query
from crossreel.core.search.searchers.one_video import find_in
from crossreel.core.search.speech.lines import lines_of, subtitles_beside
from crossreel.core.search.speech.match import in_context
from crossreel.core.search.speech.searcher import SpeechSearcher
from crossreel.core.search.speech.whisper import Whisper, sounding_windows
from tests.core.media.numbered_videos import write
from tests.core.media.test_clock import record
from tests.core.search.libraries import subtitles, video

LINES = [
    (1, 4, "Welcome to the lecture."),
    (10, 14, "This was proved by Okonkwo in Zürich."),
    (20, 24, "We counted 4,217 of them."),
    (30, 34, "我们在北京见面。"),
]


def said(hits):
    return [(hit.video.rpartition("/")[2], hit.start, hit.text) for hit in hits if hit.text]


def test_a_line_a_name_or_a_number_is_found_by_search_and_by_find(folder, update, backbone):
    talk, _ = video(folder / "talk.mp4", 0, 40), video(folder / "other.mp4", 1, 40)
    subtitles(folder / "talk.en.srt", *LINES)
    subtitles(folder / "other.srt", *((n % 50, n % 50 + 1, f"ball {n}.") for n in range(150)))
    library, encoded = Library(update()), crossreel.Finder(backbone=backbone).encode(talk)
    speech = SpeechSearcher(sentence_encoder=str(backbone))
    queries = {"welcome to the LECTURE": 0, "okonkwo": 1, "in Zurich": 1, "4217": 2, "北京": 3}
    for query, line in queries.items():
        for hit, *_ in (library.search(query), find_in(encoded, Query(query), speech)):
            assert (hit.video, hit.source) == (str(talk), "speech") and hit.match > 0.9
            assert (hit.start, hit.end, hit.text) == LINES[line]
    assert said(library.search("is 4217 mentioned", 200, all=True)).count(
        ("talk.mp4", 20, LINES[2][2])
    )
    assert {hit.source for hit in library.search("okonkwo", 200)} == {"speech", "picture"}


def test_changed_subtitles_give_no_old_words_and_cost_no_frames(folder, update, decoded, capsys):
    video(folder / "talk.mp4", 0, 40)
    subtitles(folder / "talk.srt", LINES[1])
    out = update()
    subtitles(folder / "talk.srt", LINES[2])
    assert not said(crossreel.search(out, "Okonkwo"))
    assert said(crossreel.search(update(), "4217")) == [("talk.mp4", 20, LINES[2][2])]
    (folder / "talk.srt").write_bytes(b"00:00:01,000 --> 00:00:02,000\ncaf\xe9")
    assert crossreel.search(update(), "ball") and "speech is left out" in capsys.readouterr().err
    assert decoded == ["talk.mp4"]


def test_subtitles_inside_a_video(folder, tmp_path, update):
    parts = (
        write(tmp_path / "a.mp4", milliseconds=range(0, 15_000, 200)),
        subtitles(tmp_path / "a.srt", *LINES[:2]),
    )
    with av.open(parts[0]) as a, av.open(parts[1]) as b, av.open(folder / "a.mkv", "w") as out:
        copies = [out.add_stream_from_template(source.streams[0]) for source in (a, b)]
        for source, copy in zip((a, b), copies, strict=True):
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = copy
                out.mux(packet)
    assert said(crossreel.search(update(), "Okonkwo", top=1)) == [("a.mkv", 10, LINES[1][2])]


def test_a_transcript_is_made_once_and_only_without_subtitles(
    folder, tmp_path, update, monkeypatch, backbone
):
    """Tests have no network, so Whisper's network alone is stood in for."""
    heard = []
    (whisper := tmp_path / "whisper").mkdir()
    (whisper / "config.json").write_text('{"model_type": "whisper"}')
    (whisper / "model.safetensors").write_text(str(tmp_path))
    monkeypatch.setattr(
        Whisper, "recognise", lambda _, sound: heard.append(len(sound)) or [(0.2, 0.4, "Beep.")]
    )
    record(folder / "beep.mp4", "h264", "aac")  # silent but for 2.4 to 2.6 s
    record(folder / "subtitled.mp4", "h264", "aac", range(80))
    subtitles(folder / "subtitled.srt", LINES[0])
    with pytest.raises(UserError, match="not a Whisper model"):
        update(whisper=backbone)
    update(transcribe=True, whisper=whisper)
    for out in (update(), update(out=tmp_path / "another", whisper=whisper)):
        (found,) = said(crossreel.search(out, "beep", top=1))
        assert found == ("beep.mp4", pytest.approx(2.4, abs=0.11), "Beep.")
    assert len(heard) == 1 and heard[0] < 2 * SPEECH_RATE


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 50)), max_size=4))
def test_whisper_gets_every_sound_once_and_no_long_silence(stretches):
    levels = [level for quiet, loud in stretches for level in [0] * quiet + [0.3] * loud] + [0]
    sound = np.repeat(np.float32(levels), SPEECH_RATE)
    times_heard = np.zeros(len(sound), np.int8)
    for at, window in sounding_windows(np.array_split(sound, 7)):
        first = round(at * SPEECH_RATE)
        assert np.array_equal(window, sound[first : first + len(window)])
        assert window.any() and len(window) <= 30 * SPEECH_RATE
        assert (
            np.diff(np.flatnonzero(window), prepend=0, append=len(window)).max() < 3 * SPEECH_RATE
        )
        times_heard[first : first + len(window)] += 1
    assert (times_heard[sound > 0] == 1).all()


def test_a_line_that_only_states_the_topic_does_not_answer_every_query():
    topic, *details = np.eye(7)
    lines = unit_rows(np.array([topic, *(0.4 * topic + own for own in details)]))
    query = unit_rows((topic + 0.5 * details[3])[None])[0]
    assert (lines @ query).argmax() == 0
    assert (in_context(lines) @ np.append(query, 1)).argmax() == 4


def test_cues_become_sentences():
    cues = [
        Cue(0, 2, "When Dr. Lee came to the old"),
        Cue(2, 8, "town, it had been raining. The river stood a metre over its banks."),
        Cue(20, 21, "Was it cold?"),
        Cue(21, 22, "Very."),
    ]
    assert [line[:3] for line in lines_of(cues)] == [
        (0, 4.4, "When Dr. Lee came to the old town, it had been raining."),
        (4.4, 8, "The river stood a metre over its banks."),
        (20, 21, "Was it cold?"),
        (21, 22, "Very."),
        (20, 22, "Was it cold? Very."),
    ]


def test_subtitles_belong_to_the_video_that_they_are_named_after():
    files = ["/a/x.srt", "/a/x.de.vtt", "/a/x.mp4.srt", "/a/x2.srt", "/b/x.srt", "/a/x.txt"]
    assert subtitles_beside(["/a/x.mp4", "/a/y.mp4"], files) == {
        "/a/x.mp4": ["x.de.vtt", "x.mp4.srt", "x.srt"],
        "/a/y.mp4": [],
    }

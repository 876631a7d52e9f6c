import pytest
from hypothesis import given
from hypothesis import strategies as st

from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.subtitles import parse_cues, video_of


def subtitles(cues, numbered=False):
    return "".join(
        f"{n}\n" * numbered + f"00:{start:06.3f} --> 00:{end:06.3f} align:start\n{text}\n\n"
        for n, (start, end, text) in enumerate(cues, 1)
    )


def parsed(text):
    return [cue[:3] for cue in parse_cues(text)]


@given(
    st.lists(st.sampled_from(["mix it", "then bake", "yes", "12"]), min_size=2, max_size=8),
    st.booleans(),
    st.booleans(),
    st.sampled_from([" ", ""]),
)
def test_rolling_captions_give_each_line_once(lines, flashes, numbered, blank):
    cues = []
    for n, (above, line) in enumerate(zip([blank, *lines], lines, strict=False)):
        timed = line.replace(" ", f"<00:00:{n:02}.500><c> ") + "</c>"
        cues.append((n, n + 0.5, f"{above}\n{timed}"))
        cues += [(n + 0.5, n + 0.51, f"{line}\n{blank}")] * flashes
    wanted = [(n, n + 0.5, line) for n, line in enumerate(lines)]
    assert parsed("WEBVTT\nKind: captions\n\n" + subtitles(cues, numbered)) == wanted


def test_a_line_that_is_said_again_stays():
    cues = [
        (0, 2, "go"),
        (2, 4, "go"),
        (4, 6, "go on"),
        (6, 8, "1 < 2 and 3 > 2"),
        (8, 9, "a --> b"),
    ]
    assert parsed(subtitles(cues)) == cues
    assert parsed(subtitles([(0, 2, "la\nla"), (2, 4, "la\nla"), *cues]))[:2] == [
        (0, 2, "la la"),
        (2, 4, "la la"),
    ]


def test_lines_that_grow_by_the_word_are_joined():
    texts = ["mix", "mix it", "mix it well", "then", "then bake"]
    cues = [(n, n + 1, text) for n, text in enumerate(texts)]
    assert parsed(subtitles(cues)) == [(0, 3, "mix it well"), (3, 5, "then bake")]


def test_notes_and_names_are_not_text():
    text = (
        "00:01.000 --> 00:02.000\r\na\r\n\r\nNOTE x\r\ny\r\n\r\nname\r\n00:03,000 -> 00:04,000\r\nb"
    )
    assert parsed(text) == [(1, 2, "a"), (3, 4, "b")]


@pytest.mark.parametrize("tail", ["srt", "en.vtt", "en-orig.vtt", "es-419.srt", "eng.forced.srt"])
def test_language_tags_are_not_part_of_a_videos_name(tail):
    assert video_of(f"a/talk.1.{tail}") == "a/talk.1"


def test_a_cue_in_two_files_counts_once(write, tmp_path):
    for name in ("talk.srt", "talk.en.vtt"):
        write(name, subtitles([(1, 2, "hello")]))
    assert len(read_queries(tmp_path)) == 1

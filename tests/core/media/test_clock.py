"""Frames, clips, conversions, sound and subtitles agree on the time, in every container."""

import io
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest

from crossreel.core.media import player
from crossreel.core.media.cut import playback, write_clip, write_playable
from crossreel.core.media.images import Unreadable
from crossreel.core.media.tracks import SPEECH_RATE, read_sound, read_subtitles
from crossreel.core.media.video import read_frame, read_frames
from tests.core.media.numbered_videos import number_in, picture, write

RATE, SAMPLE_RATE = 25, 32_000
OPEN_GROUPS = "keyint=12:scenecut=0:bframes=2:b-adapt=0:open-gop=1"
CODECS = {
    "h264": ("libx264", {"x264-params": OPEN_GROUPS, "preset": "superfast"}),
    "refresh": ("libx264", {"x264-params": "keyint=12:intra-refresh=1", "preset": "superfast"}),
    "mbaff": ("libx264", {"x264-params": f"{OPEN_GROUPS}:tff=1", "preset": "superfast"}),
    "mpeg2": ("mpeg2video", {"bf": "2"}),
    "mpeg4": ("mpeg4", {"bf": "2"}),
}


def record(path, codec, sound, numbers=range(100), clock=0, size=(80, 48)):
    """Numbered frames, and a beep that starts with frame 60."""
    encoder, options = CODECS.get(codec, (codec, {}))
    with av.open(str(path), "w") as container:
        video = container.add_stream(encoder, RATE, options, width=size[0], height=size[1])
        audio = container.add_stream(sound, SAMPLE_RATE, layout="mono", bit_rate=32_000)
        samples = np.arange(SAMPLE_RATE // RATE, dtype=np.float32)[None]
        for count, number in enumerate(numbers, clock * RATE):
            frame = av.VideoFrame.from_ndarray(picture(number, *size))
            frame.pts = count
            beep = np.sin(samples * np.pi / 32) * (0.5 if 60 <= number < 65 else 0)
            heard = av.AudioFrame.from_ndarray(beep, "fltp", "mono")
            heard.sample_rate, heard.pts = SAMPLE_RATE, count * samples.size
            heard.time_base = Fraction(1, SAMPLE_RATE)
            container.mux([*video.encode(frame), *audio.encode(heard)])
        container.mux([*video.encode(), *audio.encode()])
    return path


def record_joined(path, codec, sound, clocks):
    cuts = pairwise([0, 30, 55, 100])
    parts = [
        record(path, codec, sound, range(*cut), clock).read_bytes()
        for cut, clock in zip(cuts, clocks, strict=True)
    ]
    path.write_bytes(b"".join(parts))
    return path


FILES = {
    "a.mp4": ("h264", "aac"),
    "refresh.mp4": ("refresh", "ac3"),
    "late.mkv": ("h264", "aac", range(100), 10),
    "h264.avi": ("h264", "mp2"),
    "mpeg4.avi": ("mpeg4", "mp2"),
    "camcorder.mts": ("mbaff", "ac3"),
    "late.ts": ("h264", "aac", range(100), 5000),
    "dvd.vob": ("mpeg2", "ac3"),
    "a.asf": ("wmv2", "wmav2"),
    "h264.asf": ("h264", "mp2"),
    "a.flv": ("h264", "aac"),
    "joined.mpg": ("mpeg2", "mp2", (0, 0, 0)),
    "joined.ts": ("h264", "aac", (900, 1, 3000)),
}


@pytest.fixture(scope="module", params=FILES)
def video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("clock") / request.param
    return (record_joined if "joined" in path.name else record)(path, *FILES[path.name])


def numbers(path):
    return [number_in(jpeg) for jpeg in read_frames(path, RATE, 48).jpegs]


def beep_time(path):
    return np.argmax(np.concatenate([*read_sound(path)]) > 0.1) / SPEECH_RATE


def test_every_frame_is_shown_once_and_in_step_with_the_sound(video):
    shown = numbers(video)
    assert sorted(set(shown)) == [*range(100)] and shown == sorted(shown) and len(shown) <= 103
    assert beep_time(video) == pytest.approx(shown.index(60) / RATE, abs=0.1)


def test_seeking_finds_the_frame_that_sampling_does(video):
    jpegs = read_frames(video, RATE, 48).jpegs
    for at in [0, *np.random.default_rng(0).choice(len(jpegs), 12), len(jpegs) - 1]:
        assert read_frame(video, (at + 0.5) / RATE, 48) == jpegs[at], at
    assert read_frame(video, 1000, 48) == jpegs[-1]


@pytest.mark.parametrize("first", [20, 58])
def test_a_clip_holds_the_pictures_and_sound_of_its_window(video, tmp_path, first):
    with (clip := tmp_path / "clip.mp4").open("wb") as out:
        write_clip(video, first / RATE, 70 / RATE, out)
    assert numbers(clip)[: 70 - first] == numbers(video)[first:70]
    assert read_frames(clip, 1, 48).duration == pytest.approx((70 - first) / RATE, abs=0.05)
    assert beep_time(clip) == pytest.approx(beep_time(video) - first / RATE, abs=0.06)


def test_a_conversion_plays_on_our_clock(video, tmp_path):
    write_playable(video, mp4 := tmp_path / "whole.mp4")
    assert playback(mp4) == ("video/mp4", pytest.approx(0, abs=0.01))
    assert numbers(mp4)[:100] == numbers(video)[:100]
    assert beep_time(mp4) == pytest.approx(beep_time(video), abs=0.01)
    if video.name in ("a.mp4", "refresh.mp4", "late.mkv", "late.ts", "a.flv"):  # copied
        assert read_frames(mp4, 1, 48).jpegs == read_frames(video, 1, 48).jpegs


def test_only_what_browsers_show_and_sound_is_said_to_play(video):
    media_type, offset = playback(video)
    assert media_type == {"a.mp4": "video/mp4", "late.mkv": "video/x-matroska"}.get(video.name)
    assert video.name != "late.mkv" or offset == pytest.approx(10, abs=0.05)


@pytest.mark.parametrize("clocks", [(0, 0, 0), (1, 40, 41), (0, 30, 3000), None])
def test_probes_find_the_joins_of_a_file_too_large_to_scan(tmp_path, monkeypatch, clocks):
    monkeypatch.setattr(player, "_QUICK_TO_SCAN_BYTES", 0)
    path = tmp_path / "a.ts"
    record_joined(path, "h264", "aac", clocks) if clocks else record(path, "h264", "aac")
    assert number_in(read_frame(path, 80.5 / RATE, 48)) == numbers(path)[80]


@pytest.mark.parametrize("name", ["a.avi", "a.mts", "a.mkv"])
def test_a_late_moment_needs_only_its_own_pictures(tmp_path, monkeypatch, name):
    path, decoded = record(tmp_path / name, "h264", "mp2", range(300)), []
    decode = player._PictureDecoder.decode
    monkeypatch.setattr(
        player._PictureDecoder, "decode", lambda *given: decoded.append(1) or decode(*given)
    )
    assert number_in(read_frame(path, 11.02, 48)) in (274, 275)
    assert len(decoded) < 40
    write_clip(path, 10, 10.2, io.BytesIO())
    assert len(decoded) < 130


def test_a_join_may_renumber_the_streams(tmp_path):
    parts = [
        write(tmp_path / "a.ts", container_options={"mpegts_start_pid": pid}).read_bytes()
        for pid in ("300", "700")
    ]
    (path := tmp_path / "both.ts").write_bytes(b"".join(parts))
    assert [*map(number_in, read_frames(path, 0.5, 48).jpegs)] == pytest.approx(
        [10, 30, 50] * 2, abs=1
    )


def test_a_broadcast_may_start_anywhere(tmp_path):
    whole = record(tmp_path / "a.ts", "h264", "aac").read_bytes()
    (cut := tmp_path / "cut.ts").write_bytes(whole[len(whole) // 188 // 3 * 188 :])
    shown = numbers(cut)
    assert shown[-40:] == [*range(60, 100)]
    assert number_in(read_frame(cut, 0, 48)) == shown[0]


def test_a_picture_held_while_the_sound_goes_on_is_no_join(tmp_path):
    with av.open(path := tmp_path / "slides.ts", "w") as out:
        video = out.add_stream("libx264", RATE, {"tune": "zerolatency"}, width=80, height=48)
        audio = out.add_stream("mp2", 16_000, layout="mono", bit_rate=16_000)
        for number, stamp in enumerate([0, 1, 2, 3, 400, 401]):
            frame = av.VideoFrame.from_ndarray(picture(number, 80, 48))
            frame.pts = stamp
            out.mux(video.encode(frame))
            if number == 0:
                quiet = av.AudioFrame.from_ndarray(np.zeros((1, 256_000), np.int16), "s16", "mono")
                quiet.sample_rate, quiet.pts = 16_000, 0
                out.mux(audio.encode(quiet))
    assert read_frames(path, 1, 48).duration == pytest.approx(16.1, abs=0.1)
    with (clip := tmp_path / "clip.mp4").open("wb") as file:
        write_clip(path, 12, 14, file)
    assert numbers(clip) == [3] * 50


def test_sound_comes_in_blocks_and_gaps_are_silence(tmp_path):
    with av.open(str(path := tmp_path / "gap.mkv"), "w") as container:
        video = container.add_stream("ffv1", RATE, width=16, height=16)
        audio = container.add_stream("pcm_s16le", 8000, layout="stereo")
        container.mux(video.encode(av.VideoFrame(16, 16)))
        for second in (2, 7):
            loud = av.AudioFrame.from_ndarray(np.full((1, 16_000), 16_384, np.int16), "s16")
            loud.sample_rate, loud.pts, loud.time_base = 8000, 8000 * second, Fraction(1, 8000)
            container.mux(audio.encode(loud))
    blocks = [*read_sound(path, 3)]
    assert [len(block) for block in blocks[:-1]] == [48_000] * 2 and blocks[0].dtype == np.float32
    assert np.concatenate(blocks)[8000::16_000].round(2).tolist() == [0, 0, 0.5, 0, 0, 0, 0, 0.5]
    silent = write(tmp_path / "silent.mp4", milliseconds=[0])
    assert [*read_sound(silent)] == [] == read_subtitles(silent)


SRT = "1\n00:00:11,000 --> 00:00:12,500\n<i>Café, then</i>\ntea\n"
ASS = (
    "[Script Info]\nScriptType: v4.00+\n[Events]\n"
    "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
    "Dialogue: 0,0:00:11.00,0:00:12.50,Default,,0,0,0,,{\\i1}Café,{\\i0}\\hthen\\Ntea\n"
    "Dialogue: 0,0:00:13.00,0:00:14.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9{\\p0}\n"
)


@pytest.mark.parametrize(
    ("name", "text"), [("a.srt", SRT), ("a.ass", ASS), ("a.vtt", "WEBVTT\n\n" + SRT)]
)
def test_subtitles_inside_a_video_are_on_our_clock(tmp_path, name, text):
    (tmp_path / name).write_text(text.replace(",000", ".000").replace(",500", ".500"), "utf-8")
    late = write(tmp_path / "late.mkv", milliseconds=range(10_000, 15_000, 1000))
    with av.open(late) as a, av.open(tmp_path / name) as b, av.open(tmp_path / "b.mkv", "w") as out:
        copies = [out.add_stream_from_template(source.streams[0]) for source in (a, b)]
        for source, copy in zip((a, b), copies, strict=True):
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = copy
                out.mux(packet)
    assert read_subtitles(tmp_path / "b.mkv") == [[(1, 2.5, "Café, then tea")]]


def test_a_file_that_is_no_video_is_unreadable_to_all(tmp_path):
    (path := tmp_path / "a.mp4").write_text("not a video")
    for read in (playback, read_subtitles, lambda path: read_frame(path, 1, 48)):
        with pytest.raises(Unreadable):
            read(path)

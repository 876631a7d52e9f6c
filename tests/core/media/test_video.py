import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from crossreel.core.media import images, video
from crossreel.core.media.images import Unreadable
from crossreel.core.media.video import read_frames
from tests.core.media.numbered_videos import add_silence, number_in, picture, write

STEADY = list(range(0, 6000, 100))
UNEVEN = np.cumsum([0, *np.random.default_rng(0).choice([20, 40, 100, 700], 39), 100]).tolist()
B_FRAMES = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
X265 = {"x265-params": f"log-level=none:{B_FRAMES}:open-gop=1"}
CASES = {
    "h264.mp4": {"options": {"x264-params": B_FRAMES}},
    "h264.mov": {},
    "h264.mkv": {"options": {"x264-params": B_FRAMES}},
    "h264_b_frames.avi": {"options": {"x264-params": B_FRAMES}},
    "mpeg4_b_frames.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "h264.m2ts": {"options": {"x264-params": B_FRAMES}},
    "hevc_open_groups.mp4": {"codec": "libx265", "options": X265},
    "hevc_open_groups.mkv": {"codec": "libx265", "options": X265},
    "h264_open_groups.mp4": {"options": {"x264-params": f"{B_FRAMES}:open-gop=1"}},
    "h264_intra_refresh.mp4": {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
    "vp8.webm": {
        "codec": "libvpx",
        "options": {"g": "12", "auto-alt-ref": "1", "lag-in-frames": "8"},
    },
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12"}},
    "av1.mp4": {"codec": "libsvtav1", "options": {"g": "12", "preset": "12"}},
    "animation.gif": {"codec": "gif", "pix_fmt": "rgb8"},
    "variable_rate.mp4": {"milliseconds": UNEVEN},
    "variable_rate.mkv": {"milliseconds": UNEVEN},
    "late_start.mkv": {"milliseconds": [7300 + time for time in STEADY]},
    "late_start.mp4": {"milliseconds": [7300 + time for time in STEADY]},
    "no_duration.mkv": {"container_options": {"live": "1"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "turned_90.mp4": {"turn": 90},
    "turned_180.mov": {"turn": 180},
    "turned_270.mp4": {"turn": 270},
    "ten_bit.mp4": {"pix_fmt": "yuv420p10le"},
    "grey.mkv": {"codec": "ffv1", "pix_fmt": "gray"},
    "odd_size.mp4": {"size": (161, 97), "pix_fmt": "yuv444p"},
    "with_sound.mp4": {"sound": True},
    "one_frame.mp4": {"milliseconds": [0]},
    "nested/v1.2 видео 动 100%.MP4": {},
}


@pytest.mark.parametrize("name", CASES)
def test_the_frame_for_a_time_is_the_one_on_screen(tmp_path, name):
    path = write(tmp_path / name, **CASES[name])
    shown_at = np.array(CASES[name].get("milliseconds", STEADY))
    shown_at = (shown_at - shown_at[0]) / 1000
    for fps in (0.5, 1.3, 25):
        frames = read_frames(path, fps, 64)
        centres = (np.arange(len(frames.jpegs)) + 0.5) / fps
        expected = np.searchsorted(shown_at, centres + 1e-6, "right") - 1
        assert [number_in(jpeg) for jpeg in frames.jpegs] == expected.tolist()
        assert frames == read_frames(path, fps, 64, skip_unneeded=False)
        assert frames == read_frames(path, fps, 64, threads=3)
    assert shown_at[-1] < frames.duration <= shown_at[-1] + 0.71


@pytest.mark.parametrize("name", ["h264.mp4", "hevc_open_groups.mkv", "vp9.webm", "av1.mp4"])
def test_usual_formats_need_no_full_decode(tmp_path, monkeypatch, name):
    monkeypatch.delattr(video, "_decode_all")
    assert len(read_frames(write(tmp_path / name, **CASES[name]), 1.3, 64).jpegs) == 8


def test_pixels_are_made_square(tmp_path):
    frames = read_frames(write(tmp_path / "wide.mp4", aspect=Fraction(3, 2)), 1, 96)
    assert images.from_jpeg(frames.jpegs[0]).size == (240, 96)


def test_a_wrong_duration_in_the_header_is_ignored(tmp_path):
    path = write(tmp_path / "video.mkv")
    right, content = read_frames(path, 1, 64), path.read_bytes()
    at = content.index(b"\x44\x89\x88") + 3
    path.write_bytes(content[:at] + struct.pack(">d", 99_000) + content[at + 8 :])
    assert read_frames(path, 1, 64) == right


def test_a_title_in_another_encoding_does_no_harm(tmp_path):
    path = write(tmp_path / "video.avi")
    right, content = read_frames(path, 1, 64), path.read_bytes()
    assert b"Lavf" in content
    path.write_bytes(content.replace(b"Lavf", "café".encode("cp1252")))
    assert read_frames(path, 1, 64) == right


def test_a_cover_picture_is_not_the_video(tmp_path):
    def with_cover(path, frames):
        with av.open(str(path), "w") as container:
            cover = container.add_stream("mjpeg", 1, width=160, height=96, pix_fmt="yuvj420p")
            cover.disposition = av.stream.Disposition.attached_pic
            stream = container.add_stream("libx264", 10, width=160, height=96) if frames else None
            add_silence(container, 2)
            container.mux(
                [*cover.encode(av.VideoFrame.from_ndarray(picture(999))), *cover.encode()]
            )
            for number in range(frames):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number))))
            container.mux(stream.encode() if frames else [])
        return path

    assert [*map(number_in, read_frames(with_cover(tmp_path / "a.mp4", 20), 1, 64).jpegs)] == [
        5,
        15,
    ]
    with pytest.raises(Unreadable, match="no video stream"):
        read_frames(with_cover(tmp_path / "song.mp4", 0), 1, 64)


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mov", "cut.mkv", "cut.avi", "cut.gif"])
def test_a_truncated_file_is_unreadable(tmp_path, name):
    options = {
        "cut.mov": {"container_options": {"movflags": "faststart"}},
        "cut.gif": CASES["animation.gif"],
    }
    path = write(tmp_path / name, **options.get(name, {}))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(Unreadable):
        read_frames(path, 1, 64)


def test_a_playlist_cannot_reach_another_file(tmp_path):
    write(tmp_path / "private.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile private.mp4\n")
    with pytest.raises(Unreadable):
        read_frames(tmp_path / "list.mp4", 1, 64)


def test_too_many_frames_are_refused_before_decoding(tmp_path):
    path = write(tmp_path / "long.mkv", milliseconds=[0, 100, 2_000_000_000])
    with pytest.raises(Unreadable, match="limit"):
        read_frames(path, 1, 64)


def test_real_videos_equal_a_sequential_decode(shared_data):
    for path in sorted((shared_data / "videos").iterdir()):
        assert read_frames(path, 0.5, 64) == read_frames(path, 0.5, 64, skip_unneeded=False), path


def test_a_real_rotation_tag_is_applied(shared_data):
    tagged = shared_data / "videos" / "video_90.mov"
    ours = np.asarray(images.from_jpeg(read_frames(tagged, 0.5, 64).jpegs[0]), float)
    with av.open(tagged) as container:  # FFmpeg's own filter is the reference
        stream, graph = container.streams.video[0], av.filter.Graph()
        frames = list(container.decode(stream))
        direction = {90: "cclock", -90: "clock"}[frames[0].rotation]
        graph.link_nodes(
            graph.add_buffer(stream), graph.add("transpose", direction), graph.add("buffersink")
        )
        graph.push(next((f for f in reversed(frames) if f.time <= 1), frames[0]))
        upright = graph.pull().to_image()
    assert (upright.width < upright.height) == (ours.shape[1] < ours.shape[0])
    assert abs(np.asarray(upright.resize(ours.shape[1::-1])) - ours).mean() < 6


@pytest.mark.parametrize(
    "kind", ["turned.jpg", "cmyk.jpg", "grey.png", "alpha.png", "deep.png", "palette.png"]
)
def test_images_come_out_as_a_viewer_shows_them(tmp_path, kind):
    upright, options = Image.fromarray(picture(357)), {}
    if kind == "turned.jpg":
        image, options["exif"] = upright.rotate(90, expand=True), Image.Exif()
        options["exif"][0x0112] = 6
    elif kind == "alpha.png":  # black ink on nothing
        image = Image.new("RGBA", upright.size)
        image.putalpha(upright.convert("L").point(lambda value: 255 - value))
    elif kind == "deep.png":
        image = Image.fromarray(np.where(picture(357)[..., 0], 60000, 5000).astype(np.uint16))
    else:
        image = upright.convert({"cmyk.jpg": "CMYK", "grey.png": "L", "palette.png": "P"}[kind])
    image.save(tmp_path / kind, **options)
    assert number_in(images.read_image(tmp_path / kind, 64).jpegs[0]) == 357

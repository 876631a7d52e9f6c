"""Colours, pose and fields come out as a player or a viewer shows them."""

import io
import itertools
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from crossreel.core.media import images, video
from crossreel.core.media.cut import write_clip, write_playable
from crossreel.core.media.video import read_frame, read_frames
from tests.core.media.numbered_videos import number_in, picture, write


def pixels_of(jpeg):
    return np.asarray(images.from_jpeg(jpeg), int)


def every_view(path, seconds=0.0):
    """One frame as sampling, a thumbnail, a clip and a conversion give it."""
    with (clip := path.with_name("clip.mp4")).open("wb") as out:
        write_clip(path, 0, seconds + 1, out)
    write_playable(path, whole := path.with_name("whole.mp4"))
    sampled = read_frames(path, 10, 96).jpegs[int(seconds * 10)]
    return [sampled, *(read_frame(file, seconds, 96) for file in (path, clip, whole))]


def flat_video(path, values, matrix, primaries, transfer, full_range):
    with av.open(str(path), "w") as out:
        stream = out.add_stream("libx264", 10, {"qp": "0"}, width=32, height=32)
        codec = stream.codec_context
        codec.pix_fmt, codec.colorspace, codec.color_range = "yuv420p10le", matrix, 1 + full_range
        codec.color_primaries, codec.color_trc = primaries, transfer
        frame = av.VideoFrame(32, 32, "yuv420p10le")
        for plane, value in zip(frame.planes, values, strict=True):
            plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
        out.mux([*stream.encode(frame), *stream.encode()])
    return path


def pq(light):
    power = (light * 203 / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    shown = light * 0.203
    scene = shown * (shown @ [0.2627, 0.678, 0.0593]) ** (-1 / 6)
    bright = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def ycbcr(rgb, red, blue):
    luma = rgb @ [red, 1 - red - blue, blue]
    return np.array([luma, (rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])


RUST = np.array([180, 90, 50])  # dim enough to lie below the roll-off of highlights
LIGHT = ((RUST / 255 + 0.055) / 1.055) ** 2.4
IN_2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]] @ LIGHT
IN_P3 = [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]] @ LIGHT
P3_SIGNAL = 1.055 * IN_P3 ** (1 / 2.4) - 0.055
LMS = [[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]] @ IN_2020 / 4096
ICTCP = [[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]] @ pq(LMS) / 4096
CODINGS = {
    "bt601": (ycbcr(RUST / 255, 0.299, 0.114), 6, 6, 6),
    "bt709": (ycbcr(RUST / 255, 0.2126, 0.0722), 1, 1, 1),
    "bt2020 constant luminance": (ycbcr(RUST / 255, 0.2627, 0.0593), 10, 2, 2),
    "ycgco": ([[1, 2, 1], [-1, 2, -1], [2, 0, -2]] @ RUST / 1020, 8, 1, 1),
    "display p3": (ycbcr(P3_SIGNAL, 0.2126, 0.0722), 1, 12, 13),
    "pq": (ycbcr(pq(IN_2020), 0.2627, 0.0593), 9, 9, 16),
    "hlg": (ycbcr(hlg(IN_2020), 0.2627, 0.0593), 9, 9, 18),
    "ictcp": (ICTCP, 14, 9, 16),
}


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("name", CODINGS)
def test_a_colour_is_the_same_however_it_is_coded(tmp_path, name, full_range):
    signal, *tags = CODINGS[name]
    scale, zero = (1023, 0) if full_range else (np.array([876, 896, 896]), 64)
    path = flat_video(tmp_path / "a.mkv", signal * scale + (zero, 512, 512), *tags, full_range)
    for jpeg in every_view(path):
        assert pixels_of(jpeg)[8, 8] == pytest.approx(RUST, abs=7)


def test_hdr_highlights_keep_their_hue_and_order(tmp_path):
    def shown(*light):
        values = ycbcr(pq(np.array(light, float)), 0.2627, 0.0593) * (876, 896, 896)
        path = flat_video(tmp_path / "a.mp4", np.add(values, (64, 512, 512)), 9, 9, 16, False)
        return pixels_of(read_frame(path, 0, 32))[8, 8]

    assert shown(1, 0, 0) == pytest.approx((240, 0, 0), abs=10)
    assert 215 < shown(1, 1, 1)[0] < shown(2, 2, 2)[0] < shown(5, 5, 5)[0] < shown(40, 40, 40)[0]


@pytest.mark.parametrize(("swap", "x", "y"), [*itertools.product((False, True), (1, -1), (1, -1))])
def test_every_display_matrix_is_applied(tmp_path, swap, x, y):
    path = write(tmp_path / "a.mp4", milliseconds=[0, 100])
    a, b, c, d = (0, y, x, 0) if swap else (x, 0, 0, y)  # (p, q) goes to (ap + cq, bp + dq)
    content = bytearray(path.read_bytes())
    struct.pack_into(
        ">5i", content, content.index(b"tkhd") + 44, *(v << 16 for v in (a, b, 0, c, d))
    )
    path.write_bytes(content)
    expected = (picture(0).swapaxes(0, 1) if swap else picture(0))[::y, ::x]
    for jpeg in every_view(path):
        assert abs(pixels_of(jpeg) - expected).mean() < 3


def test_a_size_that_changes_in_mid_stream_keeps_its_shape(tmp_path):
    parts = [((160, 96), None), ((64, 96), Fraction(3, 2))]
    files = [
        write(
            tmp_path / "a.ts", milliseconds=range(0, 1000, 100), size=size, aspect=aspect
        ).read_bytes()
        for size, aspect in parts
    ]
    (path := tmp_path / "both.ts").write_bytes(b"".join(files))
    sampled, thumbnail, *encoded = every_view(path, 1.5)
    assert pixels_of(sampled).shape == (96, 96, 3) and sampled == thumbnail
    assert number_in(sampled) == 5
    for jpeg in encoded:  # between black bars
        assert abs(pixels_of(jpeg)[:, 32:128] - pixels_of(sampled)).mean() < 8


def nal_unit(header, *parts):
    """H.264 syntax: a str is bits, an int an Exp-Golomb number, and bytes start on a boundary."""
    bits = ""
    for part in parts:
        if isinstance(part, bytes):
            bits += "0" * (-len(bits) % 8) + "".join(f"{byte:08b}" for byte in part)
        else:
            bits += (
                part if isinstance(part, str) else f"{part + 1:0{2 * (part + 1).bit_length() - 1}b}"
            )
    body = np.packbits([*map(int, bits + "1")]).tobytes()
    return b"\0\0\0\1" + bytes([header]) + re.sub(rb"\x00\x00(?=[\x00-\x03])", b"\0\0\3", body)


def coded_field(number, bottom):
    """One uncompressed macroblock of luma 16 + 2 * number. No encoder at hand codes fields."""
    order, units = number % 10, [nal_unit(9, "111")]
    if first := order == 0 and not bottom:
        timing = f"100001{1:032b}{50:032b}10000"
        units.append(nal_unit(0x67, b"\x4d\0\x1e", 0, 0, 0, 2, 1, "0", 0, 0, "0010", timing))
        units.append(nal_unit(0x68, 0, 0, "00", 0, 0, 0, "000", 0, 0, 0, "000"))
    header = [
        0,
        7,
        0,
        f"{order:04b}1{bottom}",
        *[number // 10] * first,
        f"{2 * order + bottom:06b}",
    ]
    samples = bytes([16 + 2 * number] * 256 + [128] * 128)
    units.append(nal_unit(0x65 if first else 0x61, *header, "0" * (1 + first), 0, 25, samples))
    return b"".join(units)


@pytest.mark.parametrize("fields_a_stamp", [1, 2])
def test_field_coded_h264_keeps_time(tmp_path, monkeypatch, fields_a_stamp):
    fields = [coded_field(number // 2, number % 2) for number in range(200)]
    with (
        av.open(io.BytesIO(b"".join(fields)), format="h264") as raw,
        av.open(path := tmp_path / "a.mts", "w") as out,
    ):
        stream = out.add_stream_from_template(raw.streams.video[0])
        for at in range(0, 200, fields_a_stamp):
            packet = av.Packet(b"".join(fields[at : at + fields_a_stamp]))
            packet.stream, packet.time_base, packet.pts, packet.dts = (
                stream,
                Fraction(1, 50),
                at,
                at,
            )
            out.mux(packet)

    def number(jpeg):
        return round(pixels_of(jpeg).mean() * 219 / 255 / 2)

    if fields_a_stamp == 1:
        monkeypatch.delattr(video, "_decode_all")
    frames = read_frames(path, 1.6, 16)
    assert frames.duration == pytest.approx(4, abs=0.03)
    assert [*map(number, frames.jpegs)] == [7, 23, 39, 54, 70, 85, 99]
    assert [*map(number, every_view(path, 3.05))] == pytest.approx([76] * 4, abs=1)


def read_pixels(path):
    return pixels_of(images.read_image(path, 96).jpegs[0])


@pytest.mark.parametrize("suffix", [".jpg", ".tif", ".heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_applied_once(tmp_path, suffix, orientation):
    image, path = Image.fromarray(picture(357)), tmp_path / f"a{suffix}"
    image.getexif()[0x112] = orientation
    exif = image.getexif().tobytes()
    if suffix == ".heic":
        # As a phone does: the turn is stated both by the container and in EXIF.
        quickly = {"preset": "ultrafast"}
        pillow_heif.encode("RGB", image.size, image.tobytes(), path, exif=exif, enc_params=quickly)
    else:
        image.save(path, exif=exif)
    assert abs(read_pixels(path) - np.asarray(ImageOps.exif_transpose(image))).mean() < 8
    assert "HEIF" not in Image.OPEN


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_exif_never_costs_the_photo(tmp_path):
    entries = struct.pack("<HHIIHHI4s", 0x112, 3, 1, 6, 0x11A, 2, 4, b"300")  # a number as text
    exif = np.frombuffer(b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4), np.uint8)
    image, rng = Image.fromarray(np.rot90(picture(357))), np.random.default_rng(0)
    image.save(path := tmp_path / "a.jpg", exif=exif.tobytes())
    assert number_in(images.read_image(path, 96).jpegs[0]) == 357
    for _ in range(100):
        damaged = exif.copy()
        damaged[rng.integers(6, len(exif), 2)] = rng.integers(0, 14, 2)
        image.save(path, exif=damaged.tobytes())
        assert sorted(read_pixels(path).shape) == [3, 96, 160]


def p3_profile():
    """Little CMS's sRGB, with the colorants of Display P3."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in (
        (b"rXYZ", (0.5151, 0.2412, -0.0011)),
        (b"gXYZ", (0.2920, 0.6922, 0.0419)),
        (b"bXYZ", (0.1571, 0.0666, 0.7841)),
    ):
        (at,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, at + 8, *(round(65536 * value) for value in xyz))
    return bytes(profile).replace("sRGB".encode("utf-16-be"), "wide".encode("utf-16-be"))


@pytest.mark.parametrize("name", ["p3.jpg", "p3.png", "p3.heic", "pq.png", "cmyk.jpg", "bad.jpg"])
def test_a_photo_comes_out_in_srgb(tmp_path, name):
    signal = {"p3": P3_SIGNAL, "pq": pq(IN_2020)}.get(name[:2], RUST / 255)
    image = Image.new("RGB", (64, 64), tuple(round(255 * value) for value in signal))
    if name == "p3.heic":
        tags = {"color_primaries": 12, "transfer_characteristics": 13, "matrix_coefficients": 6}
        pillow_heif.from_pillow(image).save(tmp_path / name, save_nclx_profile=True, **tags)
    elif name == "pq.png":
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 16, 0, 1]))
        image.save(tmp_path / name, pnginfo=chunks)
    else:  # a profile that is cut short, or is for RGB in a CMYK file, is ignored
        image = image.convert({"cmyk.jpg": "CMYK", "p3.png": "RGBA"}.get(name, "RGB"))
        image.save(tmp_path / name, icc_profile=p3_profile()[: 99 if name == "bad.jpg" else None])
    assert read_pixels(tmp_path / name)[8, 8] == pytest.approx(RUST, abs=4)


@pytest.mark.parametrize(
    ("kind", "black", "white"),
    [("f4", 0, 1), ("f4", 0, 255), ("f4", -400, 3000), ("i4", 0, 255), ("i4", 0, 65535)],
)
def test_floats_and_wide_integers_keep_their_greys(tmp_path, kind, black, white):
    Image.fromarray(np.tile(np.linspace(black, white, 64), (64, 1)).astype(kind)).save(
        path := tmp_path / "a.tif"
    )
    assert read_pixels(path)[8, :, 0] == pytest.approx(np.linspace(0, 255, 64), abs=3)

"""From videos to frames on disk, against decord and an ffmpeg pipe."""

import io
import shutil
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
from PIL import Image

import crossreel
from benchmarks.measure import Bench, Disagreement, Row, Work, require_agreement
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.media import images
from crossreel.core.media.listing import VIDEO_SUFFIXES, list_files
from crossreel.core.media.video import read_frames
from crossreel.core.runtime.compute.parallel import usable_cores

_COPIES_A_CORE = 4


def _write_panning_video(path: Path, size: tuple[int, int], seconds: int, group: int) -> None:
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (40, 80, 3), np.uint8))
    pixels = np.asarray(scene.resize((2 * size[0], size[1]), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": str(group)})
        stream.codec_context.width, stream.codec_context.height = size
        for frame in range(30 * seconds):
            left = frame * size[0] // (30 * seconds)
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(pixels[:, left : left + size[0]].copy()))
            )
        container.mux(stream.encode())


def _by_ffmpeg(path: Path, size: tuple[int, int], frames: int, threads: int) -> list[bytes]:
    filters = f"setpts=PTS-STARTPTS,fps=1:round=up,select='mod(n,2)',scale={size[0]}:{size[1]}"
    source = ["ffmpeg", "-v", "error", "-threads", str(threads), "-i", str(path), "-an"]
    output = ["-vf", filters, "-vsync", "0", "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    raw = subprocess.run([*source, *output], capture_output=True, check=True)
    pictures = np.frombuffer(raw.stdout, np.uint8).reshape(-1, size[1], size[0], 3)
    return [images.to_jpeg(Image.fromarray(picture)) for picture in pictures[:frames]]


def _by_decord(path: Path, size: tuple[int, int], frames: int, threads: int) -> list[bytes]:
    import decord

    reader = decord.VideoReader(str(path), width=size[0], height=size[1], num_threads=threads)
    starts = reader.get_frame_timestamp(range(len(reader)))[:, 0]
    wanted = np.searchsorted(starts - starts[0], 2 * np.arange(frames) + 1.0001, "right") - 1
    return [
        images.to_jpeg(Image.fromarray(picture)) for picture in reader.get_batch(wanted).asnumpy()
    ]


def prepare(bench: Bench) -> Iterator[Row]:
    """A frame every 2 s, as JPEGs: from many copies of each video, then from the longest alone."""
    folder = bench.videos or bench.scratch / "panning"
    if not bench.videos:
        folder.mkdir()
        cases = (
            [((128, 72), 4, 30)] if bench.tiny else [((640, 360), 60, 250), ((1280, 720), 30, 60)]
        )
        for size, seconds, group in cases:
            _write_panning_video(folder / f"{size[1]}p.mp4", size, seconds, group)
    videos = [folder / name for name in list_files(folder, VIDEO_SUFFIXES)]
    copies = _COPIES_A_CORE * usable_cores()
    rows = [_row(bench, f"prepare, {video.name}", video, copies) for video in videos]
    yield from rows
    means = np.exp(np.log([[row.ours, row.baseline] for row in rows]).mean(0)).tolist()
    yield bench.row(
        "prepare, geometric mean", {"ours": means[0], "the faster for each video": means[1]}, 2
    )
    longest = max(videos, key=lambda video: read_frames(video, 1e-3, 16).duration)
    yield _row(bench, "prepare, one video", longest, 1)


def _row(bench: Bench, name: str, video: Path, count: int) -> Row:
    folder = bench.new_folder()
    copies = [folder / f"{number}{video.suffix}" for number in range(count)]
    for copy in copies:
        copy.symlink_to(video.resolve())
    listing = folder / "a.txt"
    listing.write_text("".join(f"{copy.name} 0 0.01##query\n" for copy in copies))

    def ours() -> Path:
        out = bench.new_folder()
        with redirect_stderr(io.StringIO()):
            crossreel.prepare_moments(videos=folder, train=listing, val=listing, out=out)
        return out

    def on_every_core(read: Callable[[Path], list[bytes]]) -> None:
        out = bench.new_folder()
        with ThreadPoolExecutor(usable_cores()) as pool:
            for copy, jpegs in zip(copies, pool.map(read, copies), strict=True):
                (out / copy.name).write_bytes(b"".join(jpegs))

    stored = stored_jpegs(Dataset(ours(), "moments").shards, copies[0].name)
    expected, threads = [*map(images.from_jpeg, stored)], max(1, usable_cores() // count)
    work: dict[str, Work] = {"ours": ours}
    for against, read, present in (
        ("an ffmpeg pipe", _by_ffmpeg, shutil.which("ffmpeg")),
        ("decord", _by_decord, find_spec("decord")),
    ):
        one = partial(read, size=expected[0].size, frames=len(expected), threads=threads)
        # A last clip whose middle lies past the end gets no frame from ffmpeg.
        if present and (theirs := [np.array(images.from_jpeg(jpeg)) for jpeg in one(video)]):
            require_agreement(map(np.array, expected[: len(theirs)]), theirs, 0.1)
            work[against] = partial(on_every_core, one)
    if len(work) == 1:
        raise Disagreement(f"no baseline gave frames of {video.name}: install ffmpeg or decord")
    return bench.race(name, work, rounds=3, warm_up=0)

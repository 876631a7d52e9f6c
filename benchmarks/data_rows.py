"""Decoding, reading, scoring and searching."""

import io
import shutil
import subprocess
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from functools import partial
from importlib.util import find_spec
from itertools import count, cycle
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

import crossreel
from benchmarks.baselines import metrics as loops
from benchmarks.measure import Bench, Disagreement, Row, Work, require_agreement
from benchmarks.shapes import multi_labels
from crossreel.core.data import images, shards
from crossreel.core.data.annotations import Query
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.data.generated_videos import write_backbone
from crossreel.core.data.media import VIDEO_SUFFIXES, list_files
from crossreel.core.inference.library import shortlist
from crossreel.core.inference.library.store import IndexedFile, Store
from crossreel.core.inference.library.video_searcher import VideoSearcher
from crossreel.core.metrics.evaluate import Prediction, score
from crossreel.core.metrics.retrieval import label_precision
from crossreel.core.parallel import batched, usable_cores


def _write_panning_video(path: Path, size: tuple[int, int], seconds: int, group: int) -> None:
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (40, 80, 3), np.uint8))
    pixels = np.asarray(scene.resize((2 * size[0], size[1]), Image.Resampling.BICUBIC))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": str(group)})
        stream.width, stream.height = size
        for frame in range(30 * seconds):
            left = frame * size[0] // (30 * seconds)
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(pixels[:, left : left + size[0]].copy()))
            )
        container.mux(stream.encode())


def _by_ffmpeg(path: Path, size: tuple[int, int], frames: int) -> list[bytes]:
    filters = f"fps=1:round=up:start_time=0,select='mod(n,2)',scale={size[0]}:{size[1]}"
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-threads",
        "1",
        "-i",
        str(path),
        "-an",
        "-vf",
        filters,
        "-vsync",
        "0",
    ]
    raw = subprocess.run(
        [*command, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"], capture_output=True, check=True
    )
    pictures = np.frombuffer(raw.stdout, np.uint8).reshape(-1, size[1], size[0], 3)
    return [images.to_jpeg(Image.fromarray(picture)) for picture in pictures[:frames]]


def _by_decord(path: Path, size: tuple[int, int], frames: int) -> list[bytes]:
    import decord

    reader = decord.VideoReader(str(path), width=size[0], height=size[1], num_threads=1)
    starts = reader.get_frame_timestamp(range(len(reader)))[:, 0]
    wanted = np.searchsorted(starts - starts[0], 2 * np.arange(frames) + 1.0001, "right") - 1
    return [
        images.to_jpeg(Image.fromarray(picture)) for picture in reader.get_batch(wanted).asnumpy()
    ]


def prepare(bench: Bench) -> Iterator[Row]:
    """A frame every 2 s, as JPEGs. Each side gets one copy of the video for each core."""
    folder = bench.videos or bench.scratch / "panning"
    if not bench.videos:
        folder.mkdir()
        cases = (
            [((128, 72), 4, 30)] if bench.tiny else [((640, 360), 60, 250), ((1280, 720), 30, 60)]
        )
        for size, seconds, group in cases:
            _write_panning_video(folder / f"{size[1]}p.mp4", size, seconds, group)
    rows = [_prepare_row(bench, folder / name) for name in list_files(folder, VIDEO_SUFFIXES)]
    yield from rows
    means = np.exp(np.log([[row.ours, row.baseline] for row in rows]).mean(0)).tolist()
    yield bench.row(
        "prepare, geometric mean", {"ours": means[0], "the faster for each video": means[1]}, 2
    )


def _prepare_row(bench: Bench, video: Path) -> Row:
    folder, runs = bench.scratch / f"prepare-{video.name}", count()
    (folder / "videos").mkdir(parents=True)
    copies = [folder / "videos" / f"{number}{video.suffix}" for number in range(usable_cores())]
    for copy in copies:
        copy.symlink_to(video.resolve())
    listing = folder / "a.txt"
    listing.write_text("".join(f"{copy.name} 0 0.01##query\n" for copy in copies))

    def ours() -> Path:
        out = folder / str(next(runs))
        with redirect_stderr(io.StringIO()):
            crossreel.prepare_moments(videos=folder / "videos", train=listing, val=listing, out=out)
        return out

    expected = [
        images.from_jpeg(j) for j in stored_jpegs(Dataset(ours(), "moments").shards, copies[0].name)
    ]
    work: dict[str, Work] = {"ours": ours}
    for name, read, present in (
        ("an ffmpeg pipe", _by_ffmpeg, shutil.which("ffmpeg")),
        ("decord", _by_decord, find_spec("decord")),
    ):
        if present:
            one = partial(read, size=expected[0].size, frames=len(expected))
            theirs = [np.array(images.from_jpeg(jpeg)) for jpeg in one(video)]
            if not theirs:  # ffmpeg gives nothing for a video of under a second
                continue
            # A last clip whose middle lies past the end gets no frame from ffmpeg.
            require_agreement(
                map(np.array, expected[: max(len(theirs), len(expected) - 1)]), theirs, 0.1
            )
            work[name] = partial(_on_every_core, one, copies)
    if len(work) == 1:
        raise Disagreement("there is no baseline: install ffmpeg or decord")
    return bench.race(f"prepare, {video.name}", work, rounds=3, warm_up=0)


def _on_every_core(read: Callable[[Path], list[bytes]], videos: list[Path]) -> None:
    with ThreadPoolExecutor(len(videos)) as pool:
        list(pool.map(read, videos))


def shard_reader(bench: Bench) -> Iterator[Row]:
    """Features of QVHighlights' size, on one core. Ours reads in random order, with checksums."""
    import webdataset

    rng, samples = np.random.default_rng(0), 8 if bench.tiny else 1024
    arrays = {"embedding": rng.normal(size=(75, 512)), "taps": rng.normal(size=(75, 3, 768))}
    made = (
        shards.array_sample(str(n), {k: (a + n).astype(np.float16) for k, a in arrays.items()})
        for n in range(samples)
    )
    stored = shards.write_shards(bench.scratch / "reader", made, 64)
    order = rng.permutation(list(stored.entries)).tolist()

    def ours() -> list[float]:
        return sorted(float(stored.read_arrays([id_])[0]["taps"][-1, -1, -1]) for id_ in order)

    def default() -> list[float]:
        pipeline = webdataset.WebDataset([*map(str, stored.shards)], shardshuffle=False).decode()
        return sorted(float(sample["taps.npy"][-1, -1, -1]) for sample in pipeline)

    require_agreement([ours()], [default()], 0)
    yield bench.race("shard reader", {"ours": ours, "WebDataset's default pipeline": default}, 2)


def evaluate(bench: Bench) -> Iterator[Row]:
    """As many queries, windows and clips as QVHighlights' val split has."""
    rng, queries, predictions = np.random.default_rng(0), [], []
    for qid in range(9 if bench.tiny else 1550):
        edges = 2 * np.sort(
            rng.choice(76, 2 * min(rng.geometric(0.56), 20), replace=False)
        ).reshape(-1, 2)
        rated = {
            clip: rng.integers(0, 5, 3).tolist() for a, b in edges for clip in range(a // 2, b // 2)
        }
        queries.append(Query(qid, "", "", [(a, b) for a, b in edges.tolist()], 150, rated))
        starts = rng.choice(edges[:, 0], 10) + rng.normal(0, 5, 10)
        windows = np.column_stack(
            [starts, starts + rng.uniform(2, 60, 10), np.sort(rng.random(10))[::-1]]
        )
        predictions.append(Prediction(windows.tolist(), rng.random(75).tolist()))
    work: dict[str, Work] = {
        "ours": lambda: score(queries, predictions),
        "per-query loops": lambda: loops.moment_metrics(queries, predictions),
    }
    ours, expected = (run() for run in work.values())
    require_agreement([[ours[name] for name in expected]], [list(expected.values())], 1e-4)
    yield bench.race("evaluate", work, 10)


def mean_average_precision(bench: Bench) -> Iterator[Row]:
    rng, size = np.random.default_rng(0), 50 if bench.tiny else 2000
    labels = multi_labels(size)
    images_, texts = (
        (labels @ rng.normal(size=(21, 1024))) + rng.normal(size=(2, size, 1024)) * 9
    ).astype(np.float32)
    work: dict[str, Work] = {
        "ours": lambda: label_precision(images_, labels, texts, labels).mean_average,
        "cdist and a per-query loop": lambda: loops.mean_average_precision(
            images_, labels, texts, labels
        ),
    }
    ours, expected = (run() for run in work.values())
    require_agreement([ours], [expected], 1e-5)
    yield bench.race(f"mAP, {size} x {size}", work, 10, rounds=3)

    gallery = rng.standard_normal((94 * size, 1024), np.float32)
    gallery_labels = multi_labels(len(gallery), 1)
    tracemalloc.start()
    label_precision(images_, labels, gallery, gallery_labels)
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    yield bench.row(
        f"mAP memory, {size} x {len(gallery)}", {"ours": peak, "the limit": 2000}, 1, unit="MB"
    )


def search(bench: Bench) -> Iterator[Row]:
    """A zero-shot index of videos of 20 clips, searched from the encoded query to ranked moments.

    Vectors are 1,000 topics, each with videos around it, each with clips around that, and all
    three offsets are equally long. A query is a random clip plus noise of twice its length, which
    leaves it a cosine of about 0.45 with that clip.
    """
    videos, rng = 60 if bench.tiny else 50_000, np.random.default_rng(0)
    backbone, folder = bench.scratch / "search-backbone", bench.scratch / "index"
    write_backbone(backbone, projection=512)
    searcher = VideoSearcher(None, None, str(backbone), None)
    store = Store.create(
        folder, folder=str(folder), models={}, backbone=searcher.files.encoder.describe()
    )
    topics, queries = rng.standard_normal((1000, 512), np.float32), []
    for group in batched(range(videos), 1600):
        clips = topics[rng.integers(0, 1000, len(group)), None] + rng.standard_normal(
            (len(group), 1, 512), np.float32
        )
        clips = _unit(clips + rng.standard_normal((len(group), 20, 512), np.float32))
        queries += list(_unit(clips[:2, 7] + 2 * _unit(rng.standard_normal((2, 512), np.float32))))
        files = []
        for number, own in zip(group, clips.astype(np.float16), strict=True):
            arrays = {"embedding": own, "taps": np.empty((20, 0, 0), np.float16)}
            files.append(
                IndexedFile(
                    shards.array_sample(str(number), arrays, duration=40.0),
                    np.pad(own, ((0, 0), (0, 1))),
                )
            )
        store.add("video", files)
    shortlist.update_approximate(store, "video")
    store.commit()

    library, turn = crossreel.Library(folder), cycle(queries)
    segments = list(library.store.segments.values())
    matrix = torch.from_numpy(
        np.concatenate([segment.vectors for segment in segments]).astype(np.float32)
    )
    owners = [(segment, row) for segment in segments for row in range(segment.facts["rows"])]

    def exact(query: np.ndarray) -> list[int]:
        return (
            (matrix @ torch.from_numpy(np.append(query, np.float32(1)))).topk(10).indices.tolist()
        )

    def ours() -> list[Any]:
        text = {"embedding": next(turn), "tokens": np.zeros((1, 1), np.float16)}
        return library.searcher.search_encoded("", text, 10, folder, library.nearest)

    found = 0
    for query in queries:
        best = {owners[row][0].locate(owners[row][1]) for row in exact(query)}
        listed = library.nearest("video", np.append(query, np.float32(1)), 10)
        found += len(best & {(name, row) for _, name, row in listed})
    if (recall := found / (10 * len(queries))) < 0.95:
        raise Disagreement(f"only {recall:.1%} of the exact top 10 is found")
    seconds = bench.seconds(
        {"ours": ours, "an exact scan, which only shortlists": lambda: exact(next(turn))}, rounds=21
    )
    yield bench.row(f"search, {len(matrix)} clips, {recall:.1%} of the exact top 10", seconds)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

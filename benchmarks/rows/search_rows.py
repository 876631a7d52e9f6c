"""Searching a large index.

`python -m benchmarks search` times the search itself. To time a real server:

    python -m benchmarks.rows.search_rows --videos REELS/videos --queries REELS/val.jsonl
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import numpy as np
import psutil
import torch

import crossreel
from benchmarks.measure import Bench, Disagreement, Row
from crossreel.core import shards
from crossreel.core.formats.annotations import read_queries
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute.parallel import batched
from crossreel.core.search.catalog import File, state_of
from crossreel.core.search.query import Query
from crossreel.core.search.searchers.video_searcher import VideoSearcher
from crossreel.core.search.segment import Encoded
from crossreel.core.search.shortlist import Shortlist
from crossreel.core.search.store import Store
from crossreel.trainers.generated_videos import write_backbone


def write_index(
    out: Path, searcher: VideoSearcher, videos: Iterable[tuple[Path, Encoded]]
) -> crossreel.Library:
    """A zero-shot index from ready entries, so that no frame has to be encoded."""
    described, folders = searcher.encoder.describe(), set()
    store = Store.create(out, models={}, backbone=described, sources=searcher.sources)
    for group in batched(videos, 1600):
        for path, entry in group:
            key = entry.sample.id = storage.digest_of(str(path))
            store.files[str(path)] = File("video", key, key, state_of(str(path)))
            folders.add(str(path.parent))
        store.add("video", [entry for _, entry in group])
    store.manifest["folders"] = sorted(folders)
    store.finish()
    library = crossreel.Library(out)
    library.searcher = searcher
    return library


def search(bench: Bench) -> Iterator[Row]:
    """A zero-shot index of videos of 20 clips, searched from the encoded query to ranked moments.
    The scan is exact, so its time does not depend on the vectors, which are random."""
    count, rng = 60 if bench.tiny else 50_000, np.random.default_rng(0)
    backbone, folder = bench.scratch / "search-backbone", bench.new_folder()
    write_backbone(backbone, projection=512)

    def videos() -> Iterator[tuple[Path, Encoded]]:
        for number in range(count):
            clips = _unit(rng.standard_normal((20, 512), np.float32)).astype(np.float16)
            arrays = {"embedding": clips, "taps": np.empty((20, 0, 0), np.float16)}
            (path := folder / f"{number}.mp4").touch()
            sample = shards.array_sample("", arrays, duration=40.0)
            yield path, Encoded(sample, np.pad(clips, ((0, 0), (0, 1))))

    library = write_index(bench.scratch / "index", VideoSearcher({}, str(backbone)), videos())
    segments = library.store.segments.values()
    matrix = torch.from_numpy(np.concatenate([own.vectors for own in segments], dtype=np.float32))
    queries = _unit(rng.standard_normal((8, 512), np.float32))
    turn = cycle(queries)

    def in_fp32(query: np.ndarray) -> torch.Tensor:
        return (matrix @ torch.from_numpy(np.append(query, np.float32(1)))).topk(10).values

    def ours() -> list[Any]:
        text = {"embedding": next(turn), "tokens": np.zeros((1, 1), np.float16)}
        return library.searcher.search_encoded(Query("any", top=10), text, Shortlist(library.store))

    for query in queries:
        asked = np.append(query, np.float32(1))
        rows = islice(Shortlist(library.store).rows("video", asked), 10)
        scores = sorted((own.entry.vectors[row] @ asked for own, row in rows), reverse=True)
        if not np.allclose(scores, in_fp32(query), atol=5e-4):
            raise Disagreement("the shortlist is not the top 10")
    work = {"ours": ours, "a scan in fp32, which only shortlists": lambda: in_fp32(next(turn))}
    yield bench.row(f"search, {len(matrix)} clips", bench.seconds(work, rounds=21))


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def _large_index(real: list[Path], count: int, backbone: str | None, scratch: Path) -> Path:
    """Links to a few real videos, each link with its video's frames plus noise."""
    searcher, rng = VideoSearcher({}, backbone), np.random.default_rng(0)
    features = [searcher.finder.encode(video).features for video in real]
    (folder := scratch / "videos").mkdir()

    def videos() -> Iterator[tuple[Path, Encoded]]:
        for number, (video, own) in zip(range(count), cycle(zip(real, features, strict=True))):
            (path := folder / f"{number}{video.suffix}").symlink_to(video.resolve())
            frames = own.arrays["embedding"].astype(np.float32)
            noisy = _unit(frames + 0.01 * rng.standard_normal(frames.shape, np.float32))
            arrays = own.arrays | {"embedding": noisy.astype(np.float16)}
            yield path, searcher.entry("video", arrays, own.duration)

    write_index(scratch / "index", searcher, videos())
    return scratch / "index"


class _Client:
    def __init__(self, server: subprocess.Popen) -> None:
        assert server.stderr
        printed = (re.search(r"(http://\S+/)\?token=(\S+)", line) for line in server.stderr)
        self.base, self.token = next(filter(None, printed)).groups()
        self.server = psutil.Process(server.pid)

    def get(self, path: str, data: bytes | None = None, **values: Any) -> bytes:
        url = f"{self.base}{path}?{urlencode({'token': self.token, **values})}"
        with urllib.request.urlopen(url, data) as response:
            return response.read()

    def timed(self, calls: Iterable[Any]) -> dict[str, float]:
        """The median wall time of a call, and the server's mean CPU time, in milliseconds."""
        before, times = sum(self.server.cpu_times()[:2]), []
        for call in calls:
            started = time.perf_counter()
            call()
            times.append(1000 * (time.perf_counter() - started))
        cpu = 1000 * (sum(self.server.cpu_times()[:2]) - before) / len(times)
        return {"median_ms": round(statistics.median(times)), "cpu_ms": round(cpu)}

    def load_thumbnails(self, hits: list[dict[str, Any]]) -> None:
        def load(hit: dict[str, Any]) -> bytes:
            return self.get(f"thumbnail/{hit['id']}", at=(hit["start"] + hit["end"]) / 2)

        with ThreadPoolExecutor(6) as connections:  # as a browser opens
            list(connections.map(load, hits))


def _during_an_update(client: _Client, index: Path, real: list[Path], texts: list[str]) -> dict:
    """Eight clients search while a third of the videos are pruned and one is added."""
    folder = index.with_name("videos")
    for path in sorted(folder.iterdir())[::3]:
        path.unlink()
    shutil.copy(min(real, key=os.path.getsize), folder / f"new{real[0].suffix}")
    command = [sys.executable, "-m", "crossreel", "index", f"{folder}", f"--out={index}", "--prune"]
    update, outcomes = subprocess.Popen(command), []

    def search_until_it_ends(first: int) -> None:
        for text in islice(cycle(texts), first, None):
            has_ended = update.poll() is not None
            try:
                outcomes.append(len(json.loads(client.get("api/search", q=text))) == 5)
            except OSError:
                outcomes.append(False)
            if has_ended:
                return

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(search_until_it_ends, range(8)))
    return {"searches": len(outcomes), "errors": outcomes.count(False), "status": update.wait()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time `crossreel serve` on a large index.")
    parser.add_argument("--videos", type=Path, required=True, help="A folder of real MP4 files.")
    parser.add_argument("--queries", type=Path, required=True, help="Moment annotations.")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--real", type=int, default=5, help="How many videos are encoded.")
    parser.add_argument("--backbone")
    options = parser.parse_args()
    real = sorted(options.videos.glob("*.mp4"))[: options.real]
    texts = [query.text for query in read_queries(options.queries)][:50]
    with tempfile.TemporaryDirectory() as scratch:
        index = _large_index(real, options.count, options.backbone, Path(scratch))
        command = [sys.executable, "-m", "crossreel", "serve", str(index), "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                client = _Client(server)
                pages = [json.loads(client.get("page/search", b"", q=q, top=24)) for q in texts[:5]]
                figures = {
                    f"search, top {top}": client.timed(
                        lambda q=q, top=top: client.get("api/search", q=q, top=top) for q in texts
                    )
                    for top in (5, 24)
                }
                figures["24 new thumbnails"] = client.timed(
                    lambda page=page: client.load_thumbnails(page["hits"]) for page in pages
                )
                figures["8 clients in an update"] = _during_an_update(client, index, real, texts)
            finally:
                server.terminate()
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()

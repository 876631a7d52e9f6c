"""What the shortlist loses, with real sentences on real vectors.

    python -m benchmarks.accuracy.shortlist --data CHARADES_CLIP

The data is CLIP ViT-B/32's embedding of each second of Charades-STA's test videos.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.rows.search_rows import write_index
from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.features.feature_files import unit_rows
from crossreel.core.search.query import Query
from crossreel.core.search.searchers.video_searcher import VideoSearcher
from crossreel.core.search.segment import Encoded
from crossreel.core.search.shortlist import Shortlist

_TEXT_TOWER = "sentence-transformers/clip-ViT-B-32-multilingual-v1"


def main() -> None:
    parser = argparse.ArgumentParser(description="The shortlist's recall.")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--queries", type=int, default=100)
    options = parser.parse_args()
    searcher, files = VideoSearcher({}, _TEXT_TOWER), sorted(options.data.glob("features/*.npz"))

    def videos() -> Iterator[tuple[Path, Encoded]]:
        for file in files:
            seconds = np.load(file)["features"]
            frames = unit_rows(seconds[1 :: round(1 / searcher.fps)])
            yield file.resolve(), searcher.entry("video", {"embedding": frames}, len(seconds))

    recalls: dict[str, list[bool]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        library = write_index(Path(folder), searcher, videos())
        matrix = np.concatenate(
            [s.vectors for s in library.store.of_kind("video")], dtype=np.float32
        )
        texts = sorted({query.text for query in read_queries(options.data / "val.jsonl")})
        everything = Shortlist(library.store)
        for text in np.random.default_rng(0).permutation(texts)[: options.queries].tolist():
            asked = library.encode_query(text)["video"]
            rows = islice(everything.rows("video", asked), 10)
            tenth = np.sort(matrix @ asked)[-10] - 1e-6
            recalls["top 10 clips"] += [
                own.entry.vectors[row] @ asked >= tenth for own, row in rows
            ]
            exhaustive = searcher.search(Query(text, top=len(files)), everything)[0]
            shortlisted = {(hit.video, hit.start, hit.end) for hit in library.search(text, 10)}
            found = [(hit.video, hit.start, hit.end) in shortlisted for hit in exhaustive[:10]]
            for count in (1, 5, 10):
                recalls[f"top {count} moments"] += found[:count]
    figures = {name: f"{np.mean(own):.1%}" for name, own in recalls.items()}
    print(json.dumps({"videos": len(files), "clips": len(matrix)} | figures, indent=2))


if __name__ == "__main__":
    main()

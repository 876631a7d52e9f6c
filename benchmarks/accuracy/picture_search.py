"""Search an index of the reels' val videos by a still from each of their clips.

    python -m benchmarks.accuracy.picture_search --reels REELS --index INDEX

A still is a frame that the index did not sample, with a tenth cut from each side. The constants of
by_picture.py.py are fitted on the first half of the stills, and the rest are scored.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

import crossreel
from crossreel.core.formats.annotations import read_queries
from crossreel.core.media.images import from_jpeg
from crossreel.core.media.video import read_frame


def main() -> None:
    parser = argparse.ArgumentParser(description="Search by pictures.")
    parser.add_argument("--reels", type=Path, required=True)
    parser.add_argument("--index", type=Path, required=True)
    options = parser.parse_args()
    library, answers = crossreel.Library(options.index), []
    with tempfile.TemporaryDirectory() as folder:
        for query in read_queries(options.reels / "val.jsonl"):
            start, end = query.windows[0]
            at = 2 * round((start + end) / 4)  # the index holds the odd seconds
            still = from_jpeg(read_frame(options.reels / "videos" / f"{query.video}.mp4", at, 224))
            box = np.array([0.1, 0.1, 0.9, 0.9]) * (*still.size, *still.size)
            still.crop(tuple(box)).save(picture := Path(folder, "still.jpg"))
            hits = library.search(picture, 10)
            middles = [(Path(hit.video).stem, (hit.start + hit.end) / 2) for hit in hits]
            right = [name == query.video and start <= time <= end for name, time in middles]
            answers.append([(h.score, h.match, r) for h, r in zip(hits, right, strict=True)])
    fitted, scored = np.array_split(np.array(answers), 2)

    def nll(constants: np.ndarray) -> float:
        logits = constants[1] * (fitted[..., 0] - constants[0])
        return (np.logaddexp(0, logits) - fitted[..., 2] * logits).sum()

    even_odds, slope = minimize(nll, [0.8, 30], method="Nelder-Mead").x
    figures = {"fitted even odds": even_odds, "fitted slope": slope}
    figures["first is in the clip"] = scored[:, 0, 2].mean()
    figures["probable hits in the clip"] = scored[..., 2][scored[..., 1] >= 0.5].mean()
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}, indent=2))


if __name__ == "__main__":
    main()

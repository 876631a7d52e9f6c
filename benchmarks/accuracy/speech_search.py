"""Search for what is said in synthesised talks, among the reels' val videos.

    pip install piper-tts
    python -m benchmarks.accuracy.speech_search --reels REELS --work FOLDER [--fit]

`--fit` gives the weights of core/search/speech/match.py instead, from the text of the dev talks.
"""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw

import crossreel
from crossreel.core.formats.annotations import read_queries
from crossreel.core.formats.subtitles import Cue
from crossreel.core.metrics.moments import iou
from crossreel.core.search.hits import merged
from crossreel.core.search.query import Query
from crossreel.core.search.shortlist import Shortlist
from crossreel.core.search.speech.searcher import SpeechSearcher

_VOICES = [
    "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "en/en_US/john/medium/en_US-john-medium",
]
_KINDS, _TOLERANCE_SECONDS = ("quoted", "reworded", "by a name or number"), 3


class Talk(NamedTuple):
    name: str
    lines: list[list[str]]
    """Each line's queries, by kind. The first is also what is said."""


def read_talks(split: str) -> list[Talk]:
    text = Path(__file__).with_name("talks.txt").read_text("utf-8")
    return [
        Talk(name, [line.split(" | ") for line in body.splitlines()])
        for name, body in re.findall(rf"\[(\w+) {split}\]\n((?:.+\n)+)", text)
    ]


def synthesise(talk: Talk, voice_name: str, out: Path) -> list[float]:
    """A title slide and a voice, with one long silence. Gives when each line starts."""
    from piper import PiperVoice

    hf_hub_download("rhasspy/piper-voices", f"{voice_name}.onnx.json")
    voice = PiperVoice.load(hf_hub_download("rhasspy/piper-voices", f"{voice_name}.onnx"))
    rate, rng, parts, starts = voice.config.sample_rate, np.random.default_rng(0), [], []
    for number, (line, *_) in enumerate(talk.lines):
        parts.append(np.zeros(int(rate * (8 if number == 6 else rng.uniform(0.3, 1.2)))))
        starts.append(sum(map(len, parts)) / rate)
        parts += [chunk.audio_float_array for chunk in voice.synthesize(line)]
    sound, slide = np.concatenate(parts, dtype=np.float32), Image.new("RGB", (320, 180), "navy")
    ImageDraw.Draw(slide).text((110, 75), "Lecture", font_size=28)
    with av.open(str(out), "w") as mp4:
        pictures = mp4.add_stream("libx264", 1, width=320, height=180)
        audio = mp4.add_stream("aac", rate, layout="mono")
        for _ in range(len(sound) // rate + 1):
            mp4.mux(pictures.encode(av.VideoFrame.from_image(slide)))
        frame = av.AudioFrame.from_ndarray(sound[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        mp4.mux([*pictures.encode(), *audio.encode(frame), *audio.encode()])
    return starts


def measure(reels: Path, work: Path, split: str, **models: Any) -> dict[str, Any]:
    talks, visual, folder = read_talks(split), read_queries(reels / "val.jsonl"), work / "videos"
    folder.mkdir(parents=True, exist_ok=True)
    for name in {f"{query.video}.mp4" for query in visual}:
        if not (folder / name).exists():
            (folder / name).symlink_to((reels / "videos" / name).resolve())
    for number, talk in enumerate(read_talks("dev") + read_talks("test")):
        if not (times := folder / f".{talk.name}.json").exists():
            voice = _VOICES[number % len(_VOICES)]
            times.write_text(json.dumps(synthesise(talk, voice, folder / f"{talk.name}.mp4")))
    crossreel.index(folder, out=work / "index", transcribe=True, **models)
    library, right = crossreel.Library(work / "index"), {kind: [] for kind in _KINDS}  # type: ignore[var-annotated]
    for talk in talks:
        starts = json.loads((folder / f".{talk.name}.json").read_text())
        for start, queries in zip(starts, talk.lines, strict=True):
            for kind, text in zip(_KINDS, queries, strict=False):
                (hit,) = library.search(text, 1)
                is_near = abs(hit.start - start) <= _TOLERANCE_SECONDS
                right[kind].append(Path(hit.video).stem == talk.name and is_near)
    right["visual"], right["visual, with no speech"] = [], []
    for query in visual:
        asked, shortlist = Query(query.text, top=1), Shortlist(library.store)
        seen = library.searcher.search(asked, shortlist)
        said = library.speech.search(asked, shortlist)
        for kind, rankings in ("visual", [*seen, said]), ("visual, with no speech", seen):
            (hit,) = merged(asked, rankings)
            overlap = iou(np.array([[hit.start, hit.end]]), np.array(query.windows)).max()
            right[kind].append(Path(hit.video).stem == query.video and overlap >= 0.5)
    return {kind: f"{np.mean(own):.1%} of {len(own)}" for kind, own in right.items()}


def fit(reels: Path) -> dict[str, Any]:
    """Each query of the dev talks against each of their lines. The reels' training captions are
    queries that no line answers."""
    talks, speech = read_talks("dev"), SpeechSearcher()
    lines = [line for talk in talks for line in talk.lines]
    queries = [(text, row) for row, line in enumerate(lines) for text in line[1:]]
    queries += [(query.text, -1) for query in read_queries(reels / "train.jsonl")]

    entries = (speech.entry([Cue(0, 0, line[0]) for line in talk.lines]) for talk in talks)
    said = np.concatenate([entry.vectors for entry in entries])

    def pairs() -> Iterator[list[float]]:
        for text, answer in queries:
            wording = speech.wording(Query(text), asked := speech.query_vector(Query(text)))
            for row, similarity in enumerate(said @ asked):
                yield [*wording.features(lines[row][0], similarity), 1.0, row == answer]

    table = torch.tensor(np.array(list(pairs()), float))
    weights = torch.zeros(table.shape[1] - 1, dtype=table.dtype, requires_grad=True)
    ridge = torch.tensor([0.01, 0.2, 0.2, 0.01, 0], dtype=table.dtype)  # few queries have a name
    solver = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        solver.zero_grad()
        nll = F.binary_cross_entropy_with_logits(
            table[:, :-1] @ weights, table[:, -1], reduction="sum"
        )
        (total := nll + ridge @ weights.square()).backward()
        return total

    solver.step(loss)
    *slopes, bias = weights.tolist()
    # Hits merge with those of pictures, whose match is for one video in nine holding the answer.
    present = float(table[:, -1].sum())
    bias += np.log((len(queries) * len(talks) - present) / present / 8)
    return {"weights": [round(slope, 1) for slope in slopes], "bias": round(bias, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Search for lines of synthesised talks.")
    parser.add_argument("--reels", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="Kept, so that a rerun is quick.")
    parser.add_argument("--split", choices=["dev", "test"], default="test")
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--backbone")
    parser.add_argument("--whisper")
    options = parser.parse_args()
    models = {"backbone": options.backbone, "whisper": options.whisper}
    result = (
        fit(options.reels)
        if options.fit
        else measure(options.reels, options.work, options.split, **models)
    )
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()

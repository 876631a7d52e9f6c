"""Small videos to index, and ways to look at the results."""

import av
import numpy as np

from crossreel import Library
from crossreel.core.search.hits import file_of


def video(path, seed, seconds=8):
    """Four blocks of colour that change each second. A seed always gives the same bytes."""
    pixels = np.random.default_rng(seed).integers(0, 255, (seconds, 2, 2, 3), np.uint8)
    return write_frames(path, pixels.repeat(16, 1).repeat(16, 2))


def write_frames(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4") as out:
        options = {"preset": "ultrafast", "threads": "1"}
        stream = out.add_stream("libx264", 1, options, width=32, height=32)
        for frame in frames:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        out.mux(stream.encode())
    return path


def subtitles(path, *lines):
    """Each line is (start, end, text), in whole seconds of the first minute."""
    cues = (f"00:00:{start:02},000 --> 00:00:{end:02},000\n{text}\n" for start, end, text in lines)
    path.write_text("\n".join(f"{n}\n{cue}" for n, cue in enumerate(cues, 1)), "utf-8")
    return path


def results(index, query="the red ball moves left"):
    library = index if isinstance(index, Library) else Library(index)
    return [
        (file_of(hit), getattr(hit, "start", None), round(hit.score, 4))
        for hit in library.search(query, 200)
    ]


def names(index):
    return {file.rpartition("/")[2] for file, *_ in results(index)}

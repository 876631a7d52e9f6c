"""Find moments in a user's own videos."""

import io
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path

import torch
from PIL import PngImagePlugin

from crossreel.core.backbones.encoder import Arrays, Encoder, FeatureConfig
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.data.stream_features import Encoders
from crossreel.core.data.streams import Stream, join_query
from crossreel.core.formats.features import feature_files
from crossreel.core.formats.features.array_files import ARRAY_SUFFIXES
from crossreel.core.formats.subtitles import SUBTITLE_SUFFIXES
from crossreel.core.formats.text_files import parse_text, reading
from crossreel.core.inference import timeline
from crossreel.core.inference.common_sentences import common_bank
from crossreel.core.inference.file_features import FileEncoder, FileFeatures
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.inference.saved_model import load_model
from crossreel.core.inference.stream_files import StreamFiles
from crossreel.core.media.cut import write_clip
from crossreel.core.media.images import Unreadable
from crossreel.core.media.listing import MediaFolder
from crossreel.core.media.sampling import Sampling
from crossreel.core.media.video import read_frames
from crossreel.core.models.moments import PROBABLE, MomentModel, Pair
from crossreel.core.models.vmrnet.zero_shot import ZeroShot
from crossreel.core.runtime import storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say_some
from crossreel.core.types import MISS, Prediction, Query

_MARK = b"Software", b"crossreel timeline"
_JOINED = "end", "score", "match"


@dataclass(frozen=True)
class Moment:
    video: str
    start: float
    end: float
    score: float
    match: float = 0.0
    source: str = "picture"
    """Or "speech"."""
    text: str = ""
    """The words that are said."""


def occurrences(moments: Sequence[Moment]) -> list[Moment]:
    """The probable moments, best first. Those that touch are parts of one, and are joined."""
    joined: list[Moment] = []
    for moment in sorted((m for m in moments if m.match >= PROBABLE), key=lambda m: m.start):
        if joined and moment.start <= joined[-1].end:
            last = joined.pop()
            best = {name: max(vars(m)[name] for m in (last, moment)) for name in _JOINED}
            moment = replace(last, **best)
        joined.append(moment)
    return sorted(joined, key=lambda moment: -moment.score)


class Finder:
    """Encode a video once, then ask it many questions.

    Args:
        model: A moment model's run or folder. Without one, the backbone answers zero-shot.
        backbone: Hugging Face id or folder. With `model`, where that model's backbone now is.
        fps: Frames a second, for zero-shot (default 0.5). A model keeps its own.
        encoder: For zero-shot, a backbone that is already open.
    """

    def __init__(
        self,
        model: str | Path | None = None,
        backbone: str | Path | None = None,
        fps: float | None = None,
        *,
        encoder: Encoder | None = None,
    ) -> None:
        device = hardware.default_device()
        self.network = (
            None if model is None else load_model(model, backbone, MomentModel).to(device)
        )
        if self.network:
            self.encoders = self.network.saved.encoders(device)
            rate = self.encoders.streams[0].fps
            require(
                fps in (None, rate), f"{model} was trained at {rate} frames a second. Drop --fps."
            )
            sampling = Sampling(**self.network.saved.config["sampling"] or {"fps": rate})
        else:
            sampling = Sampling(0.5 if fps is None else fps)
            encoder = encoder or Encoder(str(backbone or DEFAULT_BACKBONE), FeatureConfig(), device)
            encoder.backbone.require_text_tower()
            if encoder.has_image_tower:
                self.encoders = Encoders(
                    [Stream("frames", "frames", sampling.fps, weight=1)], encoder
                )
            else:
                spoken = Stream("transcripts", "transcript", sampling.fps, weight=1)
                self.encoders = Encoders([spoken], encoder, encoder)
        assert sampling.fps
        self.device, self.streams = device, StreamFiles(self.encoders, sampling)
        fps = sampling.fps
        zero_shot = cache(lambda: ZeroShot(self.common_bank, fps))
        has_bank = not self.encoders.ready_queries
        self.predictor = MomentPredictor(
            self.network or zero_shot(), fps, device, zero_shot if has_bank else None
        )

    @property
    def encoder(self) -> Encoder:
        """The backbone."""
        require(
            self.encoders.backbone, "This model was trained on ready features, with no encoder."
        )
        assert self.encoders.backbone
        return self.encoders.backbone

    @property
    def files(self) -> FileEncoder:
        return FileEncoder(self.encoder, self.streams.sampling)

    @cached_property
    def common_bank(self) -> torch.Tensor:
        return common_bank(self.encoders).to(self.device)

    def encode(self, video: str | Path) -> "EncodedVideo":
        """A video, or for a model of other streams its features or transcript. Frames' features are
        kept in the user's cache folder until the file changes."""
        (features,) = self.streams.encode([Path(video)])
        if isinstance(features, str):
            raise UserError(f"Cannot read the video {video}: {features}. Check the file.")
        return EncodedVideo(self, str(video), features)

    def encode_queries(self, queries: Sequence[str]) -> list[Arrays]:
        """Sentences; for a model trained with ready queries, the paths of their features."""
        if self.encoders.ready_queries:
            for query in queries:
                require(
                    os.path.isfile(query),  # noqa: PTH113 (a long sentence is no error)
                    "This model was trained with --query_features, so it cannot read a sentence. "
                    "Give the file of the query's features, or use `evaluate --data`.",
                )
            require(not self.encoders.sentences, "This model works only on prepared data.")
            main = [feature_files.read_query(Path(query)) for query in queries]
            return [join_query(self.encoders.streams, own, own) for own in main]
        with reading("The query", "a sentence"):
            texts = [parse_text(query, "query") for query in queries]
        encoded = list(self.encoder.encode_texts(texts))
        cut = [
            text[:70] + "…" for text, (_, was_cut) in zip(texts, encoded, strict=True) if was_cut
        ]
        say_some(f"Queries cut to {self.encoder.max_tokens} tokens", cut, shown=1)
        sentences, spoken = self.encoders.sentences, encoded
        if sentences and sentences is not self.encoder:
            spoken = list(sentences.encode_texts(texts))
        return [
            join_query(self.encoders.streams, own, other)
            for (own, _), (other, _) in zip(encoded, spoken, strict=True)
        ]

    def predict(self, videos: Path, queries: Sequence[Query]) -> list[Prediction]:
        """One prediction a query; an empty one where the video is missing or cannot be read."""
        folder, rows_by_file, missing = (
            MediaFolder(videos, self.streams.suffixes),
            defaultdict(list),
            {},
        )
        for row, query in enumerate(queries):
            if file := folder.lookup(query.video, query.place):
                rows_by_file[file].append(row)
            else:
                missing[query.video] = (
                    f"{query.video}: no file ({query.place}).{folder.hint(query.video)}"
                )
        texts = self.encode_queries([query.text for query in queries])
        progress, answered = Progress("Videos", len(rows_by_file)), []
        skipped = list(missing.values())

        def pairs() -> Iterator[tuple[Pair, float]]:
            encoded = self.streams.encode([videos / file for file in rows_by_file])
            for (file, rows), features in zip(rows_by_file.items(), encoded, strict=True):
                progress.advance()
                if isinstance(features, str):
                    skipped.append(f"{file}: {features}")
                    continue
                answered.extend(rows)
                yield from ((Pair(features.arrays, texts[row]), features.duration) for row in rows)

        predictions = list(self.predictor.predict(pairs()))
        say_some("Missing or unreadable videos, whose queries get no window", skipped)
        require(predictions, f"No video in {videos} can be read. Check the files.")
        found = dict(zip(answered, predictions, strict=True))
        return [found.get(row, MISS) for row in range(len(queries))]


@dataclass
class EncodedVideo:
    finder: Finder
    path: str
    features: FileFeatures

    def predict(self, query: str, top: int = 5) -> Prediction:
        require(top >= 1, "--top must be at least 1.")
        pair = Pair(self.features.arrays, self.finder.encode_queries([query])[0])
        return next(self.finder.predictor.predict([(pair, self.features.duration)], top))

    def find(self, query: str, top: int = 5, all: bool = False) -> list[Moment]:
        """The best moments, best first. With `all`, every occurrence that probably matches."""
        if not all:
            found = self.predict(query, top)
            return [
                Moment(self.path, start, end, score, match)
                for (start, end, score), match in zip(found.windows, found.match, strict=True)
            ]
        for top in (16 * 4**power for power in count()):
            moments = self.find(query, top)
            if len(moments) < top or max(m.match for m in moments[top // 2 :]) < PROBABLE:
                break
        return occurrences(moments)

    def _require_pictures(self, flag: str) -> None:
        is_video = Path(self.path).suffix.lower() not in ARRAY_SUFFIXES | SUBTITLE_SUFFIXES
        require(is_video, f"{flag} needs the video itself, and {self.path} is none. Drop {flag}.")

    def cut(self, moments: Sequence[Moment], folder: Path) -> list[Path]:
        """Write each moment as an MP4 file, named by the video and its times. A file that has that
        name and other content stays, and the clip gets a number."""
        self._require_pictures("--clips")
        files = []
        for moment in moments:
            try:
                write_clip(Path(self.path), moment.start, moment.end, clip := io.BytesIO())
            except Unreadable as error:
                raise UserError(f"Cannot cut {self.path}: {error}. Check the file.") from error
            stem = f"{Path(self.path).stem}_{moment.start:.2f}-{moment.end:.2f}"
            names = (folder / f"{stem}{f'_{n}' if n > 1 else ''}.mp4" for n in count(1))
            files.append(
                next(f for f in names if not f.exists() or f.read_bytes() == clip.getvalue())
            )
            storage.write_bytes(files[-1], clip.getvalue())
        return files

    def draw(self, moments: Sequence[Moment], png: Path, query: str | None = None) -> None:
        """Write a picture of the moments under thumbnails of the video, and a query's saliency."""
        self._require_pictures("--timeline")
        require(
            not png.exists() or b"\0".join(_MARK) in storage.read_range(png, 0, 256),
            f"{png} exists, and is not a timeline. Choose another --timeline.",
        )
        duration, notes = self.features.duration, PngImagePlugin.PngInfo()
        notes.add_text(*_MARK)
        thumbnails = read_frames(Path(self.path), timeline.THUMBNAILS / duration, 128).jpegs
        windows = [[moment.start, moment.end, moment.match or moment.score] for moment in moments]
        found = Prediction(windows, self.predict(query).saliency if query else [])
        with storage.atomic_writer(png) as out:
            drawn = timeline.draw_timeline(thumbnails, duration, found)
            drawn.save(out, "PNG", pnginfo=notes)

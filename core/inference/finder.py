"""Find moments in a user's own videos."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from crossreel.core.backbones.encoder import Arrays, Encoder, FeatureConfig
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.formats.text_files import parse_text, reading
from crossreel.core.inference import timeline
from crossreel.core.inference.common_sentences import common_bank
from crossreel.core.inference.file_features import FileEncoder, FileFeatures
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.inference.saved_model import SavedModel, load_learned
from crossreel.core.media.cut import write_clip
from crossreel.core.media.listing import MediaFolder
from crossreel.core.media.sampling import Sampling
from crossreel.core.media.video import read_frames
from crossreel.core.models.vmrnet.config import ModelConfig, Widths
from crossreel.core.models.vmrnet.inputs import Pair
from crossreel.core.models.vmrnet.model import VMRNet
from crossreel.core.runtime import hardware, settings, storage
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import Progress, say_some
from crossreel.core.runtime.world import World
from crossreel.core.types import MISS, Prediction, Query

_TOWER = "vision.tower."


@dataclass(frozen=True)
class Moment:
    video: str
    start: float
    end: float
    score: float


class Finder:
    """Encode a video once, then ask it many questions.

    Args:
        model: A VMRNet run or saved model. Without one, the backbone answers zero-shot.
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
        device, network = hardware.default_device(), None
        sampling = Sampling(0.5 if fps is None else fps)
        if model is None:
            encoder = encoder or Encoder(str(backbone or DEFAULT_BACKBONE), FeatureConfig(), device)
        else:
            saved = SavedModel.open(model, "vmrnet")
            encoder, sampling = (
                saved.encoder(device, backbone),
                Sampling(**saved.config["sampling"]),
            )
            require(
                fps in (None, sampling.fps),
                f"{model} was trained at {sampling.fps} frames a second. Drop --fps.",
            )
            config = settings.from_dict(ModelConfig, saved.config["model"])
            network = VMRNet(config, Widths(**saved.config["widths"]))
            if config.unfrozen_layers:
                names = [name for name in saved.weights if name.startswith(_TOWER)]
                tuned = {name.removeprefix(_TOWER): saved.weights.pop(name) for name in names}
                encoder.tune(tuned, saved.facts["checksum"])
            load_learned(network, saved.weights, saved.folder)
            network.to(device).eval()
        encoder.backbone.require_text_tower()
        assert sampling.fps
        self.encoder, self.files = encoder, FileEncoder(encoder, sampling)
        self.predictor = MomentPredictor(network or self.common_bank, sampling.fps, device)

    @cached_property
    def common_bank(self) -> torch.Tensor:
        return common_bank(FeatureCache(self.encoder, storage.user_cache() / "features", World()))

    def encode(self, video: str | Path) -> "EncodedVideo":
        """Features are kept in the user's cache folder until the file changes."""
        (features,) = self.files.encode([Path(video)])
        if isinstance(features, str):
            raise UserError(f"Cannot read the video {video}: {features}. Check the file.")
        return EncodedVideo(self, str(video), features)

    def encode_queries(self, queries: Sequence[str]) -> list[Arrays]:
        with reading("The query", "a sentence"):
            texts = [parse_text(query, "query") for query in queries]
        encoded = list(self.encoder.encode_texts(texts))
        cut = [
            text[:70] + "…" for text, (_, was_cut) in zip(texts, encoded, strict=True) if was_cut
        ]
        say_some(f"Queries cut to {self.encoder.max_tokens} tokens", cut, shown=1)
        return [arrays for arrays, _ in encoded]

    def predict(self, videos: Path, queries: Sequence[Query]) -> list[Prediction]:
        """One prediction a query; an empty one where the video cannot be read."""
        folder, rows_by_file = MediaFolder(videos), defaultdict(list)
        for row, query in enumerate(queries):
            rows_by_file[folder.find(query.video, query.place)].append(row)
        texts = self.encode_queries([query.text for query in queries])
        progress, answered, skipped = Progress("Videos", len(rows_by_file)), [], []

        def pairs() -> Iterator[tuple[Pair, float]]:
            encoded = self.files.encode([videos / file for file in rows_by_file])
            for (file, rows), features in zip(rows_by_file.items(), encoded, strict=True):
                progress.advance()
                if isinstance(features, str):
                    skipped.append(f"{file}: {features}")
                    continue
                answered.extend(rows)
                yield from ((Pair(features.arrays, texts[row]), features.duration) for row in rows)

        predictions = list(self.predictor.predict(pairs()))
        say_some("Unreadable videos, whose queries get no window", skipped)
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

    def find(self, query: str, top: int = 5) -> list[Moment]:
        """The best moments, best first."""
        return [Moment(self.path, *window) for window in self.predict(query, top).windows]

    def cut(self, moments: Sequence[Moment], folder: Path) -> list[Path]:
        """Write each moment as an MP4 file, named by the video and its times."""
        files = [folder / f"{Path(self.path).stem}_{m.start:.2f}-{m.end:.2f}.mp4" for m in moments]
        for moment, file in zip(moments, files, strict=True):
            with storage.atomic_writer(file) as out:
                write_clip(Path(self.path), moment.start, moment.end, out)
        return files

    def draw(self, query: str, png: Path, top: int = 5) -> None:
        """Write a picture of the best moments under thumbnails of the video."""
        duration = self.features.duration
        thumbnails = read_frames(Path(self.path), timeline.THUMBNAILS / duration, 128).jpegs
        with storage.atomic_writer(png) as out:
            timeline.draw_timeline(thumbnails, duration, self.predict(query, top)).save(out, "PNG")

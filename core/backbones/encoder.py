"""Run the frozen backbone over JPEGs and sentences, in batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from crossreel.core.backbones.files import find_backbone
from crossreel.core.backbones.towers import Backbone, TextTower, VisionTower
from crossreel.core.media import images
from crossreel.core.runtime import hardware, storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.transfer import in_background

Arrays = dict[str, np.ndarray]
Jpeg = bytes | memoryview
Alteration = Callable[[Image.Image], Image.Image]
_FEATURE_VERSION = 2
_FRAMES_PER_PART, _PARTS_PER_GPU_BATCH = 16, 16
_TEXTS_PER_BATCH = {"cpu": 32, "cuda": 512}


@dataclass
class FeatureConfig:
    """How the backbone is run.

    Args:
        revision: A branch, tag or commit of a hub backbone.
        taps: Layers of the image tower, from 1, whose output is kept. Default: at a quarter, half
            and three quarters of its depth.
        max_tokens: Longer texts are cut.
        precision: auto is bf16 on hardware that has it, else fp32.
        cache: Folder or URL for feature shards. Default: the user's cache folder, or DATA/cache
            when DATA is a URL or the run spans nodes.
    """

    revision: str | None = None
    taps: list[int] | None = None
    max_tokens: int = 32
    precision: hardware.Precision = "auto"
    cache: str | None = None


class Encoder:
    def __init__(self, name: str, config: FeatureConfig, device: torch.device) -> None:
        self.backbone = Backbone(find_backbone(name, config.revision))
        self.device, self.max_tokens = device, config.max_tokens
        self.bf16 = hardware.uses_bf16(config.precision, device)
        self.dtype = torch.bfloat16 if self.bf16 else torch.float32
        self._tuned: Mapping[str, torch.Tensor] = {}
        self.tuned_by = ""
        hardware.keep_freed_memory()
        depth = self.backbone.depth
        quarters = {max(1, depth * quarter // 4) for quarter in (1, 2, 3)}
        taps = quarters if config.taps is None else config.taps
        self.taps = sorted(set(taps)) if self.backbone.has_text_tower else []
        require(
            all(1 <= layer <= depth for layer in self.taps),
            f"features.taps must be layers from 1 to {depth}.",
        )
        require(self.max_tokens >= 3, "features.max_tokens must be at least 3.")

    def key(self, *facts: Any) -> str:
        """Names all that decides a feature."""
        return storage.digest_of(_FEATURE_VERSION, self.backbone.files.identity, self.bf16, *facts)

    def describe(self) -> dict[str, Any]:
        """What a saved model needs in order to make the same features again."""
        files = self.backbone.files
        return {
            "name": files.name,
            "revision": files.revision,
            "content": files.content,
            "taps": self.taps,
            "max_tokens": self.max_tokens,
            "bf16": self.bf16,
        }

    def tune(self, weights: Mapping[str, torch.Tensor], checksum: str) -> None:
        """Before any use: take the image tower's layers that a model trained."""
        self._tuned, self.tuned_by = weights, checksum

    def image_tower(self, model: Any, unfrozen_layers: int = 0) -> VisionTower:
        processor = self.backbone.processor
        return VisionTower(model, processor, self.taps, self.device, self.dtype, unfrozen_layers)

    @cached_property
    def vision(self) -> VisionTower:
        if self._tuned:
            self.backbone.model.vision_model.load_state_dict(self._tuned, strict=False)
        return self.image_tower(self.backbone.model)

    @cached_property
    def text(self) -> TextTower:
        return TextTower(self.backbone.model, self.device, self.dtype)

    def pixels(
        self, jpegs: Sequence[Jpeg], alter: Alteration = lambda image: image
    ) -> torch.Tensor:
        pictures = [self.backbone.resize(alter(images.from_jpeg(jpeg))) for jpeg in jpegs]
        return torch.from_numpy(np.stack(pictures))

    def encode_videos(self, videos: Iterable[Sequence[Jpeg]]) -> Iterator[Arrays]:
        """Each video's `embedding` and `taps`. Batches run on across videos, so all are full."""
        vision = self.vision  # loaded here, not in the threads below
        lengths: deque[int] = deque()

        def frames() -> Iterator[Jpeg]:
            for jpegs in videos:
                lengths.append(len(jpegs))
                yield from jpegs

        def decode(jpegs: list[Jpeg]) -> torch.Tensor:
            return in_background(lambda: self.pixels(jpegs), self.device)

        def encode(parts: list[torch.Tensor]) -> list[np.ndarray]:
            with torch.no_grad(), hardware.autocast(self.device, self.bf16):
                return [own.half().cpu().numpy() for own in vision(torch.cat(parts))]

        parts = batched(frames(), _FRAMES_PER_PART)
        outputs: Iterator[list[np.ndarray]]
        if self.device.type == "cpu":  # the tower already takes every core
            outputs = (encode([decode(part)]) for part in parts)
        else:  # a thread of its own keeps the GPU fed while the caller stores the results
            decoded = map_ahead(decode, parts, usable_cores(), ahead=4 * _PARTS_PER_GPU_BATCH)
            outputs = map_ahead(encode, batched(decoded, _PARTS_PER_GPU_BATCH), threads=1)
        rows: deque[tuple[np.ndarray, np.ndarray]] = deque()
        for output in outputs:
            rows.extend(zip(*output, strict=True))
            while lengths and len(rows) >= lengths[0]:
                embedding, taps = zip(
                    *[rows.popleft() for _ in range(lengths.popleft())], strict=True
                )
                yield {"embedding": np.stack(embedding), "taps": np.stack(taps)}

    def encode_texts(self, texts: Iterable[str]) -> Iterator[tuple[Arrays, bool]]:
        """Each text's `embedding` and `tokens`, and whether it was cut."""
        self.backbone.require_text_tower()
        for batch in batched(texts, _TEXTS_PER_BATCH[self.device.type]):
            ids, lengths, cut = self.backbone.tokenize(batch, self.max_tokens)
            with torch.no_grad(), hardware.autocast(self.device, self.bf16):
                encoded = self.text(ids.to(self.device))
            embeddings, tokens = (part.cpu().numpy() for part in encoded)
            for row, length in enumerate(lengths):
                yield {"embedding": embeddings[row], "tokens": tokens[row, :length]}, cut[row]

"""Run the frozen backbone over JPEGs and sentences, in batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from crossreel.core.backbones.backbone import Side
from crossreel.core.backbones.families import adapter_for
from crossreel.core.backbones.files import find_backbone
from crossreel.core.backbones.towers import TextTower, Tokens, VisionTower
from crossreel.core.media import images
from crossreel.core.runtime import settings, storage
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.parallel import batched, map_ahead, usable_cores
from crossreel.core.runtime.compute.transfer import in_background, move
from crossreel.core.runtime.errors import require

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
        max_tokens: Longer texts are cut. Default: as many as the backbone takes.
        crop: Keep only the centre of a picture, where the backbone's own preprocessing does.
        precision: auto is bf16 on hardware that has it, else fp32.
        cache: Folder or URL for feature shards. Default: the user's cache folder, or DATA/cache
            when DATA is a URL or the run spans nodes.
    """

    revision: str | None = None
    taps: list[int] | None = None
    max_tokens: int | None = settings.added(None, before=32)
    precision: hardware.Precision = "auto"
    cache: str | None = None
    crop: bool = settings.added(False, before=True)


class Encoder:
    def __init__(self, name: str, config: FeatureConfig, device: torch.device) -> None:
        backbone = self.backbone = adapter_for(find_backbone(name, config.revision))
        self.has_image_tower = backbone.has_image_tower
        self.has_text_tower = backbone.has_text_tower
        self.device, self.crop = device, config.crop and backbone.may_crop
        self.bf16 = hardware.uses_bf16(config.precision, device)
        self.dtype = torch.bfloat16 if self.bf16 else torch.float32
        self.tuned: dict[Side, dict[str, torch.Tensor]] = {"vision": {}, "text": {}}
        self.tuned_by = ""
        depth = backbone.depth
        quarters = {max(1, depth * quarter // 4) for quarter in (1, 2, 3)}
        taps = quarters if config.taps is None else config.taps
        self.taps = sorted(set(taps)) if depth else []
        require(
            all(1 <= layer <= depth for layer in self.taps),
            f"features.taps must be layers from 1 to {depth}.",
        )
        asked = backbone.max_tokens if config.max_tokens is None else config.max_tokens
        require(asked >= 3, "features.max_tokens must be at least 3.")
        self.max_tokens = min(asked, backbone.max_tokens)

    def key(self, *facts: Any) -> str:
        """Names all that decides a feature."""
        uncropped = self.backbone.may_crop and not self.crop
        version = [_FEATURE_VERSION, uncropped, self.tuned_by]
        made = (
            version if uncropped or self.tuned_by else _FEATURE_VERSION
        )  # as older caches have it
        return storage.digest_of(made, self.backbone.files.identity, self.bf16, *facts)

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
            "crop": self.crop,
        }

    @classmethod
    def restore(
        cls,
        described: Mapping[str, Any],
        device: torch.device,
        moved_to: str | Path | None = None,
        made: object = "The model or index",
    ) -> "Encoder":
        """The encoder that `describe` described. `moved_to` is the backbone's new place, if it has
        one, and `made` names what holds the description, for messages."""
        kept = {
            key: described[key]
            for key in ("revision", "taps", "max_tokens", "crop")
            if key in described
        }
        precision = "auto" if described["bf16"] else "fp32"
        config = settings.from_dict(FeatureConfig, kept | {"precision": precision})
        encoder = cls(str(moved_to or described["name"]), config, device)
        require_same_backbone(described, encoder, made)
        return encoder

    def tune(self, weights: Mapping[str, torch.Tensor], checksum: str) -> None:
        """From now on, encode with trained weights, which `checksum` names. Theirs are the names
        that `TunedBackbone` gives them."""
        self.tuned, self.tuned_by = {"vision": {}, "text": {}}, checksum
        for name, weight in weights.items():
            side, _, rest = name.partition(".")
            self.tuned[cast(Side, side)][rest] = weight
        for loaded in self.tuned:
            vars(self).pop(loaded, None)

    def image_tower(self, model: Any = None, unfrozen_layers: int = 0) -> VisionTower:
        """A new tower on the device, over `model` or over weights of its own."""
        backbone = self.backbone
        backbone.require_image_tower()
        tower = backbone.vision_tower(backbone.load_model("vision") if model is None else model)
        tower.taps, tower.dtype, layers = self.taps, self.dtype, tower.layers
        tower.normalise_as(backbone.processor)
        require(
            unfrozen_layers <= len(layers),
            f"The backbone has only {len(layers)} layers to unfreeze.",
        )
        for layer in layers[len(layers) - unfrozen_layers :]:
            layer.requires_grad_(True)
        return tower.to(self.device)

    def text_tower(self) -> TextTower:
        """A new tower on the device, with weights of its own."""
        self.backbone.require_text_tower()
        tower = self.backbone.text_tower(self.backbone.load_model("text"))
        tower.dtype = self.dtype
        return tower.to(self.device)

    @cached_property
    def vision(self) -> VisionTower:
        tower = self.image_tower()
        tower.merge(self.tuned["vision"])
        return tower

    @cached_property
    def text(self) -> TextTower:
        tower = self.text_tower()
        tower.merge(self.tuned["text"])
        return tower

    def tokenize(self, texts: Sequence[str], documents: bool = False) -> Tokens:
        self.backbone.require_text_tower()
        return self.backbone.tokenize(texts, self.max_tokens, documents)

    def pixels(
        self, jpegs: Sequence[Jpeg], alter: Alteration = lambda image: image
    ) -> torch.Tensor:
        pictures = [
            self.backbone.resize(alter(images.from_jpeg(jpeg)), self.crop) for jpeg in jpegs
        ]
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

    def encode_texts(
        self, texts: Iterable[str], documents: bool = False
    ) -> Iterator[tuple[Arrays, bool]]:
        """Each text's `embedding` and `tokens`, and whether it was cut. Texts are queries unless
        they are `documents`, such as transcripts, for which a model may have another prompt."""
        for batch in batched(texts, _TEXTS_PER_BATCH[self.device.type]):
            tokens, tower = self.tokenize(batch, documents), self.text
            with torch.no_grad(), hardware.autocast(self.device, self.bf16):
                encoded = tower(move(tokens, self.device))
            embeddings, states = (part.half().cpu().numpy() for part in encoded)
            lengths, cut = tokens.attended.sum(1).tolist(), tokens.cut.tolist()
            for row, length in enumerate(lengths):
                yield {"embedding": embeddings[row], "tokens": states[row, :length]}, cut[row]


def require_same_backbone(described: Mapping[str, Any], encoder: Encoder, made: object) -> None:
    files = encoder.backbone.files
    require(
        files.identity == described["revision"] or files.content == described["content"],
        f"{made} was made with the backbone {described['name']}, and {files.name} differs from "
        "that. Give --backbone the original, or a copy of its files.",
    )

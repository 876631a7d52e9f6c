"""Train VMRNet, which finds the moment of a video that a sentence describes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch

from crossreel.core.data.features import Stretches
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.media import images
from crossreel.core.models.vmrnet.base import Network
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.model import VMRNet, build
from crossreel.core.models.vmrnet.paper.version_1 import Version1
from crossreel.core.runtime.errors import require
from crossreel.trainers.engine.config import OptimizerConfig
from crossreel.trainers.engine.task import Phase
from crossreel.trainers.moments import MomentConfig, MomentTask

_LEAST_STEPS = 400


@dataclass
class VMRNetConfig(MomentConfig):
    """Train VMRNet.

    Args:
        stream: Run the image tower in every step, in place of caching its features.
    """

    epochs: int | None = None
    stream: bool = False
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=3e-3))
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)


class VMRNetTask(MomentTask[VMRNetConfig]):
    name, config_type, model_type = "vmrnet", VMRNetConfig, VMRNet
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 10,
        "model": {"width": 64, "members": 1, "dropout": 0.0}
        | {"video_dropout": 0.0, "text_dropout": 0.0},
    }

    @property
    def reads_pixels(self) -> bool:
        config = self.config
        return not config.tune and (
            config.stream or config.augment or config.model.unfrozen_layers > 0
        )

    def prepare(self) -> None:
        require(
            not self.reads_pixels or list(self.data.parts) == ["frames"],
            "--stream, --augment and model.unfrozen_layers need data of frames alone. Drop them.",
        )
        require(
            "frames" not in self.data.parts
            or self.config.model.vtemo_layers <= len(self.encoder.taps),
            "Each VTEMo layer needs a tap. Add to features.taps, or lower model.vtemo_layers.",
        )
        super().prepare()

    def phases(self) -> list[Phase]:
        """A small set takes more epochs to settle, and a large one can use more. With no shared
        space there is no rule to start from."""
        queries = len(self.train)
        settling = min(math.ceil(_LEAST_STEPS * self.config.batch_size / queries), 40)
        epochs = max(settling, int(np.clip(queries // 1000, 6, 20)))
        return [Phase("train", self.config.epochs or epochs * (1 if self.widths.common else 3))]

    def new_model(self) -> Network:
        config = self.config.model
        if config.width is None:
            width = 32 if len(self.train) < 5_000 else 64 if len(self.train) < 40_000 else 128
            config = replace(config, width=width)
        return build(config, self.widths)

    def build_model(self) -> Network:
        model = self.new_model()
        if self.reads_pixels:
            model.vision = self.encoder.image_tower(
                unfrozen_layers=self.config.model.unfrozen_layers
            )
            if self.config.engine.zero == 3:  # every worker must then call each layer equally often
                model.frames_per_pass = None
        if isinstance(model, VMRNet):
            texts = self.features.read_queries(self.bank)
            tokens = np.concatenate([text["tokens"] for text in texts])
            model.mean_token[:] = torch.from_numpy(tokens.mean(0, np.float32))
            queries = np.stack([text["embedding"] for text in texts])
            model.mean_query[:] = torch.from_numpy(queries.mean(0, np.float32))
            if self.widths.common:
                model.bank[:] = self.common_bank
        elif isinstance(model, Version1) and model.config.alignment:
            model.alignment.bank[:] = torch.from_numpy(self.features.embeddings(self.bank))
            numbers = [self.video_numbers[query.video] for query in self.bank]
            model.alignment.bank_videos[:] = torch.tensor(numbers)
        return model

    def read_videos(
        self,
        names: Sequence[str],
        stretches: Stretches = None,
        epoch: int | None = None,
        encoded: bool = False,
    ) -> Sequence[Mapping[str, Any]]:
        if not self.reads_pixels:
            return super().read_videos(names, stretches, epoch)

        def read(name: str, first: int | None, stop: int | None) -> Mapping[str, Any]:
            jpegs = stored_jpegs(self.data.shards, name)[first:stop]
            if encoded:
                return next(self.encoder.encode_videos([jpegs]))
            if epoch is None or not self.config.augment:
                return {"pixels": self.encoder.pixels(jpegs).numpy()}
            rng = np.random.default_rng([self.config.seed, epoch, self.video_numbers[name]])
            return {"pixels": self.encoder.pixels(jpegs, images.random_alteration(rng)).numpy()}

        rows = stretches or [slice(None)] * len(names)
        wanted = [(name, own.start, own.stop) for name, own in zip(names, rows, strict=True)]
        distinct = {own: read(*own) for own in dict.fromkeys(wanted)}
        return [distinct[own] for own in wanted]


if __name__ == "__main__":
    from crossreel.trainers.engine.script import main

    main("vmrnet")

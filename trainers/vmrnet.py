"""Train VMRNet, which finds the moment of a video that a sentence describes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch

from crossreel.core.data.features import Stretches
from crossreel.core.data.frame_shards import stored_jpegs
from crossreel.core.media import images
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.model import VMRNet
from crossreel.core.runtime.errors import require
from crossreel.trainers.engine.config import OptimizerConfig
from crossreel.trainers.moments import MomentConfig, MomentTask


@dataclass
class VMRNetConfig(MomentConfig):
    """Train VMRNet.

    Args:
        stream: Run the image tower in every step, in place of caching its features.
    """

    stream: bool = False
    optimizer: OptimizerConfig = field(default_factory=lambda: OptimizerConfig(lr=2e-3))
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)


class VMRNetTask(MomentTask[VMRNetConfig]):
    name, config_type, model_type = "vmrnet", VMRNetConfig, VMRNet
    demo_settings: ClassVar[dict[str, Any]] = {
        "epochs": 12,
        "optimizer.lr": 3e-3,
        "model": {"width": 64, "vtemo_width": 64, "heads": 2, "decoder_layers": 1}
        | {"dropout": 0.0, "video_dropout": 0.0, "text_dropout": 0.0},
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

    def build_model(self) -> VMRNet:
        model = self.new_model()
        if self.reads_pixels:
            model.vision = self.encoder.image_tower(
                unfrozen_layers=self.config.model.unfrozen_layers
            )
            if self.config.engine.zero == 3:  # every worker must then call each layer equally often
                model.frames_per_pass = None
        if self.config.model.alignment:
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

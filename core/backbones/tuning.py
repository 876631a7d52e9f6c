"""Fine-tune the top layers of a backbone's towers, and export the result."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from crossreel.core.backbones.backbone import Side
from crossreel.core.backbones.encoder import Encoder
from crossreel.core.backbones.towers import (
    FrameFeatures,
    FrameStates,
    TextFeatures,
    Tokens,
    Tower,
)
from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.storage import Location


@dataclass
class TuneConfig:
    """Which of the backbone's weights are trained. Token and patch embeddings never are.

    Args:
        method: lora adds low-rank updates to the layers' linear maps. full trains the layers
            themselves, and the head above them. Default: the backbone stays frozen.
        layers: How many top layers of each tower. Default: all.
        rank: Of LoRA's updates.
    """

    method: Literal["lora", "full"] | None = None
    layers: int | None = None
    rank: int = 16

    def __post_init__(self) -> None:
        require(self.layers is None or self.layers >= 1, "tune.layers must be at least 1.")
        require(self.rank >= 1, "tune.rank must be at least 1.")


class TunedBackbone(nn.Module):
    """The towers, in which only what `config` names requires gradients.

    The `frozen_*` methods run a tower up to its first tuned layer. Their output does not change
    with training, so it can be cached, and given to `encode_*` in every epoch.
    """

    def __init__(
        self,
        encoder: Encoder,
        config: TuneConfig,
        sides: Collection[Side] = ("vision", "text"),
        checkpointing: bool = False,
    ) -> None:
        """Those of `sides` that the backbone has are loaded. With `checkpointing`, a tuned layer
        keeps only its input, and is run again in the backward pass."""
        super().__init__()
        self.splits: dict[Side, int] = {}
        """For each loaded tower, how many layers `frozen_*` runs. With none, cache nothing."""
        if "vision" in sides and encoder.has_image_tower:
            self.vision = encoder.image_tower()
            self.splits["vision"] = _make_tunable(self.vision, config, checkpointing)
        if "text" in sides and encoder.has_text_tower:
            self.text = encoder.text_tower()
            self.splits["text"] = _make_tunable(self.text, config, checkpointing)
        require(self.splits, f"{encoder.backbone.files.name} has no tower that this run can tune.")

    def frozen_frames(self, pixels: Tensor) -> FrameStates:
        return self.vision.lower(pixels, self.splits["vision"])

    def frozen_texts(self, tokens: Tokens) -> Tensor:
        """[texts, positions, hidden width]."""
        return self.text.lower(tokens, self.splits["text"])

    def encode_frames(self, frames: Tensor | FrameStates) -> FrameFeatures:
        """From `Encoder.pixels`, or from what `frozen_frames` made of them."""
        states = self.frozen_frames(frames) if isinstance(frames, Tensor) else frames
        return self.vision.upper(states, self.splits["vision"])

    def encode_texts(self, tokens: Tokens, states: Tensor | None = None) -> TextFeatures:
        """From `Encoder.tokenize`, and perhaps what `frozen_texts` made of that."""
        hidden = self.frozen_texts(tokens) if states is None else states
        return self.text.upper(hidden, tokens, self.splits["text"])

    def forward(
        self, frames: Tensor | FrameStates, tokens: Tokens, text_states: Tensor | None = None
    ) -> tuple[FrameFeatures, TextFeatures]:
        return self.encode_frames(frames), self.encode_texts(tokens, text_states)

    def tuned_weights(self) -> dict[str, Tensor]:
        """All that training changes, as `Encoder.tune` takes it."""
        return {name: own.detach() for name, own in self.named_parameters() if own.requires_grad}


def _make_tunable(tower: Tower, config: TuneConfig, checkpointing: bool) -> int:
    """Returns the number of layers that can be run ahead of training."""
    require(config.method, "Choose how to tune the backbone: --tune lora or --tune full.")
    layers = tower.layers
    tuned = layers[-(config.layers or len(layers)) :]  # towers may differ in depth
    require(tuned, "No layers were found in this backbone, so it cannot be tuned.")
    if config.method == "full":
        for module in (*tuned, *tower.head):
            module.requires_grad_(True)
    else:
        from peft import LoraConfig, inject_adapter_in_model

        linears = {own for layer in tuned for own in layer.modules() if type(own) is nn.Linear}
        names = [name for name, own in tower.named_modules() if own in linears]
        require(names, "This backbone's layers have no linear maps for LoRA. Use --tune full.")
        # With alpha equal to the rank, the stored matrices' product is the update itself.
        lora = LoraConfig(r=config.rank, lora_alpha=config.rank, target_modules=names)
        inject_adapter_in_model(lora, tower)
    if checkpointing:
        for layer in tuned:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return len(layers) - len(tuned) if tower.steps() else 0


def export_backbone(encoder: Encoder, out: str | Location) -> None:
    """Write the encoder's backbone, with what `Encoder.tune` gave it merged in, in the layout of
    the original."""
    folder, backbone = storage.locate(out), encoder.backbone
    require(
        not storage.names_in(folder),
        f"{folder} already holds files, and is never overwritten. Choose another folder.",
    )
    model = backbone.load_model()
    if encoder.has_image_tower:
        backbone.vision_tower(model).merge(encoder.tuned["vision"])
    if encoder.has_text_tower:
        backbone.text_tower(model).merge(encoder.tuned["text"])
    with TemporaryDirectory() as scratch:
        backbone.save_model(model, Path(scratch))
        if backbone.may_crop and not encoder.crop:
            backbone.save_uncropped_processor(Path(scratch))
        storage.copy_files(Path(scratch), folder)

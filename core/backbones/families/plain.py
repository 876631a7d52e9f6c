"""Any other dual encoder or image model, run as transformers runs it."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor, nn

from crossreel.core.backbones.backbone import Backbone, Side
from crossreel.core.backbones.files import cannot_load
from crossreel.core.backbones.towers import TextTower, Tokens, VisionTower, longest_stack

_CONVNEXT_STOPS_CROPPING = 384


class DualVision(VisionTower):
    @property
    def layers(self) -> Sequence[nn.Module]:
        return longest_stack(self.tower.vision_model)

    def pool(self, hidden: Tensor) -> Tensor:
        return self.tower.get_image_features(pixel_values=hidden).pooler_output


class DualText(TextTower):
    @property
    def layers(self) -> Sequence[nn.Module]:
        return longest_stack(self.tower.text_model)

    def pool(self, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        mask = tokens.attended.long()
        output = self.tower.get_text_features(input_ids=tokens.ids, attention_mask=mask)
        return output.pooler_output, output.last_hidden_state


class DualEncoder(Backbone):
    def load_model(self, side: Side | None = None) -> Any:
        model = super().load_model()
        needed = ("vision_model", "text_model", "get_image_features", "get_text_features")
        if not all(hasattr(model, name) for name in needed):
            raise cannot_load(self.files.name, f"{type(model).__name__} is not a dual encoder")
        if side:
            setattr(model, "text_model" if side == "vision" else "vision_model", None)
        return model

    def vision_tower(self, model: Any) -> VisionTower:
        return DualVision(model)

    def text_tower(self, model: Any) -> TextTower:
        return DualText(model)


class PooledVision(VisionTower):
    def pool(self, hidden: Tensor) -> Tensor:
        output = self.tower(pixel_values=hidden)
        pooled = output.get("pooler_output")
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)


class VisionOnly(Backbone):
    has_text_tower = False

    def vision_tower(self, model: Any) -> VisionTower:
        return PooledVision(model)

    def size_before_crop(self, image: Image.Image, size: Any) -> tuple[int, int]:
        """ResNet and ConvNeXt state the crop's size, and its share of the picture."""
        side, share = size.get("shortest_edge"), getattr(self.processor, "crop_pct", None)
        if side and share:
            if side >= _CONVNEXT_STOPS_CROPPING:
                return side, side
            size = {"shortest_edge": int(side / share)}
        return super().size_before_crop(image, size)

"""CLIP: a class token for pictures, and a causal text tower that is read at the end token."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from crossreel.core.backbones.backbone import Backbone, Side
from crossreel.core.backbones.families.frozen_layers import FrozenLayers
from crossreel.core.backbones.files import BackboneFiles
from crossreel.core.backbones.towers import Step, TextTower, Tokens, Tower, VisionTower

_MISSTATED_END_TOKEN = 2


class ClipLayers(Tower):
    """A tower of CLIP's layers, which SigLIP has too."""

    causal = class_token = False

    @property
    def layers(self) -> Sequence[nn.Module]:
        return list(self.tower.encoder.layers)

    @cached_property
    def _frozen(self) -> FrozenLayers:
        return FrozenLayers(self.causal, self.class_token)

    def steps(self) -> Sequence[Step]:
        return self._frozen.steps(self.layers, self.dtype)


class ClipVision(ClipLayers, VisionTower):
    class_token = True

    def embed(self, pictures: Tensor) -> Tensor:
        return self.tower.pre_layrnorm(self.tower.embeddings(pictures))

    @property
    def head(self) -> Sequence[nn.Module]:
        return [self.tower.post_layernorm, self.projection]

    def tap(self, hidden: Tensor) -> Tensor:
        return hidden[:, 0]

    def pool(self, hidden: Tensor) -> Tensor:
        return self.tower.post_layernorm(hidden[:, 0])


class ClipText(ClipLayers, TextTower):
    causal = True  # so padding cannot reach the tokens before it

    @property
    def head(self) -> Sequence[nn.Module]:
        return [self.tower.final_layer_norm, self.projection]

    def embed(self, tokens: Tokens) -> Tensor:
        return self.tower.embeddings(input_ids=tokens.ids)

    def pool(self, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        states, end = self.tower.final_layer_norm(hidden), self.tower.config.eos_token_id
        # OpenAI's configs give a wrong id. There, the end token has the highest.
        marks = tokens.ids if end == _MISSTATED_END_TOKEN else (tokens.ids == end).int()
        return states[torch.arange(len(states), device=states.device), marks.argmax(1)], states


class Clip(Backbone):
    lower_case = True
    usual_positions = 77

    def __init__(self, files: BackboneFiles) -> None:
        super().__init__(files)
        # A config may leave out whatever is at transformers' default.
        vision, text = (self.config.get(key) or {} for key in ("vision_config", "text_config"))
        self.depth = vision.get("num_hidden_layers", 12)
        self.max_tokens = text.get("max_position_embeddings", self.usual_positions)

    def load_model(self, side: Side | None = None) -> Any:
        if side is None:
            return self.load_as("AutoModel", attn_implementation="sdpa")
        from transformers import AutoConfig

        whole = self._load(AutoConfig)
        config = getattr(whole, f"{side}_config")
        return self.load_as(
            self.tower_class(side, whole, config), config=config, attn_implementation="sdpa"
        )

    def tower_class(self, side: Side, whole: Any, config: Any) -> str:
        """The name of transformers' class for one tower, whose `config` this may complete."""
        config.projection_dim = whole.projection_dim
        return f"CLIP{side.title()}ModelWithProjection"

    def vision_tower(self, model: Any) -> VisionTower:
        return ClipVision(model.vision_model, model.visual_projection)

    def text_tower(self, model: Any) -> TextTower:
        return ClipText(model.text_model, model.text_projection)

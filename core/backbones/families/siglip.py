"""SigLIP and SigLIP 2: attention pools the patches, and a text is read at its last position."""

from collections.abc import Sequence
from functools import cached_property
from math import isqrt
from typing import Any

import torch
from torch import Tensor, nn

from crossreel.core.backbones.backbone import Side
from crossreel.core.backbones.families.clip import Clip, ClipLayers
from crossreel.core.backbones.files import BackboneFiles, cannot_load
from crossreel.core.backbones.towers import TextTower, Tokens, VisionTower
from crossreel.core.runtime.errors import first_line


class SiglipVision(ClipLayers, VisionTower):
    @property
    def head(self) -> Sequence[nn.Module]:
        return [self.tower.post_layernorm, self.tower.head]

    def embed(self, pictures: Tensor) -> Tensor:
        return self.tower.embeddings(pictures)

    def pool(self, hidden: Tensor) -> Tensor:
        # The head transposes its input, and PyTorch then copies the frozen weights once for each
        # patch: a fifth of the whole pass. This layout makes that transpose contiguous.
        patch_major = self.tower.post_layernorm(hidden).transpose(0, 1).contiguous()
        return self.tower.head(patch_major.transpose(0, 1))


class SiglipText(ClipLayers, TextTower):
    @property
    def head(self) -> Sequence[nn.Module]:
        return [self.tower.final_layer_norm, self.tower.head]

    def embed(self, tokens: Tokens) -> Tensor:
        return self.tower.embeddings(input_ids=tokens.ids)

    def pool(self, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        states = self.tower.final_layer_norm(hidden)
        return self.tower.head(states[:, -1]), states


class Siglip(Clip):
    """It was trained on lower case, which SigLIP 2's tokenizer does not fold to."""

    pads_fully = True
    usual_positions = 64

    def __init__(self, files: BackboneFiles) -> None:
        super().__init__(files)
        self.may_crop = bool(files.preprocessing.get("do_center_crop"))

    @cached_property
    def _gemma_tokenizer(self) -> Any:
        """SigLIP 2's, read directly: transformers builds its 256,000 words twice."""
        from tokenizers import Tokenizer

        file, kind = (
            self.files.folder / "tokenizer.json",
            self.tokenizer_config.get("tokenizer_class"),
        )
        if not (file.exists() and str(kind).startswith(("Gemma", "Siglip2"))):
            return None
        try:
            tokenizer = Tokenizer.from_file(str(file))
        except Exception as error:  # tokenizers raises no narrower type
            raise cannot_load(self.files.name, f"{file.name}: {first_line(error)}") from error
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    def token_ids(self, texts: list[str], most: int) -> tuple[list[list[int]], int]:
        if (tokenizer := self._gemma_tokenizer) is None:
            return super().token_ids(texts, most)
        rows = [own.ids for own in tokenizer.encode_batch(texts)]
        return [row[:-1][: most - 1] + row[-1:] for row in rows], tokenizer.token_to_id("<pad>")

    def tower_class(self, side: Side, whole: Any, config: Any) -> str:
        return f"{whole.model_type.title()}{side.title()}Model"

    def vision_tower(self, model: Any) -> VisionTower:
        return SiglipVision(getattr(model, "vision_model", model))

    def text_tower(self, model: Any) -> TextTower:
        return SiglipText(getattr(model, "text_model", model))


class NaFlexVision(SiglipVision):
    def embed(self, pictures: Tensor) -> Tensor:
        side = self.tower.config.patch_size
        patches = pictures.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
        grids = torch.tensor(patches.shape[1:3]).expand(len(pictures), 2)
        return self.tower.embeddings(patches.flatten(3).flatten(1, 2), grids)


class SiglipNaFlex(Siglip):
    """SigLIP 2 for any shape of picture. It is given squares, so that batches need no padding."""

    @cached_property
    def picture_size(self) -> tuple[int, int]:
        side = isqrt(self.processor.max_num_patches) * self.processor.patch_size
        return side, side

    def vision_tower(self, model: Any) -> VisionTower:
        return NaFlexVision(getattr(model, "vision_model", model))

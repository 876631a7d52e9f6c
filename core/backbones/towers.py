"""The pretrained image and text towers, through transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from crossreel.core.backbones.files import BackboneFiles, cannot_load
from crossreel.core.backbones.frozen_layer import freeze
from crossreel.core.runtime.errors import first_line, require

_TWO_TOWER_TYPES = ("clip", "siglip")


class FrameFeatures(NamedTuple):
    embedding: Tensor
    """[frames, width], of unit length, in the space shared with text."""
    taps: Tensor
    """[frames, tapped layers, hidden width], standardised."""


def _store_patch_major(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """SigLIP's pooling head transposes its input, and PyTorch then copies the frozen weights once
    for each patch: a fifth of the whole pass. This layout makes that transpose contiguous."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1)


class VisionTower(nn.Module):
    """From resized uint8 pictures, [frames, height, width, 3], to their features."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: Any,
        processor: Any,
        taps: Sequence[int],
        device: torch.device,
        dtype: torch.dtype,
        unfrozen_layers: int = 0,
    ) -> None:
        super().__init__()
        self.tower = getattr(model, "vision_model", model)
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self.has_class_token = hasattr(getattr(self.tower, "embeddings", None), "class_embedding")
        self.taps = list(taps)
        self.tapped: list[Tensor] = []
        self.to(device)
        if model.config.model_type in _TWO_TOWER_TYPES:
            layers = self.tower.encoder.layers
            require(
                unfrozen_layers <= len(layers),
                f"The backbone has only {len(layers)} layers to unfreeze.",
            )
            layers[len(layers) - unfrozen_layers :].requires_grad_(True)
            freeze(layers, dtype, class_token=self.has_class_token)
        # Hooks keep one vector a frame; output_hidden_states would keep every patch of every layer.
        for layer in self.taps:
            self.tower.encoder.layers[layer - 1].register_forward_hook(self._keep)
        if hasattr(self.tower, "head"):
            self.tower.head.register_forward_pre_hook(_store_patch_major)
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        normalise = processor.do_normalize
        for name, values in (
            ("mean", processor.image_mean if normalise else [0.0] * 3),
            ("std", processor.image_std if normalise else [1.0] * 3),
        ):
            self.register_buffer(name, torch.tensor(values, device=device) / scale, False)

    def _keep(self, layer: nn.Module, inputs: Any, hidden: Tensor) -> None:
        self.tapped.append(hidden[:, 0].float() if self.has_class_token else hidden.float().mean(1))

    def forward(self, pixels: Tensor) -> FrameFeatures:
        self.tapped = []
        # By rows, since arithmetic over a last axis of three is not vectorised.
        mean, std = (values.repeat(pixels.shape[2]) for values in (self.mean, self.std))
        normalised = pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape)
        normalised = normalised.permute(0, 3, 1, 2)
        pooled = self.tower(pixel_values=normalised).pooler_output.flatten(1)
        embedding = F.normalize(self.projection(pooled).float(), dim=-1)
        taps = (
            torch.stack(self.tapped, 1) if self.tapped else embedding.new_zeros(len(pixels), 0, 0)
        )
        self.tapped = []
        return FrameFeatures(embedding, F.layer_norm(taps, taps.shape[-1:]))


class TextTower(nn.Module):
    """From token ids to each text's unit-length embedding and its tokens' standardised features."""

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.tower = model.text_model
        self.projection = getattr(model, "text_projection", nn.Identity())
        self.to(device)
        freeze(self.tower.encoder.layers, dtype, causal=model.config.model_type == "clip")

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        output = self.tower(input_ids=ids)
        tokens = output.last_hidden_state.float()
        embedding = F.normalize(self.projection(output.pooler_output).float(), dim=-1)
        return embedding.half(), F.layer_norm(tokens, tokens.shape[-1:]).half()


class Backbone:
    """Loads its parts on first use, so that a run with a full cache never imports transformers."""

    def __init__(self, files: BackboneFiles) -> None:
        self.files = files
        try:
            self.config = files.config
        except (OSError, ValueError) as error:
            raise cannot_load(files.name, f"config.json: {first_line(error)}") from error
        self.has_text_tower = self.config.get("model_type") in _TWO_TOWER_TYPES

    def require_text_tower(self) -> None:
        if not self.has_text_tower:
            kind = self.config.get("model_type")
            raise cannot_load(self.files.name, f"it is a '{kind}' model, not CLIP or SigLIP")

    @property
    def depth(self) -> int:
        return self.config.get("vision_config", {}).get("num_hidden_layers", 12)

    def _load(self, loader: Any, **options: Any) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            return loader.from_pretrained(
                self.files.folder, local_files_only=True, trust_remote_code=False, **options
            )
        except Exception as error:  # transformers raises a dozen unrelated types
            raise cannot_load(self.files.name, first_line(error)) from error

    def load_model(self) -> Any:
        from transformers import AutoModel

        model, report = self._load(AutoModel, dtype=torch.float32, output_loading_info=True)
        if missing := [key for key in report["missing_keys"] if "num_batches_tracked" not in key]:
            raise cannot_load(self.files.name, f"its weights lack {sorted(missing)[0]}")
        return model.requires_grad_(False).eval()

    @cached_property
    def model(self) -> Any:
        """Shared by the two towers, each of which rebuilds its own half."""
        return self.load_model()

    @cached_property
    def processor(self) -> Any:
        # In transformers 5.17, the top-level name demands torchvision even for this backend.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        return self._load(AutoImageProcessor, backend="pil")

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer)

    def resize(self, image: Image.Image) -> np.ndarray:
        """The geometry of the model's own image processor, without its round trips via NumPy."""
        processor = self.processor
        size, resample = processor.size, Image.Resampling(int(processor.resample))
        crop = None
        if getattr(processor, "do_center_crop", False):
            crop = processor.crop_size["width"], processor.crop_size["height"]
        if short := size.get("shortest_edge"):
            if fraction := getattr(processor, "crop_pct", None):  # ResNet and ConvNeXt
                if short >= 384:
                    return np.asarray(image.resize((short, short), resample))
                short, crop = int(short / fraction), (short, short)
            long = int(short * max(image.size) / min(image.size))
            target = (short, long) if image.width <= image.height else (long, short)
        else:
            target = size["width"], size["height"]
        image = image.resize(target, resample)
        if crop:
            left, top = (image.width - crop[0]) // 2, (image.height - crop[1]) // 2
            image = image.crop((left, top, left + crop[0], top + crop[1]))
        return np.asarray(image)

    def tokenize(self, texts: Sequence[str], limit: int) -> tuple[Tensor, list[int], list[bool]]:
        """Padded token ids, each text's length, and whether it was cut."""
        positions = self.model.config.text_config.max_position_embeddings
        limit = min(limit, positions)
        # SigLIP 2 was trained on lower case, but its tokenizer does not fold it.
        rows = self.tokenizer(
            [text.lower() for text in texts], truncation=True, max_length=limit + 1
        )["input_ids"]
        cut = [len(row) > limit for row in rows]
        rows = [row[: limit - 1] + row[-1:] if len(row) > limit else row for row in rows]
        lengths = [len(row) for row in rows]
        # SigLIP pools its last position, so it needs the padding that it was trained with.
        # CLIP is causal, so padding cannot reach the tokens before it.
        width = positions if self.config["model_type"] == "siglip" else max(lengths)
        padding = self.tokenizer.pad_token_id
        return torch.tensor([row + [padding] * (width - len(row)) for row in rows]), lengths, cut

"""The adapter that each family of backbones fills in, with what they do alike."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from PIL import Image

from crossreel.core.backbones.files import SMALL_FILES, BackboneFiles, cannot_load
from crossreel.core.backbones.towers import TextTower, Tokens, VisionTower
from crossreel.core.runtime.errors import first_line

Side: TypeAlias = Literal["vision", "text"]
_USUAL_POSITIONS = 512


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No loading reports or bars. Afterwards, the settings are the host program's again."""
    from transformers.utils import logging

    logger = logging.get_logger()
    level = logger.level
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": 1}))
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        logging.set_tqdm_hook(hook)


class Backbone:
    """Loads its parts on first use, so that a run with a full cache never imports transformers."""

    has_image_tower = has_text_tower = True
    depth = 0
    """The layers of the image tower that can be tapped."""
    may_crop = True
    """False if the model's own preprocessing is known to keep the whole picture."""
    lower_case = False
    pads_fully = False
    """Whether the model needs every text padded to its full length."""

    def __init__(self, files: BackboneFiles) -> None:
        self.files, self.config = files, files.config

    def vision_tower(self, model: Any) -> VisionTower:
        """Over the modules of what `load_model` returned."""
        raise NotImplementedError

    def text_tower(self, model: Any) -> TextTower:
        raise NotImplementedError

    def require_text_tower(self) -> None:
        if not self.has_text_tower:
            kind = self.config.get("model_type")
            raise cannot_load(self.files.name, f"it is a '{kind}' model, which encodes no text")

    def require_image_tower(self) -> None:
        if not self.has_image_tower:
            raise cannot_load(self.files.name, "it encodes only text, and pictures must be encoded")

    def load_model(self, side: Side | None = None) -> Any:
        """A new, frozen copy in fp32. With `side`, the other tower may be left out."""
        return self.load_as("AutoModel")

    def load_as(self, class_name: str, **options: Any) -> Any:
        import transformers

        model, report = self._load(
            getattr(transformers, class_name),
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
        missing = {key for key in report["missing_keys"] if "num_batches_tracked" not in key}
        if missing and all(key.startswith("pooler.") for key in missing):
            model.pooler = None  # it was trained without one
        elif missing:
            raise cannot_load(self.files.name, f"its weights lack {min(missing)}")
        return model.requires_grad_(False).eval()

    def save_model(self, model: Any, folder: Path) -> None:
        """Write a whole model, beside copies of the original's tokenizer and preprocessing."""
        for file in self.files.matching(SMALL_FILES):
            if not file.name.endswith(".index.json"):  # which lists the original's weight files
                copy = folder / file.relative_to(self.files.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        with quiet_transformers():
            model.save_pretrained(folder / self.files.model_folder.relative_to(self.files.folder))

    def save_uncropped_processor(self, folder: Path) -> None:
        """So that transformers shows an exported model the pictures that it was tuned on."""
        if getattr(self.processor, "do_center_crop", False):
            width, height = self.picture_size
            whole = {"do_center_crop": False, "size": {"height": height, "width": width}}
            settings = json.dumps(self.files.preprocessing | whole, indent=2)
            (folder / "preprocessor_config.json").write_text(settings)
            (folder / "processor_config.json").unlink(missing_ok=True)  # it would take precedence

    def _load(self, loader: Any, **options: Any) -> Any:
        try:
            with quiet_transformers():
                return loader.from_pretrained(
                    self.files.model_folder,
                    local_files_only=True,
                    trust_remote_code=False,
                    **options,
                )
        except Exception as error:  # transformers raises a dozen unrelated types
            raise cannot_load(self.files.name, first_line(error)) from error

    @cached_property
    def processor(self) -> Any:
        # In transformers 5.17, the top-level name demands torchvision even for this backend.
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self.require_image_tower()
        return self._load(AutoImageProcessor, backend="pil")

    @cached_property
    def picture_size(self) -> tuple[int, int]:
        """The width and height that the image tower takes."""
        processor = self.processor
        size = processor.crop_size if getattr(processor, "do_center_crop", 0) else processor.size
        if side := size.get("shortest_edge"):
            return side, side
        return size["width"], size["height"]

    def resize(self, image: Image.Image, crop: bool) -> np.ndarray:
        """All of the picture or, with `crop`, the part that the model's own processor keeps."""
        resample = Image.Resampling(int(self.processor.resample))
        resized = width, height = self.picture_size
        if crop and self.may_crop:
            resized = self.size_before_crop(image, self.processor.size)
        image = image.resize(resized, resample)
        if resized != (width, height):
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image)

    def size_before_crop(self, image: Image.Image, size: Any) -> tuple[int, int]:
        if not (short := size.get("shortest_edge")):
            return size["width"], size["height"]
        long = int(short * max(image.size) / min(image.size))
        return (short, long) if image.width <= image.height else (long, short)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer)

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.files.read(self.files.model_folder / "tokenizer_config.json", optional=True)

    @cached_property
    def max_tokens(self) -> int:
        """The most that the text tower takes."""
        config = self.config.get("text_config", self.config)
        positions = config.get("max_position_embeddings", _USUAL_POSITIONS)
        return int(min(positions, self.tokenizer_config.get("model_max_length") or positions))

    def token_ids(self, texts: list[str], most: int) -> tuple[list[list[int]], int]:
        """Each text's ids, cut to `most` with its special tokens kept, and the id of padding."""
        rows = self.tokenizer(texts, truncation=True, max_length=most)["input_ids"]
        return rows, self.tokenizer.pad_token_id or 0

    def tokenize(self, texts: Sequence[str], limit: int, documents: bool = False) -> Tokens:
        """`documents` are texts to be searched, which some models mark differently from queries."""
        folded = [text.lower() if self.lower_case else text for text in texts]
        rows, padding = self.token_ids(folded, limit + 1)
        cut = [len(row) > limit for row in rows]
        if any(cut):
            rows, _ = self.token_ids(folded, limit)
        lengths = torch.tensor([len(row) for row in rows])
        width = self.max_tokens if self.pads_fully else max(map(len, rows))
        ids = torch.tensor([row + [padding] * (width - len(row)) for row in rows])
        attended = torch.arange(width) < lengths[:, None]
        return Tokens(ids, attended, attended, torch.tensor(cut))

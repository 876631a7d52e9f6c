"""Embed new images and texts with a trained ICCA student. No labels are needed."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from crossreel.core.inference.file_features import FileEncoder
from crossreel.core.inference.saved_model import load_model
from crossreel.core.media.sampling import Sampling
from crossreel.core.models import words
from crossreel.core.models.icca.student import Student
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.errors import UserError, require
from crossreel.core.runtime.progress import say_some


class PairEncoder:
    """Rows are unit vectors; the inner product of an image's and a text's ranks them.

    Args:
        model: An ICCA run or saved model.
        backbone: Where that model's backbone now is, if it has moved.
    """

    def __init__(self, model: str | Path, backbone: str | Path | None = None) -> None:
        self.device = hardware.default_device()
        self.student = load_model(model, backbone, Student).to(self.device)
        self.saved = self.student.saved
        self.labels: list[str] = self.saved.config["labels"]

    @cached_property
    def files(self) -> FileEncoder:
        encoder = self.saved.encoder(self.device)
        return FileEncoder(encoder, Sampling(**self.saved.config["sampling"]), keep=False)

    def encode_images(self, images: Iterable[str | Path] | np.ndarray) -> np.ndarray:
        """From image files, or from a matrix of features like those trained on."""
        if isinstance(images, np.ndarray):
            return self._embed("image", images)
        paths, rows = [Path(image) for image in _listed(images)], []
        for path, features in zip(paths, self.files.encode(paths), strict=True):
            if isinstance(features, str):
                raise UserError(f"Cannot read the image {path}: {features}. Check the file.")
            rows.append(features.arrays["embedding"][0])
        return self._embed("image", np.stack(rows))

    def encode_texts(self, texts: Iterable[str | Sequence[str]] | np.ndarray) -> np.ndarray:
        """From sentences, lists of one sample's captions, or a matrix of features."""
        if isinstance(texts, np.ndarray):
            return self._embed("text", texts)
        groups = [_listed(text) for text in _listed(texts)]
        flat = [text for group in groups for text in group]
        if vocabulary := self.saved.config["vocabulary"]:
            rows = words.bags_of_words(flat, vocabulary)
            unknown = [text[:70] for text, bag in zip(flat, rows, strict=True) if not bag.any()]
            if len(unknown) == len(flat):
                raise UserError(
                    f"The model knows no word of '{unknown[0]}'. It reads only the commonest words "
                    f"of its training captions, such as {', '.join(vocabulary[:40][-4:])}."
                )
            say_some("Texts with no word that the model knows", unknown, shown=3)
        else:
            encoder = self.files.encoder
            found = [(own["embedding"], is_cut) for own, is_cut in encoder.encode_texts(flat)]
            rows = np.stack([row for row, _ in found])
            cut = [text[:70] + "…" for text, own in zip(flat, found, strict=True) if own[1]]
            say_some(f"Texts cut to {encoder.max_tokens} tokens", cut, shown=1)
        parts = np.split(rows.astype(np.float32), np.cumsum([len(group) for group in groups])[:-1])
        return self._embed("text", np.stack([part.mean(0) for part in parts]))

    def label_probs(self, embeddings: np.ndarray) -> np.ndarray:
        """Each label's predicted probability; no columns if the model predicts none."""
        return self.student.probs_in(torch.from_numpy(embeddings)).numpy()

    def _embed(self, modality: str, features: np.ndarray) -> np.ndarray:
        width = getattr(self.student.widths, modality)
        require(
            features.shape[1:] == (width,) and np.isfinite(features).all(),
            f"{modality} features must be finite, of shape (n, {width}); got {features.shape}.",
        )
        with torch.no_grad():
            parts = torch.tensor(features, dtype=torch.float32).split(4096)
            return torch.cat(
                [self.student.embed(modality, p.to(self.device)).cpu() for p in parts]
            ).numpy()


def _listed(items: Iterable | Path) -> list:
    listed = [items] if isinstance(items, str | Path) else list(items)
    require(listed, "There is nothing to encode.")
    return listed

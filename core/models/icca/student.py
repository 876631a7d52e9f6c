"""ICCA's student, which embeds an image or a text alone, with no labels."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.base import Model
from crossreel.core.models.blocks import Dropout, unit
from crossreel.core.models.icca.config import ModelConfig, Widths
from crossreel.core.runtime import settings

MODALITIES = ("image", "text")
# The chance of sharing any label rises with the sum over labels of -log(1 - p q). These powers of
# p q, with their weights, approximate that, and so make it an inner product. The sum has no
# ceiling, and would outweigh what is learned from pairs: such students use label sets instead.
_ANY_SHARED_LABEL = {1: 1.0, 2: 0.7, 4: 0.7, 8: 0.7, 16: 0.7, 32: 0.7}
_BESIDE_LABEL_SETS = {1: 0.01}  # only so that an embedding still tells its labels
_MOST_LABEL_SETS = 256
_PAIRED_WIDTH, _FIRST_SCALE = 128, 20.0


class Standardise(nn.Module):
    """Square roots suit counts, histograms and ReLU outputs, which most such features are."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, enabled: bool, roots: bool) -> None:
        super().__init__()
        self.enabled, self.roots = enabled, roots
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def _squash(self, features: Tensor) -> Tensor:
        if self.roots:  # in a form whose gradient is finite at zero
            features = features * features.abs().clamp_min(1e-20).rsqrt()
        return F.normalize(features)

    def fit(self, features: Tensor) -> None:
        squashed = self._squash(features.float())
        variance = squashed.var(0, correction=0)
        self.mean[:] = squashed.mean(0)
        # Rare words and dead channels would otherwise be blown up.
        self.scale[:] = (0.5 * (variance + variance.mean()) + 1e-12).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        return (self._squash(features) - self.mean) * self.scale if self.enabled else features


class StudentSide(nn.Module):
    def __init__(self, config: ModelConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(Dropout(config.input_dropout))
        if config.student_hidden:
            self.body += nn.Sequential(
                nn.Linear(inputs, config.student_hidden), nn.ReLU(), Dropout(config.dropout)
            )
        self.out = nn.Linear(config.student_hidden or inputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.out(self.body(features))


def known_label_sets(sets: np.ndarray, uses: np.ndarray) -> np.ndarray:
    """The commonest of the training sets, and each label alone."""
    commonest = sets[np.argsort(-uses, kind="stable")[:_MOST_LABEL_SETS]]
    alone = np.eye(sets.shape[1], dtype=bool)
    return np.concatenate([commonest[commonest.sum(1) > 1], alone])


class Parts(NamedTuple):
    """What a student says of its inputs. A part that it lacks has no columns."""

    paired: Tensor
    """In the space that is learned from pairs."""
    common: Tensor
    """In the teacher's space."""
    logits: Tensor


class Student(Model):
    kind = "icca"
    label_sets: Tensor

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__()
        self.config, self.widths = config, widths
        self.pair_share = config.pair_share_for(widths.aligned)
        inputs = {modality: getattr(widths, modality) for modality in MODALITIES}
        self.sizes = [
            (widths.image if widths.aligned else _PAIRED_WIDTH) if self.pair_share else 0,
            config.width if config.teacher and widths.labels else 0,
            widths.labels if config.label_share else 0,
        ]
        self.standardise = nn.ModuleDict(
            {m: Standardise(n, config.standardise, not widths.aligned) for m, n in inputs.items()}
        )
        sides = {m: StudentSide(config, n, sum(self.sizes)) for m, n in inputs.items()}
        self.sides = nn.ModuleDict(sides)
        if widths.label_sets:
            self.register_buffer("label_sets", torch.zeros(widths.label_sets, widths.labels))
        if self.pair_share:
            self.log_scale = nn.Parameter(torch.tensor([_FIRST_SCALE]).log())
        if widths.aligned:  # all else is then constant, so it ranks as the features' cosine does
            for side in sides.values():
                nn.init.zeros_(side.out.weight)
                nn.init.zeros_(side.out.bias[: widths.image])

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return cls(settings.from_dict(ModelConfig, config["model"]), Widths(**config["widths"]))

    def own_weights(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        own = (name for name in weights if name.startswith("student."))
        return {name.removeprefix("student."): weights[name] for name in own}

    def collate(self, images: np.ndarray, texts: np.ndarray) -> tuple[Tensor, Tensor]:
        """From a row of features for each image, and for each text."""
        return torch.tensor(images, dtype=torch.float32), torch.tensor(texts, dtype=torch.float32)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        """Scores, [texts, images]."""
        images, texts = map(self.embed, MODALITIES, inputs)
        return texts @ images.T

    def fit(self, modality: str, features: Tensor) -> None:
        cast(Standardise, self.standardise[modality]).fit(features)

    def probs(self, logits: Tensor) -> Tensor:
        return logits.softmax(1) if self.widths.one_label_each else logits.sigmoid()

    def _powers(self) -> tuple[dict[int, float], float]:
        """The series of label probabilities, and the largest squared length of `_by_labels`."""
        if self.widths.one_label_each:
            return {1: 1.0}, 1.0
        powers = _BESIDE_LABEL_SETS if self.widths.label_sets else _ANY_SHARED_LABEL
        return powers, self.widths.labels * sum(powers.values()) + self.widths.label_sets**0.5

    def probs_in(self, embeddings: Tensor) -> Tensor:
        """The label probabilities that `embed` put in, or no columns if it put none."""
        (powers, most), by_labels = (
            self._powers(),
            F.normalize(embeddings[:, sum(self.sizes[:2]) :]),
        )
        return by_labels[:, : self.widths.labels] * (most / powers[1]) ** 0.5

    def parts(self, outputs: Tensor, features: Tensor | None) -> Parts:
        """From a side's outputs and, where the student is aligned, the features themselves."""
        paired, common, logits = outputs.float().split(self.sizes, -1)
        if features is not None:
            paired = torch.add(unit(features.float()), paired, alpha=self.sizes[0] ** -0.5)
        return Parts(paired, common, logits)

    def embed(self, modality: str, features: Tensor) -> Tensor:
        """Unit vectors, whose image-text cosine mixes the cosines of the two spaces with the
        chance that the two share a label."""
        outputs = self.sides[modality](self.standardise[modality](features))
        paired, common, logits = self.parts(outputs, features if self.widths.aligned else None)
        rest = 1 - self.pair_share
        share = self.config.label_share if self.config.teacher else 1.0
        blocks = [(1 - rest) ** 0.5 * unit(paired), (rest * (1 - share)) ** 0.5 * unit(common)]
        if logits.shape[1]:
            blocks.append((rest * share) ** 0.5 * self._by_labels(modality, logits))
        return F.normalize(torch.cat(blocks, 1))

    def _by_labels(self, modality: str, logits: Tensor) -> Tensor:
        probs, (powers, most) = self.probs(logits), self._powers()
        series = torch.cat([weight**0.5 * probs**power for power, weight in powers.items()], 1)
        if self.widths.label_sets:
            series = torch.cat([series, self._by_label_sets(modality, logits)], 1)
        # Normalising would hide how sure a prediction is. Instead, each modality makes up its
        # length in a column that the other leaves at zero.
        slack = series.new_zeros(len(series), 2)
        slack[:, MODALITIES.index(modality)] = (most - series.square().sum(1)).clamp_min(0).sqrt()
        return torch.cat([series, slack], 1)

    def _by_label_sets(self, modality: str, logits: Tensor) -> Tensor:
        """The chance of sharing a label, as a sum over sets: that the text's labels are this set,
        times that the image has any of them. It levels off at 1, so the pairs rank the top."""
        balance = self.widths.label_sets**0.25  # gives both sides the same largest length
        if modality == "text":
            return (logits @ self.label_sets.T).softmax(1) * balance
        return -(F.logsigmoid(-logits) @ self.label_sets.T).expm1() / balance

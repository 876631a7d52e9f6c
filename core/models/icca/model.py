"""ICCA's teacher, which reads labels, and its student, which does not."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.base import Model
from crossreel.core.models.blocks import Dropout, for_matmul
from crossreel.core.models.icca.config import ModelConfig, Widths
from crossreel.core.models.packing import bucket
from crossreel.core.runtime import settings
from crossreel.core.runtime.world import World
from crossreel.core.types import Share
from crossreel.kernels.gcn import Graph

MODALITIES = ("image", "text")
# The chance of sharing any label rises with the sum over labels of -log(1 - p q). These powers of
# p q, with their weights, approximate that, and so make it an inner product.
_ANY_SHARED_LABEL = {1: 1.0, 2: 0.7, 4: 0.7, 8: 0.7, 16: 0.7, 32: 0.7}


class Batch(NamedTuple):
    """This worker's samples, and the distinct label sets of the whole step."""

    images: Tensor
    texts: Tensor
    weight: Tensor
    """One over the step's samples; 0 for a stand-in on a worker that has none."""
    set_of: Tensor
    label_sets: Tensor
    """[sets, labels], then empty rows up to a size that the workers share evenly."""
    set_counts: Tensor


def collate(images: Tensor, texts: Tensor, labels: np.ndarray, share: Share, workers: int) -> Batch:
    """`labels` is for all of the step's samples, and the features for this worker's."""
    packed = np.packbits(labels, axis=1)
    _, firsts, set_of, counts = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    spare = workers * bucket(-(-len(firsts) // workers), 8) - len(firsts)
    arrays = (
        np.full(len(images), share.weight / len(labels), np.float32),
        set_of[share.positions_or_stand_in],
        np.pad(labels[firsts], ((0, spare), (0, 0))).astype(np.float32),
        np.pad(counts, (0, spare)).astype(np.float32),
    )
    return Batch(images, texts, *map(torch.from_numpy, arrays))


class Standardise(nn.Module):
    """Square roots suit counts, histograms and ReLU outputs, which most such features are."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, enabled: bool) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def _squash(self, features: Tensor) -> Tensor:
        return F.normalize(features.abs().sqrt_().copysign_(features))

    def fit(self, features: Tensor) -> None:
        squashed = self._squash(features.float())
        variance = squashed.var(0, correction=0)
        self.mean[:] = squashed.mean(0)
        # Rare words and dead channels would otherwise be blown up.
        self.scale[:] = (0.5 * (variance + variance.mean()) + 1e-12).rsqrt()

    def forward(self, features: Tensor) -> Tensor:
        features = features.float()
        return self._squash(features).sub_(self.mean).mul_(self.scale) if self.enabled else features


class Taught(NamedTuple):
    """Pairs of tensors are [2, samples, width]: images, then texts."""

    before: Tensor
    after: Tensor
    label_sets: Tensor
    """Every worker's label-set nodes, after the GCN."""
    common: Tensor


class Teacher(nn.Module):
    def __init__(self, config: ModelConfig, widths: Widths, label_vectors: Tensor | None) -> None:
        super().__init__()
        self.config = config
        width, fixed = config.width, label_vectors is not None
        if fixed:
            self.register_buffer("label_vectors", label_vectors)
        else:
            self.label_vectors = nn.Parameter(torch.randn(widths.labels, 300))
        self.label_weights = nn.Parameter(torch.ones_like(self.label_vectors))
        self.embed_image = nn.Linear(widths.image, width)
        self.embed_text = nn.Linear(widths.text, width)
        self.embed_labels = nn.Linear(self.label_vectors.shape[1], width)
        self.narrow = nn.Linear(width, config.gcn_width, bias=False)
        self.widen = nn.Linear(config.gcn_width, width, bias=False)
        self.gate_from_text, self.gate_from_image = nn.Linear(width, width), nn.Linear(width, width)
        self.gates_from_labels = nn.Linear(width, 2 * width)
        self.classifier = nn.Linear(width, widths.labels)

    def graph(self, nodes: Tensor, labels: Tensor, world: World) -> Graph:
        return Graph(nodes, labels, self.config.alpha, world.sum if world.size > 1 else None)

    def forward(self, images: Tensor, texts: Tensor, batch: Batch, world: World) -> Taught:
        own_sets = batch.label_sets.unflatten(0, (world.size, -1))[world.rank]
        sample_labels = batch.label_sets[batch.set_of] * (batch.weight > 0)[:, None]
        labels = torch.cat([sample_labels, sample_labels, own_sets])
        encoded_sets = self.embed_labels(own_sets @ (self.label_weights * self.label_vectors))
        nodes = torch.cat([self.embed_image(images), self.embed_text(texts), encoded_sets]).relu()
        # With neither features nor labels, padding has no edges.
        nodes = nodes * labels.amax(1, keepdim=True).to(nodes.dtype)
        hidden = self.narrow(nodes)
        if self.config.graph:  # both aggregations are on the narrow side
            graph = self.graph(nodes, labels, world)
            hidden = graph.aggregate(graph.aggregate(hidden, relu=True))
        else:
            hidden = hidden.relu()
        samples, sets = self.widen(hidden).relu().split([2 * len(images), len(own_sets)])
        sets, after = world.concatenate(sets), samples.unflatten(0, (2, -1))

        image, text = after.unbind()
        crossed = torch.stack([self.gate_from_text(text), self.gate_from_image(image)]).sigmoid()
        by_labels = self.gates_from_labels(sets).sigmoid().index_select(0, batch.set_of)
        common = after * (crossed + by_labels.unflatten(1, (2, -1)).transpose(0, 1))
        return Taught(nodes[: len(samples)].unflatten(0, (2, -1)), after, sets, common)


class StudentSide(nn.Module):
    def __init__(self, config: ModelConfig, inputs: int, labels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(Dropout(config.input_dropout))
        if config.student_hidden:
            self.body += nn.Sequential(
                nn.Linear(inputs, config.student_hidden), nn.ReLU(), Dropout(config.dropout)
            )
        self.sizes = [config.width, labels if config.label_share else 0]
        self.out = nn.Linear(config.student_hidden or inputs, sum(self.sizes))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The common-space vector, and the label logits."""
        common, logits = self.out(self.body(features)).float().split(self.sizes, 1)
        return common, logits


class Student(Model):
    kind = "icca"

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__()
        self.config, self.widths = config, widths
        inputs = {modality: getattr(widths, modality) for modality in MODALITIES}
        self.standardise = nn.ModuleDict(
            {m: Standardise(n, config.standardise) for m, n in inputs.items()}
        )
        self.sides = nn.ModuleDict(
            {m: StudentSide(config, n, widths.labels) for m, n in inputs.items()}
        )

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
        """The series that ranks by labels, and the most that it can sum to."""
        if self.widths.one_label_each:
            return {1: 1.0}, 1.0
        return _ANY_SHARED_LABEL, self.widths.labels * sum(_ANY_SHARED_LABEL.values())

    def probs_in(self, embeddings: Tensor) -> Tensor:
        """The label probabilities that `embed` put in, or no columns if it put none."""
        by_labels = F.normalize(embeddings[:, self.config.width :]) * self._powers()[1] ** 0.5
        return by_labels[:, : self.widths.labels]

    def embed(self, modality: str, features: Tensor) -> Tensor:
        """Unit vectors, whose image-text cosine mixes the common space's with the chance that the
        two share a label."""
        common, logits = self.sides[modality](self.standardise[modality](features))
        share, (powers, most) = self.config.label_share, self._powers()
        if not share:
            return F.normalize(common)
        probs = self.probs(logits)
        series = torch.cat([weight**0.5 * probs**power for power, weight in powers.items()], 1)
        # Normalising would hide how sure a prediction is. Instead, each modality makes up its
        # length in a column that the other leaves at zero.
        slack = series.new_zeros(len(series), 2)
        slack[:, MODALITIES.index(modality)] = (most - series.square().sum(1)).clamp_min(0).sqrt()
        by_labels = share**0.5 * torch.cat([series, slack], 1)
        return F.normalize(torch.cat([(1 - share) ** 0.5 * F.normalize(common), by_labels], 1))


class ICCA(nn.Module):
    def __init__(
        self, config: ModelConfig, widths: Widths, label_vectors: Tensor | None = None
    ) -> None:
        super().__init__()
        self.teacher = Teacher(config, widths, label_vectors)
        self.student = Student(config, widths)

    def features(self, batch: Batch) -> tuple[Tensor, Tensor]:
        standardise = self.student.standardise
        images, texts = standardise["image"](batch.images), standardise["text"](batch.texts)
        return for_matmul(images), for_matmul(texts)

    def flops(self, samples: int, phase: str) -> float:
        """Forward and backward. Label-set nodes, whose number varies, are left out."""
        config, widths = self.student.config, self.student.widths
        teacher = config.width * (
            widths.image + widths.text + 4 * config.gcn_width + 2 * config.width
        )
        teacher += 8 * config.graph * (config.width + widths.labels) * config.gcn_width
        if phase == "teacher":
            return 6.0 * samples * (teacher + 4 / 3 * config.width**2)
        return samples * (2.0 * teacher + 6 * sum(p.numel() for p in self.student.parameters()))

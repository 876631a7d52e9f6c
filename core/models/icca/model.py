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
# p q, with their weights, approximate that, and so make it an inner product. The sum has no
# ceiling, and would outweigh what is learned from pairs: such students use label sets instead.
_ANY_SHARED_LABEL = {1: 1.0, 2: 0.7, 4: 0.7, 8: 0.7, 16: 0.7, 32: 0.7}
_BESIDE_LABEL_SETS = {1: 0.01}  # only so that an embedding still tells its labels
_MOST_LABEL_SETS = 256
_PAIRED_WIDTH, _FIRST_SCALE = 128, 20.0
_HIDDEN = -1e4
"""A logit that counts for nothing. Infinity would turn a weight of 0 into NaN."""


class Batch(NamedTuple):
    """This worker's samples, and what the host knows of the whole step.

    Workers gather their samples into equally many slots each, some of which stay empty.
    """

    images: Tensor
    texts: Tensor
    weight: Tensor
    """One over the step's samples; 0 for a stand-in on a worker that has none."""
    slot: Tensor
    slot_bias: Tensor
    """For every worker's slots, what hides the empty ones from a softmax."""
    slot_labels: Tensor
    labels: Tensor
    label_weight: Tensor
    """`weight`, or 0 for a sample with no label."""
    set_of: Tensor
    label_sets: Tensor
    """The step's distinct label sets, then empty rows up to one of a few sizes."""
    log_set_counts: Tensor
    node_labels: Tensor
    """For each worker its images, its texts and its empty slots' two; then the label sets."""
    is_node: Tensor
    """[nodes, 1]. What has no label stays out of the graph."""


def collate(images: Tensor, texts: Tensor, labels: np.ndarray, share: Share, rank: int) -> Batch:
    """`labels` is for all of the step's samples, and the features for this worker's."""
    packed = np.packbits(np.pad(labels, ((0, 0), (0, 1))), axis=1)  # there may be no columns
    _, firsts, set_of, counts = np.unique(
        packed.view(f"V{packed.shape[1]}")[:, 0],
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    spare = bucket(len(firsts), 8) - len(firsts)
    sets = np.pad(labels[firsts], ((0, spare), (0, 0)))
    sizes, own = np.array([len(part) for part in share.everyone]), share.positions_or_stand_in
    slots = sizes.max()

    def by_slot(copies: int) -> list[np.ndarray]:
        return [
            np.pad(labels[np.tile(part, copies)], ((0, copies * (slots - len(part))), (0, 0)))
            for part in share.everyone
        ]

    node_labels = np.concatenate([*by_slot(2), sets])
    weight = np.full(len(own), share.weight / len(labels))

    def floats(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.astype(np.float32))

    return Batch(
        images,
        texts,
        floats(weight),
        torch.arange(len(own)) + rank * int(slots),
        floats(_HIDDEN * (np.arange(slots) >= sizes[:, None]).ravel()),
        floats(np.concatenate(by_slot(1))),
        floats(labels[own]),
        floats(weight * labels[own].any(1)),
        torch.from_numpy(set_of[own]),
        floats(sets),
        floats(np.pad(np.log(counts), (0, spare), constant_values=_HIDDEN)),
        floats(node_labels),
        torch.from_numpy(node_labels.any(1, keepdims=True)),
    )


def from_all_workers(rows: Tensor, batch: Batch, world: World, per_slot: int = 1) -> Tensor:
    """With gradients. Empty slots hold zeros."""
    if world.size == 1:
        return rows
    spare = per_slot * len(batch.slot_bias) // world.size - len(rows)
    return world.concatenate(F.pad(rows, (0, 0, 0, spare)) if spare else rows)


class _Unit(torch.autograd.Function):
    """Rows scaled to unit length, in their own precision and in half of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        scale = lengths.reciprocal().nan_to_num_(posinf=0)
        unit = rows * scale
        ctx.save_for_backward(unit, scale)
        return unit

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        unit, scale = ctx.saved_tensors
        along = (gradient * unit).sum(-1, keepdim=True)
        return torch.addcmul(gradient, unit, along, value=-1).mul_(scale)


def unit(rows: Tensor) -> Tensor:
    return _Unit.apply(rows)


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


class Taught(NamedTuple):
    """Pairs of tensors are [2, samples, width]: images, then texts."""

    before: Tensor
    after: Tensor
    label_sets: Tensor
    """Their nodes, after the GCN."""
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

    def forward(self, images: Tensor, texts: Tensor, batch: Batch, world: World) -> Taught:
        """Every worker aggregates over the whole graph, so that there is only one exchange."""
        before = torch.cat([self.embed_image(images), self.embed_text(texts)]).relu()
        everyones = from_all_workers(before, batch, world, per_slot=2)
        sets = self.embed_labels(batch.label_sets @ (self.label_weights * self.label_vectors))
        # With neither features nor labels, a node has no edges.
        nodes = torch.cat([everyones, sets.relu()]) * batch.is_node
        hidden = self.narrow(nodes)
        if self.config.graph:  # both aggregations are on the narrow side
            graph = Graph(nodes, batch.node_labels, self.config.alpha)
            hidden = graph.aggregate(graph.aggregate(hidden, relu=True))
        else:
            hidden = hidden.relu()
        if world.size > 1:
            first = world.rank * len(everyones) // world.size
            sizes = [first, len(before), len(everyones) - first - len(before), len(sets)]
            hidden = torch.cat(hidden.split(sizes)[1::2])
        samples, sets = self.widen(hidden).relu().split([len(before), len(sets)])
        after = samples.unflatten(0, (2, -1))

        image, text = after.unbind()
        crossed = torch.stack([self.gate_from_text(text), self.gate_from_image(image)]).sigmoid()
        by_labels = self.gates_from_labels(sets).sigmoid().index_select(0, batch.set_of)
        common = after * (crossed + by_labels.unflatten(1, (2, -1)).transpose(0, 1))
        return Taught(before.unflatten(0, (2, -1)), after, sets, common)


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


class ICCA(nn.Module):
    def __init__(
        self, config: ModelConfig, widths: Widths, label_vectors: Tensor | None = None
    ) -> None:
        super().__init__()
        if config.teacher and widths.labels:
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
        student = sum(p.numel() for p in self.student.parameters())
        student += 2 * samples * self.student.sizes[0]
        return samples * (2.0 * teacher * hasattr(self, "teacher") + 6 * student)

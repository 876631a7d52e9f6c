"""ICCA as it is trained: its batches, and its teacher, which reads labels, beside its student."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import for_matmul
from crossreel.core.models.icca.config import ModelConfig, Widths
from crossreel.core.models.icca.student import Student
from crossreel.core.models.packing import bucket
from crossreel.core.runtime.compute.world import World
from crossreel.core.types import Share
from crossreel.kernels.gcn import Graph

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

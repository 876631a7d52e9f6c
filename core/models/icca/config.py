"""ICCA's settings."""

from dataclasses import dataclass

from crossreel.core.runtime.errors import require
from crossreel.core.runtime.settings import added


@dataclass
class ModelConfig:
    """The teacher and the student. configs/ holds the paper's values.

    Args:
        width: The common space, and the GCN's second layer.
        gcn_width: The GCN's first layer.
        alpha: The share of an edge's weight that comes from labels; the rest is from features.
        graph: Off, the GCN's layers see each node alone.
        student_hidden: The student's hidden layer; 0 for one linear layer.
        dropout: In the student's hidden layer.
        input_dropout: On the student's input features.
        standardise: Centre and scale the features by the training set, after signed square roots
            unless the two sides share a space.
        pair_share: The share of a similarity that is learned from the pairs themselves. With 1, or
            with no labels, it is all of it. Default: 0.5 where images and texts already share a
            space, else 0.1.
        label_share: Of the rest, the share that comes from the student's label predictions. What
            is left comes from the teacher's common space.
        teacher: Off, the student learns from the pairs and the labels alone.
    """

    width: int = 512
    gcn_width: int = 256
    alpha: float = 0.5
    graph: bool = True
    student_hidden: int = 1024
    dropout: float = 0.5
    input_dropout: float = 0.2
    standardise: bool = True
    pair_share: float | None = added(None, before=0.0)
    label_share: float = 0.9
    teacher: bool = True

    def __post_init__(self) -> None:
        require(
            0 < self.width <= 8192 and self.gcn_width > 0 and self.student_hidden >= 0,
            "model.width must be from 1 to 8192, and the other widths positive.",
        )
        require(
            all(0 <= x <= 1 for x in (self.alpha, self.pair_share or 0, self.label_share))
            and all(0 <= x < 1 for x in (self.dropout, self.input_dropout)),
            "model.alpha, the shares and the dropout rates must be from 0 to 1.",
        )
        require(
            self.teacher or self.pair_share != 0 or self.label_share,
            "With no teacher, model.pair_share or model.label_share must be above 0.",
        )

    def pair_share_for(self, aligned: bool) -> float:
        return (0.5 if aligned else 0.1) if self.pair_share is None else self.pair_share


@dataclass
class LossConfig:
    """Weights of the teacher's losses. 0 switches one off.

    Args:
        sea: Keeps a node after the GCN close to the node before it.
        cla: Classification.
        cal: Aligns samples' class probabilities with their label set's.
        con: Makes image-text cosines follow shared labels.
        mat: Makes a pair's image and text relate alike to the label sets.
    """

    sea: float = 1.0
    cla: float = 0.8
    cal: float = 0.2
    con: float = 10.0
    mat: float = 0.6

    def __post_init__(self) -> None:
        weights = vars(self).values()
        require(min(weights) >= 0 < max(weights), "Loss weights must be 0 or more, and not all 0.")


@dataclass
class Widths:
    """What the data decides."""

    image: int
    text: int
    labels: int
    one_label_each: bool
    aligned: bool = False
    """Whether the student starts from the features' own cosine."""
    label_sets: int = 0
    """How many sets of labels the student knows. With none, it ranks by a series."""

"""ICCA's settings."""

from dataclasses import dataclass

from crossreel.core.runtime.errors import require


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
        standardise: Take signed square roots of the features, and scale them by the training set.
        label_share: The share of a similarity that comes from the student's label predictions.
    """

    width: int = 512
    gcn_width: int = 256
    alpha: float = 0.5
    graph: bool = True
    student_hidden: int = 1024
    dropout: float = 0.5
    input_dropout: float = 0.2
    standardise: bool = True
    label_share: float = 0.9

    def __post_init__(self) -> None:
        require(
            0 < self.width <= 8192 and self.gcn_width > 0 and self.student_hidden >= 0,
            "model.width must be from 1 to 8192, and the other widths positive.",
        )
        require(
            all(0 <= x <= 1 for x in (self.alpha, self.label_share))
            and all(0 <= x < 1 for x in (self.dropout, self.input_dropout)),
            "model.alpha, label_share and the dropout rates must be from 0 to 1.",
        )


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

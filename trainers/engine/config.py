"""Settings that every trainer has."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from crossreel.cluster.workers import ClusterConfig
from crossreel.core.backbones.encoder import FeatureConfig
from crossreel.core.backbones.files import DEFAULT_BACKBONE
from crossreel.core.data.streams import DEFAULT_SENTENCE_ENCODER
from crossreel.core.runtime.compute.hardware import Precision
from crossreel.core.runtime.errors import require
from crossreel.core.runtime.settings import added

PLACEMENT = ("workers", "engine.", "checkpoint.", "cluster.", "features.cache", "tracker")
"""The settings that decide where and how fast a run goes, and not what it learns."""


@dataclass
class OptimizerConfig:
    """Adam and its schedule.

    Args:
        name: adam adds the decay to the gradient, as the papers do; adamw decouples it.
        lr: The peak learning rate.
        backbone_lr: The peak rate of trained backbone layers, which always warm up. LoRA's
            adapters take ten times this. With none, they follow `lr`.
        weight_decay: Spares norms and biases.
        decay_all: Decay norms and biases too.
        clip: The largest gradient norm; 0 for no clipping.
        epsilon: Adam's epsilon.
        schedule: cosine warms up, then falls to zero. plateau shrinks by 1% an epoch, and halves
            after three epochs with no better validation score.
    """

    name: Literal["adam", "adamw"] = "adamw"
    lr: float = 1e-3
    backbone_lr: float | None = added(1e-5, before=None)
    weight_decay: float = 1e-4
    decay_all: bool = added(False, before=True)
    clip: float = 1.0
    epsilon: float = 1e-8
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"

    def __post_init__(self) -> None:
        require(
            0 < self.lr < math.inf and self.epsilon > 0, "optimizer.lr and epsilon must be above 0."
        )
        require(
            self.backbone_lr is None or 0 < self.backbone_lr < math.inf,
            "optimizer.backbone_lr must be above 0.",
        )
        require(min(self.weight_decay, self.clip) >= 0, "Decay and clip cannot be negative.")


@dataclass
class EngineConfig:
    """How a step is computed. None of it changes the objective.

    Args:
        zero: DeepSpeed's ZeRO stage. Default: 0, or with --tune the lowest that fits the device.
        precision: auto is bf16 on hardware that has it, else fp32. Weights stay in fp32.
        accumulation: Forward passes a step on each worker, to save memory.
        pass_size: With --tune, the frames that go through a tower at a time. Default: what fits.
        compile: Run the model through torch.compile, with CUDA graphs on a GPU.
        resident_gigabytes: Device memory in which to keep features, where they fit. Default: a
            quarter of a GPU's free memory; none on a CPU.
        log_every: Steps between lines of metrics.jsonl. Each epoch's end gets one too.
    """

    zero: Literal[0, 1, 2, 3] | None = None
    precision: Precision = "auto"
    accumulation: int = 1
    pass_size: int | None = None
    compile: bool = False
    resident_gigabytes: float | None = None
    log_every: int = 20

    def __post_init__(self) -> None:
        require(self.accumulation >= 1, "engine.accumulation must be at least 1.")
        require(
            self.pass_size is None or self.pass_size >= 1, "engine.pass_size must be at least 1."
        )
        require(self.log_every >= 1, "engine.log_every must be at least 1.")
        require(not (self.compile and self.zero == 3), "engine.compile needs engine.zero below 3.")


@dataclass
class CheckpointConfig:
    """When to save. The end of training, SIGTERM and Ctrl-C save too.

    Args:
        every_minutes: Time between checkpoints.
        every_steps: Also save at multiples of this step.
        keep: How many of the latest to keep. The best model is kept besides, in RUN/model.
    """

    every_minutes: float = 2.0
    every_steps: int | None = None
    keep: int = 2

    def __post_init__(self) -> None:
        require(self.keep >= 1, "checkpoint.keep must be at least 1.")


@dataclass
class RunConfig:
    """A training run.

    Args:
        data: Folder or URL made by `crossreel prepare`. Default: a small generated set.
        run: Folder or URL for the results. Default: a new folder under runs/.
        backbone: Hugging Face id or folder of the pretrained model.
        init_from: Start from the weights, model settings and backbone of this run or model.
        sentence_encoder: Hugging Face id or folder of the model that reads transcripts.
        tune: Train the backbone's two towers too: by LoRA, or the layers themselves.
        tune_layers: How many top layers of each tower. Default: all.
        tune_rank: Of LoRA's updates.
        augment: Crop and relight the training frames at random. For runs that read the frames.
        workers: Processes to train on. Default: every GPU, or one.
        epochs: Passes over the training split. With none, the model decides from the data.
        batch_size: Samples a step, over all workers.
        seed: Decides the initial weights, the order of samples and dropout.
        fps: The rate, in frames a second, that the data must have. Default: any.
        tracker: Send the log to Weights & Biases or MLflow too.
        keep_untrained: Validate before the first step, and keep that model if no epoch beats it.
    """

    architecture: ClassVar[tuple[str, ...]] = (
        "model.",
        "backbone",
        "sentence_encoder",
        "features.",
        "tune",
    )
    """The settings that --init_from takes from its run."""

    data: str | None = None
    run: str | None = None
    backbone: str = DEFAULT_BACKBONE
    sentence_encoder: str = DEFAULT_SENTENCE_ENCODER
    init_from: str | None = None
    tune: Literal["lora", "full"] | None = None
    tune_layers: int | None = None
    tune_rank: int = 16
    augment: bool = False
    workers: int | None = None
    epochs: int | None = 20
    batch_size: int = 32
    seed: int = 0
    fps: float | None = None
    keep_untrained: bool = added(True, before=False)
    tracker: Literal["wandb", "mlflow"] | None = None
    features: FeatureConfig = field(default_factory=FeatureConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def __post_init__(self) -> None:
        require(self.epochs is None or self.epochs >= 1, "--epochs must be at least 1.")
        if Path(self.sentence_encoder).is_dir():  # workers have other working directories
            self.sentence_encoder = str(Path(self.sentence_encoder).resolve())
        require(
            self.tune or not self.tune_layers, "--tune_layers needs --tune lora or --tune full."
        )
        require(
            not (self.tune and self.engine.compile), "--tune does not work with engine.compile."
        )
        require(self.batch_size >= 1, "--batch_size must be at least 1.")
        require(0 <= self.seed < 2**63, "--seed must be from 0 to 2^63 - 1.")
        require(self.fps is None or 0 < self.fps < math.inf, "--fps must be above 0.")
        require(self.workers is None or self.workers >= 1, "--workers must be at least 1.")

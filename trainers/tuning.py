"""`--tune`: put a backbone's towers into a task's model, in a way that suits the device."""

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

import psutil
import torch
from torch import Tensor

from crossreel.core.backbones.backbone import Side
from crossreel.core.backbones.tuning import TuneConfig, TunedBackbone
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.data.tuned_features import Frames, StoredFrames, Tuner
from crossreel.core.runtime.compute import hardware
from crossreel.core.runtime.compute.transfer import move
from crossreel.core.runtime.progress import say
from crossreel.core.shards import ShardSet
from crossreel.trainers.engine.config import RunConfig

_LARGEST_PASS = {"cpu": 64, "cuda": 4096}
_SMALLEST_PASS = 4
_BYTES_A_TRAINED_WEIGHT = 12
"""Its gradient and Adam's two averages, in fp32."""


class Keyed(Protocol):
    keys: Mapping[str, str]
    """For each video or image, a name for its content."""


class Tuning:
    """Made on all workers at once."""

    def __init__(
        self,
        config: RunConfig,
        cache: FeatureCache,
        frames: ShardSet | Frames,
        videos: Keyed,
        texts: Sequence[str] | None,
    ) -> None:
        """The frozen layers' output is cached for `videos` and `texts`. With empty `texts`, only
        the image tower is tuned; with None, both are, and no text is cached."""
        frames = StoredFrames(frames) if isinstance(frames, ShardSet) else frames
        self.encoder, world = cache.encoder, cache.world
        self.settings = TuneConfig(config.tune, config.tune_layers, config.tune_rank)
        self.sides: list[Side] = ["vision", "text"] if texts is None or texts else ["vision"]
        self.checkpointing = False
        towers = self.new_towers()
        free = min(world.gather(_free_memory(world.device, world.size // world.nodes)))
        weights = [(own.numel(), own.requires_grad) for own in towers.parameters()]
        state = _BYTES_A_TRAINED_WEIGHT * sum(size for size, is_trained in weights if is_trained)
        whole = 4 * sum(size for size, _ in weights)
        if config.engine.zero is None:
            config.engine.zero = _zero_stage(state, whole, free, world.size)
        free -= (state // world.size if config.engine.zero else state) + whole
        (jpegs,) = frames.jpegs([frames.first()])
        pixels = self.encoder.pixels(jpegs[:1])
        fitting = int(free / 2 / self._activation_bytes(towers, pixels))
        if not config.engine.pass_size and fitting < _SMALLEST_PASS:
            self.checkpointing, fitting = True, _SMALLEST_PASS
        size = config.engine.pass_size or min(fitting, _LARGEST_PASS[world.device.type])
        if world.is_leader:
            trained = state / _BYTES_A_TRAINED_WEIGHT / 1e6
            say(
                f"Tuning {trained:.1f} M weights, {size} frames a pass, "
                f"at ZeRO stage {config.engine.zero}."
            )
        seed = config.seed if config.augment else None
        self.tuner = Tuner(cache, frames, size, config.engine.zero == 3, seed)
        self.tuner.cache_lower_layers(towers, dict(videos.keys), texts or [])

    def new_towers(self) -> TunedBackbone:
        return TunedBackbone(self.encoder, self.settings, self.sides, self.checkpointing)

    def _activation_bytes(self, towers: TunedBackbone, pixels: Tensor) -> int:
        """What one more frame adds to all that a pass keeps for its backward."""

        def kept(frames: int) -> int:
            sizes = {}

            def note(tensor: Tensor) -> Tensor:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
                return tensor

            with (
                torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
                hardware.autocast(self.encoder.device, self.encoder.bf16),
            ):
                towers.encode_frames(move(pixels.repeat(frames, 1, 1, 1), self.encoder.device))
            return sum(sizes.values())

        return max(1, kept(2) - kept(1))


def _free_memory(device: torch.device, workers_here: int) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available // (2 * workers_here)


def _zero_stage(state: int, weights: int, free: int, workers: int) -> Literal[0, 2, 3]:
    """The lowest that leaves most of the memory to activations, since each costs communication."""
    if workers == 1 or state + weights < free / 3:
        return 0
    return 2 if state / workers + weights < free / 2 else 3

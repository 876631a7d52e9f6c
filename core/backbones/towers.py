"""What the towers of every family share. A tower is three stages: embed, layers and pool.

A family that does not open its model up leaves the first two empty, and runs all of it in `pool`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.runtime.errors import require

Step = Callable[[Tensor], Tensor]


class FrameFeatures(NamedTuple):
    embedding: Tensor
    """[frames, width], of unit length, in the space shared with text."""
    taps: Tensor
    """[frames, tapped layers, hidden width], standardised."""


class FrameStates(NamedTuple):
    """Frames on their way through the image tower."""

    hidden: Tensor
    taps: Tensor
    """Those of the layers passed so far."""


class Tokens(NamedTuple):
    ids: Tensor
    """[texts, positions], padded on the right."""
    attended: Tensor
    """[texts, positions]: false for padding."""
    pooled: Tensor
    """[texts, positions]: false for padding, and for a prompt that the model does not pool."""
    cut: Tensor
    """[texts]: whether the text was too long."""


class TextFeatures(NamedTuple):
    embedding: Tensor
    """[texts, width], of unit length."""
    tokens: Tensor
    """[texts, positions, hidden width], standardised."""


def _standardise(rows: Tensor) -> Tensor:
    return F.layer_norm(rows.float(), rows.shape[-1:])


def longest_stack(model: nn.Module) -> list[nn.Module]:
    stacks = [list(own) for own in model.modules() if isinstance(own, nn.ModuleList)]
    return max(stacks, key=len, default=[])


class Tower(nn.Module):
    """Holds transformers' own modules, unchanged."""

    dtype = torch.float32
    """That of the frozen layers' matmuls."""

    def __init__(self, tower: Any, projection: Any = None) -> None:
        super().__init__()
        self.tower: Any = tower
        self.projection: Any = nn.Identity() if projection is None else projection

    @property
    def layers(self) -> Sequence[nn.Module]:
        """The repeated blocks, lowest first."""
        return longest_stack(self.tower)

    @property
    def head(self) -> Sequence[nn.Module]:
        """What lies above the layers, as far as that is known."""
        return [self.projection]

    def as_weights(self, values: Tensor) -> Tensor:
        """In the weights' type, which is fp32 unless the tower was cast."""
        return values.to(next(self.parameters()).dtype)

    def steps(self) -> Sequence[Step]:
        """A function for each layer, if the family runs them one by one."""
        return []

    def merge(self, tuned: Mapping[str, Tensor]) -> None:
        """Take trained weights in place of the original's, and add LoRA's updates to those."""
        state = self.state_dict()
        for name, weight in tuned.items():
            if ".lora_B." in name:
                continue
            module, is_update, _ = name.partition(".lora_A.")
            value = tuned[name.replace(".lora_A.", ".lora_B.")] @ weight if is_update else weight
            target = state.get(f"{module}.weight" if is_update else name)
            require(
                target is not None and target.shape == value.shape,
                f"The tuned weight {name} does not fit this backbone. Give the one that was tuned.",
            )
            assert target is not None
            (target.add_ if is_update else target.copy_)(value.to(target))

    def train(self, mode: bool = True) -> Self:
        """No dropout and no batch statistics: a feature depends only on its input and weights."""
        return super().train(False)


class VisionTower(Tower):
    """From resized uint8 pictures, [frames, height, width, 3], to their features."""

    mean: Tensor
    std: Tensor
    taps: Sequence[int] = ()

    def embed(self, pictures: Tensor) -> Tensor:
        return pictures

    def tap(self, hidden: Tensor) -> Tensor:
        """One vector a frame, from a layer's output."""
        return hidden.float().mean(1)

    def pool(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def normalise_as(self, processor: Any) -> None:
        scale = processor.rescale_factor if processor.do_rescale else 1.0
        for name, values in (
            ("mean", processor.image_mean if processor.do_normalize else [0.0] * 3),
            ("std", processor.image_std if processor.do_normalize else [1.0] * 3),
        ):
            self.register_buffer(name, torch.tensor(values) / scale, persistent=False)

    def lower(self, pixels: Tensor, split: int) -> FrameStates:
        """Run the first `split` layers."""
        # By rows, since arithmetic over a last axis of three is not vectorised.
        mean, std = (values.repeat(pixels.shape[2]) for values in (self.mean, self.std))
        normalised = pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape)
        hidden = self.embed(self.as_weights(normalised).permute(0, 3, 1, 2))
        return self._advance(FrameStates(hidden, mean.new_zeros(len(pixels), 0, 0)), 0, split)

    def upper(self, states: FrameStates, split: int) -> FrameFeatures:
        """Run the rest."""
        states = FrameStates(self.as_weights(states.hidden), states.taps.float())
        hidden, taps = self._advance(states, split, None)
        return FrameFeatures(F.normalize(self.projection(self.pool(hidden)).float(), dim=-1), taps)

    def forward(self, pixels: Tensor) -> FrameFeatures:
        return self.upper(self.lower(pixels, 0), 0)

    def _advance(self, states: FrameStates, start: int, stop: int | None) -> FrameStates:
        hidden, taps = states.hidden, list(states.taps.unbind(1))
        for number, step in enumerate(self.steps()[start:stop] if stop != 0 else [], start + 1):
            hidden = step(hidden)
            if number in self.taps:
                taps.append(_standardise(self.tap(hidden)))
        return FrameStates(hidden, torch.stack(taps, 1) if taps else states.taps)


class TextTower(Tower):
    """From tokens to each text's embedding and its tokens' features."""

    def embed(self, tokens: Tokens) -> Tensor:
        return tokens.ids

    def pool(self, hidden: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """One vector a text, and one a token."""
        raise NotImplementedError

    def lower(self, tokens: Tokens, split: int) -> Tensor:
        """Run the first `split` layers."""
        hidden = self.embed(tokens)
        for step in self.steps()[:split] if split else []:
            hidden = step(hidden)
        return hidden

    def upper(self, hidden: Tensor, tokens: Tokens, split: int) -> TextFeatures:
        """Run the rest."""
        for step in self.steps()[split:]:
            hidden = step(self.as_weights(hidden))
        pooled, states = self.pool(hidden, tokens)
        embedding = F.normalize(self.projection(pooled).float(), dim=-1)
        return TextFeatures(embedding, _standardise(states))

    def forward(self, tokens: Tokens) -> TextFeatures:
        return self.upper(self.lower(tokens, 0), tokens, 0)

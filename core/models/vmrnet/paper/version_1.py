"""Version 1's additions to the paper's network. They are kept so that its models give their
answers and its runs resume."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import TemporalConvolutions, zeroed
from crossreel.core.models.held_out import TRUST_SPEED, is_held_out
from crossreel.core.models.hubness import hubness
from crossreel.core.models.moments import Widths
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.inputs import Inputs
from crossreel.core.models.vmrnet.paper.heads import SCORE, Head, Targets
from crossreel.core.models.vmrnet.paper.model import Outputs, PaperNet
from crossreel.core.types import Window, frame_range

WIDTH = 64
_NEIGHBOURS = (1, 2)
_CUES = 3 + 2 * len(_NEIGHBOURS)
_THRESHOLD = 0.4


def _iou(first: Tensor, second: Tensor) -> Tensor:
    inner, outer = torch.minimum(first, second), torch.maximum(first, second)
    return ((inner[:, 1] - outer[:, 0]) / (outer[:, 1] - inner[:, 0]).clamp_min(1e-6)).clamp(0, 1)


class BoundaryHead(Head):
    """Each frame of a moment picks the moment's first and last frame.

    From frame t, the score of starting at s is START[s] + LEFT[s] + ... + LEFT[t], and ends are
    the mirror image. Running sums give every softmax and best choice in linear time, for moments
    of any length. SCORE estimates the IoU of the window that results.
    """

    START, LEFT, START_SHIFT, END, RIGHT, END_SHIFT = range(2, 8)
    initial_bias = (0.0,) * 8
    _WALL = 1e6
    """The cost of crossing into another sample, which lets one scan serve the whole batch."""

    def prior(self, inside: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        no_shift = torch.zeros_like(inside)
        return torch.stack([inside, inside, starts, inside, no_shift, ends, inside, no_shift], 1)

    def targets(self, windows: Sequence[Window], frames: int) -> dict[str, np.ndarray]:
        back, ahead = np.zeros((2, frames), np.int64)
        weight, window = np.zeros(frames, np.float32), np.zeros((frames, 2), np.float32)
        for start, end in sorted(windows, key=lambda w: w[0] - w[1]):  # the shortest has the say
            inside = np.arange(*frame_range((start, end), frames))
            back[inside], ahead[inside] = inside - inside[0], inside[-1] - inside
            weight[inside], window[inside] = 1 / len(inside), (start, end)
        balance = np.full(frames, len(windows) / max(int((weight > 0).sum()), 1), np.float32)
        return {
            "back": back,
            "ahead": ahead,
            "window": window,
            "weight": weight,
            "balance": balance,
        }

    def _potentials(self, outputs: Tensor, videos: Segments) -> Tensor:
        """[2, frames]: starts in order, and ends in reverse, so that both scans run forwards."""
        edge = torch.stack([outputs[:, self.START], outputs[:, self.END].flip(0)]).double()
        step = torch.stack([outputs[:, self.LEFT], outputs[:, self.RIGHT].flip(0)]).double()
        sample = torch.stack([videos.owner, videos.owner[-1] - videos.owner.flip(0)])
        return edge + step - step.cumsum(1) + self._WALL * sample.double()

    def _window(self, outputs: Tensor, videos: Segments, first: Tensor, last: Tensor) -> Tensor:
        start = videos.before[first] + outputs[:, self.START_SHIFT].gather(0, first)
        end = videos.before[last] + 1 + outputs[:, self.END_SHIFT].gather(0, last)
        return torch.stack([start, end], 1)

    def windows(self, outputs: Tensor, videos: Segments) -> Tensor:
        first, last_reversed = self._potentials(outputs, videos).cummax(1).indices
        return self._window(outputs, videos, first, len(outputs) - 1 - last_reversed.flip(0))

    def losses(self, outputs: Tensor, targets: Targets, videos: Segments) -> dict[str, Tensor]:
        weight, truth = targets["weight"], targets["window"]
        rows = torch.arange(len(outputs), device=outputs.device)
        first, last = rows - targets["back"], rows + targets["ahead"]
        potentials = self._potentials(outputs, videos)
        chosen = potentials.gather(1, torch.stack([first, rows - targets["ahead"].flip(0)]))
        nll = (potentials.logcumsumexp(1) - chosen).float()

        quality = (weight > 0) * _iou(self.windows(outputs.detach(), videos), truth)
        miss = F.binary_cross_entropy_with_logits(outputs[:, SCORE], quality, reduction="none")
        return {
            "score": targets["balance"] * miss,
            "extent": weight * (nll[0] + nll[1].flip(0)),
            "offset": weight * (self._window(outputs, videos, first, last) - truth).abs().sum(1),
        }


def cues(embedding: Tensor, inputs: Inputs, bank: Tensor, own: Tensor | None = None) -> Tensor:
    """[frames, cues]. `own` marks the bank's sentences of each frame's own video."""
    videos, chunks = inputs.videos, inputs.chunks
    similarity = (embedding * inputs.texts.float()[videos.owner]).sum(1)
    similarity = similarity - hubness(embedding, bank, own)
    mean, peak = videos.mean(similarity)[videos.owner], videos.max(similarity)[videos.owner]
    standing = (similarity - mean) / (peak - mean + 1e-6)  # 0 at the mean, 1 at the best frame
    centred = F.normalize(embedding - chunks.mean(embedding)[chunks.owner])
    best_look = F.normalize(videos.sum((8 * standing - 8).exp()[:, None] * centred))
    columns = [standing[:, None]]
    for by in _NEIGHBOURS:
        likeness = (centred * videos.shift(centred, by)).sum(1, keepdim=True)
        columns += [2 * likeness - 1, 2 * videos.shift(likeness, -by) - 1]
    columns.append(20 * (similarity - peak)[:, None])
    columns.append((centred * best_look[videos.owner]).sum(1, keepdim=True))
    return torch.cat(columns, 1)


def prior(cues: Tensor, head: Head) -> Tensor:
    """The head's outputs with no training. Frames above a threshold are inside the moment, and
    one that looks like its neighbour is unlikely to be an end."""
    inside, alike = 2 * (cues[:, 0] - _THRESHOLD), (cues[:, 1:3] + 1).clamp_min(0)
    return head.prior(inside, -alike[:, 0], -alike[:, 1])


class Alignment(nn.Module):
    bank: Tensor
    bank_videos: Tensor

    def __init__(self, bank_size: int, embedding_width: int, head: Head, dropout: float) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("bank", torch.zeros(bank_size, embedding_width))
        self.register_buffer("bank_videos", torch.zeros(bank_size, dtype=torch.long), False)
        self.embed = nn.Linear(_CUES, WIDTH)
        self.convolutions = TemporalConvolutions(WIDTH, (1, 2, 4, 1), dropout)
        self.out = zeroed(nn.Linear(WIDTH, len(head.initial_bias)))

    def forward(self, embedding: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each frame's hidden state, and its head's outputs."""
        numbers = inputs.video_numbers[inputs.videos.owner, None]
        own = numbers == self.bank_videos if self.training else None
        found = cues(embedding.detach(), inputs, self.bank, own)
        hidden = self.convolutions(self.embed(found).float(), inputs.videos)
        return hidden, self.out(hidden).float() + prior(found, self.head)


class Version1(PaperNet):
    """With `alignment`, the paper's network learns a correction to what the cues predict, and
    held-out videos teach how far to trust that correction."""

    def __init__(self, config: ModelConfig, widths: Widths) -> None:
        super().__init__(config, widths, BoundaryHead() if config.head == "boundaries" else None)
        if config.motion:
            self.embed_change = self._embed(widths.embedding, config.video_dropout)
            self.convolutions = TemporalConvolutions(self.width, (1, 2, 4, 8, 16), config.dropout)
        if config.gating:
            self.gate = self._embed(widths.token, config.text_dropout)
        if config.alignment:
            self.alignment = Alignment(widths.bank, widths.embedding, self.head, config.dropout)
            self.embed_cues = nn.Linear(WIDTH, self.width)
            self.trust = nn.Parameter(torch.zeros(len(self.head.initial_bias)))
            self.alignment.out.bias.data = torch.tensor(self.head.initial_bias)
            zeroed(self.out)

    def forward(self, inputs: Inputs) -> Outputs:
        if not self.config.alignment:
            return super().forward(inputs)
        embedding, taps = self.features(inputs.frames)
        hidden, aligned = self.alignment(embedding, inputs)
        frames = self._join(embedding, taps, inputs) + self.embed_cues(hidden.detach())
        correction = self._attend(frames, inputs)
        trust = (TRUST_SPEED * self.trust).sigmoid()
        if self.training:
            held_out = is_held_out(inputs.video_numbers)[inputs.videos.owner, None]
            correction = torch.where(held_out, trust * correction.detach(), correction)
        else:
            correction = trust * correction
        return Outputs(aligned.detach() + correction, aligned)

    def _join(self, embedding: Tensor, taps: Tensor | None, inputs: Inputs) -> Tensor:
        frames, videos = super()._join(embedding, taps, inputs), inputs.videos
        spatial = embedding * self.widths.embedding**0.5
        if self.config.motion:
            change = videos.shift(spatial, -1) - videos.shift(spatial, 1)
            interior = (videos.before > 0) & (videos.after > 0)
            frames = frames + self.embed_change(change * interior[:, None])
        if self.config.gating:
            frames = frames * inputs.chunks.spread(1 + self.gate(inputs.mean_tokens))
        return frames

    def _after_encoder(self, frames: Tensor, inputs: Inputs) -> Tensor:
        return self.convolutions(frames, inputs.videos) if self.config.motion else frames

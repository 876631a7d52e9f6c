"""What the backbone already knows: how well each frame matches the query, and where scenes change.

None of these cues names what a frame shows, so a network that reads only them cannot memorise its
training videos, and learns from very few.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import TemporalConvolutions, zeroed
from crossreel.core.models.hubness import hubness
from crossreel.core.models.vmrnet.heads import Head
from crossreel.core.models.vmrnet.inputs import Inputs

WIDTH = 64
_NEIGHBOURS = (1, 2)
_CUES = 3 + 2 * len(_NEIGHBOURS)
_THRESHOLD = 0.4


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

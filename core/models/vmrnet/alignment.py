"""What the backbone already knows: how well each frame matches the query, and where scenes change.

None of these cues names what a frame shows, so a network that reads only them cannot memorise its
training videos, and learns from very few.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crossreel.core.models.blocks import TemporalConvolutions, zeroed
from crossreel.core.models.hubness import hubness
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet.inputs import Inputs

WIDTH = 64
_NEIGHBOURS = (1, 2)
_CUES = 3 + 2 * len(_NEIGHBOURS)
_THRESHOLD = 0.4


def relative(similarity: Tensor, videos: Segments) -> Tensor:
    """0 at each video's mean similarity, and 1 at its best frame."""
    mean, peak = videos.mean(similarity), videos.max(similarity)
    return (similarity - mean[videos.owner]) / (peak - mean + 1e-6)[videos.owner]


def prior(relative_similarity: Tensor) -> Tensor:
    """Log-odds that a frame is inside the moment, with no training."""
    return 2 * (relative_similarity - _THRESHOLD)


class Alignment(nn.Module):
    bank: Tensor
    bank_videos: Tensor

    def __init__(self, bank_size: int, embedding_width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("bank", torch.zeros(bank_size, embedding_width))
        self.register_buffer("bank_videos", torch.zeros(bank_size, dtype=torch.long), False)
        self.embed = nn.Linear(_CUES, WIDTH)
        self.convolutions = TemporalConvolutions(WIDTH, (1, 2, 4, 1), dropout)
        self.head = zeroed(nn.Linear(WIDTH, outputs))

    def cues(self, embedding: Tensor, inputs: Inputs) -> Tensor:
        videos, chunks = inputs.videos, inputs.chunks
        similarity = (embedding * inputs.texts.float()[videos.owner]).sum(1)
        own = (
            inputs.video_numbers[videos.owner, None] == self.bank_videos if self.training else None
        )
        similarity = similarity - hubness(embedding, self.bank, own)
        standing = relative(similarity, videos)
        centred = F.normalize(embedding - chunks.mean(embedding)[chunks.owner])
        best_look = F.normalize(videos.sum((8 * standing - 8).exp()[:, None] * centred))
        cues = [
            standing[:, None],
            20 * (similarity - videos.max(similarity)[videos.owner])[:, None],
            (centred * best_look[videos.owner]).sum(1, keepdim=True),
        ]
        for by in _NEIGHBOURS:
            likeness = (centred * centred.roll(by, 0)).sum(1, keepdim=True)
            likeness = likeness * (videos.before >= by)[:, None]
            cues += [2 * likeness - 1, 2 * videos.shift(likeness, -by) - 1]
        return torch.cat(cues, 1)

    def forward(self, embedding: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """Each frame's hidden state, its head's outputs, and its prior."""
        cues = self.cues(embedding.detach(), inputs)
        hidden = self.convolutions(self.embed(cues).float(), inputs.videos)
        return hidden, self.head(hidden).float(), prior(cues[:, 0])

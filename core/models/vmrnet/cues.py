"""What the streams already tell: how well each frame fits the query, and where scenes change.

No cue names what a frame shows, so a network cannot memorise its training videos from them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.packing import Segments

_STILL = 0.01
"""Frames that differ by less than this differ only by noise."""


class Cues(NamedTuple):
    """[frames] each. A fit is a cosine with the query, in standard deviations of the frame's
    cosines with a bank of sentences, which puts every encoder on one scale."""

    fit: Tensor
    """Above the bank's mean. This one compares across videos."""
    lead: Tensor
    """Above the video's mean, and discounted where the frame fits any sentence well."""
    look: Tensor
    """Likeness to the video's best frames, as far as those stand out."""
    cut_before: Tensor
    """0 within a steady shot, and about 1 at a cut. A video begins and ends with a cut."""
    cut_after: Tensor
    others: Tensor
    """[frames, OTHERS], which only a network reads."""

    def stacked(self) -> Tensor:
        named = [self.fit - 1.5, self.lead, self.look, 2 * self.cut_before - 1]
        return torch.cat([torch.stack([*named, 2 * self.cut_after - 1], 1), self.others], 1)


OTHERS = 12
WIDTH = 5 + OTHERS


def frames_a_second(fps: float) -> int:
    """The step by which to reach for neighbours, so that a faster rate sees as far."""
    return max(1, round(fps))


def centre(values: Tensor, videos: Segments) -> Tensor:
    return values - videos.spread(videos.mean(values))


def read(embedding: Tensor, texts: Tensor, videos: Segments, bank: Tensor, fps: float) -> Cues:
    """Gradients reach the towers only through the cosine with the query."""
    with torch.autocast(embedding.device.type, enabled=False):
        cosine = torch.linalg.vecdot(embedding, videos.spread(texts.float()))
        embedding = embedding.detach()
        usual = embedding @ bank.float().T
        usual_mean = usual.mean(1, keepdim=True)
        deviation = (usual - usual_mean).norm(dim=1) / len(bank) ** 0.5
        total, sounding = videos.sum(torch.stack([deviation, deviation.sign()], 1)).unbind(1)
        scale = videos.spread(sounding / (total + 1e-4))  # rows of silence do not count
        lead = centre(scale * cosine - 0.5 * (scale[:, None] * usual).logsumexp(1), videos)
        peak = videos.spread(videos.max(lead.detach())) + _STILL

        centred = centre(embedding, videos)
        oddness = centred.norm(dim=1)
        own = centred / oddness.clamp_min(_STILL)[:, None]
        best = F.normalize(
            videos.sum((8 * lead.detach() / peak - 8).exp()[:, None] * own), eps=1e-4
        )
        likeness = torch.linalg.vecdot(own, videos.spread(best))

        reach, previous = 2 * frames_a_second(fps), videos.shift(own, 1)
        before, after = previous + videos.shift(own, reach), own + videos.shift(own, 1 - reach)
        is_first, is_last = videos.before == 0, videos.after == 0
        cut = 1 - F.cosine_similarity(before, after, eps=1e-4)
        step = (embedding - embedding.roll(1, 0)).norm(dim=1) * ~is_first

        varying = centre(torch.stack([lead, step, oddness], 1), videos)
        scores = varying * videos.spread((videos.mean(varying**2) + _STILL**2).rsqrt())
        # These describe the gap before a frame. The gap after it is the next frame's.
        jump = 1 - 2 * torch.linalg.vecdot(own, previous)
        gaps = torch.stack([jump, 2 * step, scores[:, 1] * ~is_first, is_first.float()], 1)
        rest = [scores[:, 0], scores[:, 2] / 3, (lead - peak) / 2, 2 * likeness]
        return Cues(
            scale * (cosine - usual_mean[:, 0]),
            lead,
            centre(likeness.relu() * peak, videos),
            cut,
            cut.roll(-1).masked_fill(is_last, 1),
            torch.cat([gaps, gaps.roll(-1, 0), torch.stack(rest, 1)], 1),
        )

"""Scores for whole spans, from a few numbers for each frame, and the loss on them.

Every frame starts a span of each of a ladder of lengths, so the work grows with a video's length
times its logarithm. Times are in frames; frame i stands for [i, i + 1).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crossreel.core.models.moments import Decoy, Example, Scales
from crossreel.core.models.packing import Segments, pack
from crossreel.core.models.vmrnet import saliency
from crossreel.core.models.vmrnet.config import LossConfig
from crossreel.core.types import frame_range

DECOY_EVERY = 4
ABSENT_ODDS = 8.0
"""`match` supposes that a query is absent so many times for each time that it is present."""
_EXACT_LENGTHS = 32
_SHARPNESS = 12.0
_BARRED = -1e4


class Votes(NamedTuple):
    """What each frame says, as [members, frames]."""

    start: Tensor
    end: Tensor
    inside: Tensor
    """Counts by its sum over a span."""
    contrast: Tensor
    """By the t statistic of the span against the rest of the video."""
    level: Tensor
    """By its mean over the span."""
    size: Tensor
    """The weight of the log of a span's length against the usual one in such a video."""
    size_squared: Tensor
    seconds: Tensor
    """The weight of the log of its length in tens of seconds."""
    seconds_squared: Tensor
    saliency: Tensor
    match: Tensor
    """The log-odds that the frame shows the query."""


class Outputs(NamedTuple):
    logits: Tensor
    """[members, frames, lengths], for one softmax over each video."""
    lengths: Tensor
    """[frames, lengths], cut to the video."""
    saliency: Tensor
    match: Tensor


def ladder(frames: int) -> Tensor:
    """Every length to 32, then 16 to each doubling, until one reaches `frames`."""
    lengths = [1]
    while lengths[-1] < frames:
        lengths.append(lengths[-1] + (1 << (lengths[-1] // _EXACT_LENGTHS).bit_length()))
    return torch.tensor(lengths)


def score(votes: Votes, videos: Segments, ladder: Tensor, fps: float) -> Outputs:
    left = videos.after[:, None] + 1
    lengths, frames = torch.minimum(ladder, left), videos.before[:, None] + left
    repeats = F.pad(ladder[:-1], (1, 0)) >= left
    last = torch.arange(-1, len(left) - 1, device=left.device)[:, None] + lengths

    # Less their videos' means, the running sums stay small enough for fp32 in any batch.
    summed = torch.stack([votes.inside, votes.contrast, votes.level]).permute(2, 0, 1)
    means = videos.spread(videos.mean(summed))
    centred = (summed - means).permute(1, 2, 0)
    running = centred.cumsum(2)
    at_last = torch.cat([votes.end[None], running]).flatten(0, 1).index_select(1, last.flatten())
    at_first = torch.cat([votes.start[None], centred - running])
    ends, inside, contrast, level = at_last.view(4, -1, *last.shape) + at_first[..., None]

    seconds = lengths / fps
    usual = 1.6 * (frames / fps).clamp_max(150).sqrt()  # 9 s in half a minute, and at most 20 s
    size, tens = (seconds / usual).log(), (seconds / 10).log()
    weights = [votes.size, votes.size_squared, votes.seconds, votes.seconds_squared, means[:, 0].T]
    by_length = torch.stack([size, size * size, tens, tens * tens, seconds], 1)
    with torch.autocast(left.device.type, enabled=False):
        prior = (torch.stack(weights, 2).transpose(0, 1) @ by_length).transpose(0, 1)
    logits = ends.add(inside, alpha=1 / fps) + prior
    variance = 2 * fps * lengths * (1 - (lengths - 0.5) / frames)  # of a sum, with a draw each 2 s
    logits = logits.addcmul(contrast, variance.rsqrt())
    logits = logits.addcmul(level, seconds**0.25 / lengths)
    return Outputs(logits.masked_fill(repeats, _BARRED), lengths, votes.saliency, votes.match)


class Targets(NamedTuple):
    window: Tensor
    """[frames, 2]: the true window whose start is nearest, for the spans that start here."""
    group: Tensor
    """The first of the frames that have this window."""
    share: Tensor
    """This window's weight in the step."""
    saliency: Tensor
    per_frame: Tensor
    barred: Tensor
    """[frames, 2]: 0 in a window, and 0 clear of all windows. Otherwise far below 0."""
    per_region: Tensor
    """[samples, 2]: the weight of the best `match` in each of those two regions."""


def targets(videos: Segments, examples: Sequence[Example], scales: Scales) -> Targets:
    offsets = videos.offsets.tolist()
    window = np.zeros((offsets[-1], 2), np.float32)
    group, share = np.arange(offsets[-1]), np.zeros(offsets[-1], np.float32)
    per_frame, barred = np.zeros_like(share), np.full_like(window, _BARRED)
    per_region = np.zeros((len(offsets) - 1, 2), np.float32)
    for sample, example in enumerate(examples):
        query, frames, duration, fps = example
        own = slice(offsets[sample], offsets[sample + 1])
        windows = fps * np.array(sorted(query.usable_windows(duration)))
        per_frame[own] = 0 if isinstance(example, Decoy) else scales.per_frame
        barred[own, 1], margin = 0, math.ceil(2 * fps)
        if not len(windows):
            per_region[sample, 1] = 0.75 * DECOY_EVERY if isinstance(example, Decoy) else 1
            continue
        nearest = np.abs(np.arange(frames)[:, None] + 0.5 - windows[:, 0]).argmin(1)
        weights = np.sqrt(windows[:, 1] - windows[:, 0]) * np.isin(range(len(windows)), nearest)
        window[own], group[own] = windows[nearest], own.start + np.searchsorted(nearest, nearest)
        share[own] = scales.per_query * weights[nearest] / weights.sum()
        for first, stop in (frame_range(one, frames) for one in windows.tolist()):
            barred[own][first:stop, 0] = 0
            barred[own][max(first - margin, 0) : stop + margin, 1] = _BARRED
        per_region[sample] = 1, 0.25
    shown = pack([saliency.by_frame(*example) for example in examples], offsets[-1])
    arrays = window, group, share, shown, per_frame, barred, scales.per_query * per_region
    return Targets(*map(torch.as_tensor, arrays))


def losses(
    outputs: Outputs, videos: Segments, truth: Targets, weights: LossConfig
) -> dict[str, Tensor]:
    """Each member has its own loss, so that their errors differ, and cancel in their mean."""
    logits, members = outputs.logits, len(outputs.logits)
    first, (start, end) = videos.before[:, None], truth.window[..., None].unbind(1)
    overlap = (torch.minimum(first + outputs.lengths, end) - torch.maximum(first, start)).relu()
    wanted = (_SHARPNESS * overlap / (outputs.lengths + (end - start) - overlap)).expm1()
    wanted = wanted * (logits[0] > _BARRED)
    totals = torch.zeros_like(truth.share).index_add(0, truth.group, wanted.sum(1))
    wanted = wanted * (truth.share / totals.index_select(0, truth.group).clamp_min(1e-6))[:, None]

    shifted = logits - videos.spread(videos.max(logits.detach().amax(2).T)).T[..., None]
    log_sums = videos.sum(shifted.exp().sum(2).T).clamp_min(1e-6).log()
    nll = (videos.sum(wanted.sum(1))[:, None] * log_sums).sum() - (wanted * shifted).sum()

    # Training sees about as many absences as presences, so the prior odds are taken out.
    match = outputs.match.T[..., None] + (truth.barred[:, None] + math.log(ABSENT_ODDS))
    present, absent = videos.max(match).unbind(2)
    errors = F.softplus(torch.stack([-present, absent], 2))
    shown = F.binary_cross_entropy_with_logits(
        outputs.saliency, truth.saliency.expand(members, -1), truth.per_frame, reduction="sum"
    )
    return {
        "extent": weights.extent / members * nll,
        "match": weights.match / members * (errors * truth.per_region[:, None]).sum(),
        "saliency": weights.saliency / members * shown,
    }

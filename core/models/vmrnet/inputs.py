"""A packed batch of (video, query) pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossreel.core.models.moments import NO_VIDEO, Pair
from crossreel.core.models.packing import Segments, bucket, offsets_of, pack, with_filler
from crossreel.core.models.vmrnet.config import ModelConfig
from crossreel.core.models.vmrnet.spans import ladder


class Inputs(NamedTuple):
    """One filler sample follows the real ones, and brings the rows up to a bucket's size."""

    frames: dict[str, Tensor]
    videos: Segments
    video_numbers: Tensor
    texts: Tensor
    chunks: Segments
    """The stretches of frames that attend to each other. Each has its own copy of its tokens."""
    tokens: Tensor
    words: Segments
    """Which chunk each token belongs to."""
    span_lengths: Tensor

    @property
    def mean_tokens(self) -> Tensor:
        return self.words.mean(self.tokens.float())


def collate(
    pairs: Sequence[Pair],
    config: ModelConfig,
    few_shapes: bool = False,
    longest_span: int | None = None,
) -> Inputs:
    lengths = with_filler([len(pair) for pair in pairs], few_shapes)
    chunks = [_even_chunks(length, config.context) for length in lengths]
    tokens = [pair.text["tokens"] for pair, own in zip(pairs, chunks, strict=False) for _ in own]
    chunk_lengths = [length for own in chunks for length in own]
    slots = bucket(len(chunk_lengths), 1) if few_shapes else len(chunk_lengths)
    token_rows = bucket(sum(map(len, tokens)), 1 if few_shapes else 4)
    token_offsets = offsets_of([*map(len, tokens), *[0] * (slots - len(tokens))])
    token_offsets[-1] = token_rows
    samples, longest = len(lengths), max(map(len, pairs))
    if few_shapes:
        samples, longest = bucket(samples, 1), bucket(longest, 1)
    return Inputs(
        _frames(pairs, sum(lengths), config.vtemo_layers),
        Segments.of(lengths + [0] * (samples - len(lengths))),
        torch.tensor([pair.video_number for pair in pairs] + [NO_VIDEO] * (samples - len(pairs))),
        pack([pair.text["embedding"][None] for pair in pairs], samples),
        Segments.of(chunk_lengths + [0] * (slots - len(chunk_lengths))),
        pack(tokens, token_rows),
        Segments.of(token_offsets.diff().numpy()),
        ladder(min(longest, longest_span or longest)),
    )


def _even_chunks(length: int, most: int) -> list[int]:
    count = -(-length // most)
    return [length // count + (number < length % count) for number in range(count)]


def _frames(pairs: Sequence[Pair], rows: int, taps: int) -> dict[str, Tensor]:
    videos = [pair.video for pair in pairs]
    if "pixels" not in videos[0]:
        if "taps" not in videos[0]:
            return {"embedding": pack([video["embedding"] for video in videos], rows)}
        first_tap = videos[0]["taps"].shape[1] - taps
        return {
            "embedding": pack([video["embedding"] for video in videos], rows),
            "taps": pack([video["taps"][:, first_tap:] for video in videos], rows),
        }
    # The image tower is most of the work, so a video that several queries share is there once.
    distinct = {id(video): video["pixels"] for video in videos}
    starts = dict(zip(distinct, offsets_of([*map(len, distinct.values())]).tolist(), strict=False))
    source = [starts[id(video)] + np.arange(len(video["pixels"])) for video in videos]
    return {"pixels": pack(list(distinct.values())), "source": pack(source, rows)}

"""Some frames match every sentence fairly well. A bank of sentences measures by how much."""

import numpy as np
from torch import Tensor

_BANK_SIZE = 1024
_SHARPNESS, _WEIGHT = 50.0, 0.75


def bank_rows(sentences: int) -> np.ndarray:
    """Which of so many training sentences go in the bank."""
    return np.arange(0, sentences, -(-sentences // _BANK_SIZE))


def hubness(embeddings: Tensor, bank: Tensor, hidden: Tensor | None = None) -> Tensor:
    """What to subtract from each embedding's cosine with a query.

    An unseen video has no sentences in the bank, so in training `hidden`, which broadcasts
    to [embeddings, bank], marks each one's own.
    """
    scores = _SHARPNESS * (embeddings @ bank.T).float()
    if hidden is not None:
        scores = scores.masked_fill(hidden, -_SHARPNESS)
    return _WEIGHT / _SHARPNESS * scores.logsumexp(-1)

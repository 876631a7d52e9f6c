"""The sizes of the public data sets, without their content."""

import numpy as np

QVHIGHLIGHTS_FRAMES = 75
# The durations of the videos of Charades-STA's training queries (Gao et al. 2017).
_PERCENTILES = [0, 2, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 97, 98, 99, 99.5, 99.9, 100]
_CHARADES_SECONDS = [
    5.5, 15.6, 19.1, 22.4, 26.8, 29.5, 30.3, 30.7, 31.2, 32.1,
    34.0, 38.5, 44.5, 50.4, 54.5, 62.0, 71.8, 148.7, 194.3,
]  # fmt: skip


def frame_counts(data_set: str, samples: int, seed: int = 0) -> list[int]:
    if data_set == "qvhighlights":
        return [QVHIGHLIGHTS_FRAMES] * samples
    shares = np.random.default_rng(seed).uniform(0, 100, samples)
    return np.ceil(5 * np.interp(shares, _PERCENTILES, _CHARADES_SECONDS)).astype(int).tolist()


def multi_labels(samples: int, seed: int = 0) -> np.ndarray:
    """21 labels, about 2.1 a sample and some far commoner than others, as in NUS-WIDE."""
    rng, probs = np.random.default_rng(seed), 1 / np.arange(2, 23)
    labels = rng.random((samples, 21)) < 0.48 * probs
    labels[np.arange(samples), rng.choice(21, samples, p=probs / probs.sum())] = True
    return labels


def msrvtt_lengths(samples: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Frames and words. Clips last 10 to 30 s, 15 on average; captions average 9 words."""
    seconds = np.minimum(10 + rng.exponential(5, samples), 30)
    return (2 * seconds).astype(int), np.maximum(rng.lognormal(2.15, 0.4, samples), 2).astype(int)

"""What the metrics on a page mean. A task explains its own loss terms, in `Task.glossary`."""

import re
from collections.abc import Iterable, Mapping

_METRICS = {
    r"R\d@0": (
        "R1@0.5",
        "The percentage of queries whose first window overlaps a true one by an IoU (intersection "
        "over union) of at least 0.5. R5 takes the best of five windows.",
    ),
    r"MR-.*mAP": (
        "mAP",
        "Mean average precision of the ranked windows, over IoUs from 0.5 to 0.95. Short, middle "
        "and long count only moments of up to 10 s, up to 30 s, and more.",
    ),
    "mIoU": ("mIoU", "The mean IoU of the first window."),
    "HL-": (
        "HL",
        "Highlights: how well the 2-second clips rated at least Fair, Good or VeryGood are ranked. "
        "Hit1 is whether the first clip is one.",
    ),
    "t2v_": ("t2v, v2t", "A sentence searches the videos, or a video searches the sentences."),
    "t2i_": ("t2i, i2t", "A text searches the images, or an image searches the texts."),
    r"_R@\d": ("R@k", "The percentage of queries with a right answer among the first k."),
    "MedR": ("MedR", "The median rank of the first right answer. Lower is better."),
    "SumR": ("SumR", "The sum of the six recalls."),
    r"\bmR$": ("mR", "The mean of the six recalls."),
    r"2[it]_mAP": (
        "mAP",
        "Mean average precision, from 0 to 1. A right item shares a label with the query.",
    ),
    "spread": (
        "spread",
        "How far the learned embeddings lie from their mean, relative to their length. Near 0 "
        "they have collapsed to one point.",
    ),
}


def explain(names: Iterable[str], own: Mapping[str, str]) -> dict[str, str]:
    """The entries that these keys of results and of the log need."""
    names = list(names)
    found = {
        term: meaning
        for pattern, (term, meaning) in _METRICS.items()
        if any(re.search(pattern, name) for name in names if not name.startswith("loss"))
    }
    terms = (name.rpartition("/")[2] for name in names)
    return found | {term: own[term] for term in terms if term in own}

import json

import numpy as np
import pytest
import torch

import crossreel
from benchmarks.baselines import dual_encoding as padded
from benchmarks.shapes import msrvtt_lengths
from crossreel.core.data.clips import CaptionedClips
from crossreel.core.data.dataset import Dataset
from crossreel.core.models.dual_encoding import losses
from crossreel.core.models.dual_encoding.concepts import count_concepts
from crossreel.core.models.dual_encoding.config import Lexicon, ModelConfig
from crossreel.core.models.dual_encoding.encoders import Sequences, TemporalLevels
from crossreel.core.models.dual_encoding.model import DualEncoder, Encoded, Packer, with_probs
from crossreel.core.runtime.compute.world import World

TEXTS = ["a dog", "", "a cat runs after a dog and an unheard word", "cat"]


def encode(alignment, rows):
    torch.manual_seed(0)
    config = ModelConfig(
        alignment=alignment, gru=6, filters=5, word_width=4, latent=7, max_frames=16
    )
    lexicon = Lexicon(9, ["a", "dog", "cat", "runs"], ["dog", "cat", "run"], bank=4)
    model, packer = DualEncoder(config, lexicon).eval(), Packer(config, lexicon)
    videos, embeddings = [torch.randn(n, 9).numpy() for n in (3, 40, 1, 9)], torch.randn(4, 9)
    texts = model.encode_texts(packer.texts([TEXTS[row] for row in rows]), embeddings[rows])
    return (
        model,
        with_probs(texts),
        with_probs(model.encode_videos(packer.videos([videos[row] for row in rows]))),
    )


@pytest.mark.parametrize("alignment", [True, False])
def test_no_embedding_or_score_depends_on_the_rest_of_the_batch(alignment):
    model, texts, videos = encode(alignment, [0, 1, 2, 3])
    for row in range(4):
        _, text, video = encode(alignment, [row])
        for alone, together in ((text, texts), (video, videos)):
            torch.testing.assert_close(alone, Encoded(*(part[row : row + 1] for part in together)))
        torch.testing.assert_close(
            model.score(text, videos)[0], model.score(texts, videos)[row], atol=1e-4, rtol=0
        )


def test_packed_levels_equal_pytorchs_gru_and_convolutions():
    torch.manual_seed(0)
    levels = TemporalLevels(5, 6, 7, (2, 3, 5))
    sequences = Sequences.of([torch.randn(n, 5).numpy() for n in (3, 11, 1, 11, 6)])
    rows, upstream = sequences.values.requires_grad_(), torch.randn(5, levels.width)
    plain = padded.with_pytorchs_gru(levels)
    outputs = levels(rows, sequences), padded.temporal_levels(plain, *padded.pad(sequences))
    torch.testing.assert_close(*outputs)
    ours, theirs = (
        torch.autograd.grad(output, [rows, own.taps.weight, own.bias], upstream)
        for output, own in zip(outputs, (levels, plain), strict=True)
    )
    torch.testing.assert_close(ours, theirs)


def test_an_epoch_of_varied_lengths_compiles_whole_and_few_times():
    config = ModelConfig(gru=4, filters=3, word_width=4, latent=5)
    lexicon = Lexicon(6, ["dog"], ["dog"], bank=4)
    model, packer = DualEncoder(config, lexicon), Packer(config, lexicon, few_shapes=True)
    rng, graphs, shapes, held_out = np.random.default_rng(0), [], set(), torch.arange(128) % 12 == 1
    torch._dynamo.reset()
    step = torch.compile(
        losses.losses, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for _ in range(30):
        frames, words = msrvtt_lengths(128, rng)
        batch = losses.Batch(
            packer.videos([rng.random((count, 6), np.float32) for count in frames]),
            packer.texts(["dog " * count for count in words]),
            torch.randn(128, 6),
            torch.rand(128, 1),
            torch.full((128, 1), 1 / 128),
            torch.zeros(128, 4, dtype=torch.bool),
            ~held_out,
            held_out,
            ~torch.eye(128, dtype=torch.bool),
        )
        shapes.add(tuple(len(side.values) for side in batch[:2]))
        assert sum(step(model, batch, World()).values()).isfinite()
    assert len(graphs) <= 4
    assert len(shapes) <= 8


def test_captions_of_one_video_are_never_negatives(sources, tmp_path):
    rows = [
        ("val000", "one", []),
        ("val000", "two", []),
        ("val001", "three", []),
        ("val002", "One", []),
    ]
    rows += [
        ("test000", "four", [[0, 6]]),
        ("test000", "five", [[4, 9]]),
        ("test000", "six", [[9, 14]]),
    ]
    lines = [
        json.dumps({"vid": v, "query": q} | ({"relevant_windows": w} if w else {}))
        for v, q, w in rows
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    crossreel.prepare_captions(
        videos=sources / "videos",
        train=tmp_path / "a.jsonl",
        val=sources / "val.jsonl",
        out=tmp_path / "data",
        fps=1,
    )
    data = Dataset(tmp_path / "data", "captions")
    negatives = CaptionedClips(data, "train").negatives(np.arange(7))
    assert np.argwhere(np.triu(~negatives, 1)).tolist() == [[0, 1], [0, 3], [4, 5]]
    scores = torch.from_numpy(~negatives).float()  # the pairs that are not negatives score highest
    assert not losses.triplet(scores, torch.from_numpy(negatives), 0.2).any()


def test_concepts_are_lemmas_without_stop_words():
    assert count_concepts(["The dogs are dancing", "a dog dances"]) == {"dog": 2, "dance": 2}

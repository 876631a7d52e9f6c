from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.profiler import profile

from crossreel.core.inference.finder import Moment, occurrences
from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.media.video import clip_count
from crossreel.core.models.blocks import Dropout
from crossreel.core.models.moments import Decoy, Example, Pair, Scales, Widths
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet import spans
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.inputs import collate
from crossreel.core.models.vmrnet.model import VMRNet, build
from crossreel.core.models.vmrnet.paper import losses
from crossreel.core.models.vmrnet.paper.decode import decode, soft_nms
from crossreel.core.models.vmrnet.paper.heads import SCORE, CentreHead
from crossreel.core.models.vmrnet.paper.version_1 import BoundaryHead
from crossreel.core.models.vmrnet.zero_shot import ZeroShot
from crossreel.core.types import Query

PAPER = {"head": "centre"}
VARIANTS = [
    {},
    {"vtemo_layers": 0},
    {"vtemo_layers": 3, "prompt": "tokens", "fps": 3},
    {"prompt": "none", "common": 0},
    PAPER,
    PAPER | {"vtemo_layers": 2, "prompt": "tokens"},
    {"head": "boundaries", "alignment": True, "motion": True, "gating": True},
]


def make_model(common=20, fps=1.0, noise=0.05, **changes):
    torch.manual_seed(0)
    config = ModelConfig(width=16, vtemo_width=16, heads=2, members=2, context=32, **changes)
    model = build(config, Widths(12, 10, 8, 5, common, fps))
    for parameter in model.parameters():  # some layers start at zero, which would hide faults
        parameter.data += noise * torch.randn_like(parameter)
    if isinstance(model, VMRNet) and common:
        model.bank[:] = torch.nn.functional.normalize(torch.randn(common, 12))
    return model


def predict(model, pairs, top=10):
    fps = model.widths.fps
    predictor = MomentPredictor(model.eval(), fps, torch.device("cpu"))
    return list(predictor.predict([(pair, len(pair) / fps) for pair in pairs], top))


def make_pairs(lengths, seed=0):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return (rng.normal(size=shape) / shape[-1] ** 0.5).astype(np.float16)

    return [
        Pair(
            {"embedding": normal(n, 12), "taps": normal(n, 3, 10)},
            {"embedding": normal(12), "tokens": normal(1 + n % 7, 8)},
            number,
        )
        for number, n in enumerate(lengths)
    ]


def make_batch(model, lengths, few_shapes=False):
    inputs = collate(make_pairs(lengths), model.config, few_shapes)
    examples = [Example(Query(0, "", "", [(n / 4, n / 2)]), n, n, 1.0) for n in lengths]
    if len(lengths) > 3:
        examples[-2] = examples[-2]._replace(query=Query(0, "", "", absent=True))
        examples[-1] = Decoy(Query(0, "", "", absent=True), *examples[-1][1:])
    scales = Scales(1 / len(lengths), 1 / len(lengths), 1 / sum(lengths))
    return inputs, model.targets(inputs, examples, scales)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_a_prediction_does_not_depend_on_its_batch(changes):
    model, pairs = make_model(**changes), make_pairs([20, 1, 75, 2, 20])
    for pair, together in zip(pairs, predict(model, pairs), strict=True):
        (alone,) = predict(model, [pair])
        np.testing.assert_allclose(alone.windows, together.windows, atol=0.011)
        np.testing.assert_allclose(alone.saliency, together.saliency, atol=1e-5)
        np.testing.assert_allclose(alone.match, together.match, atol=1e-4)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_every_parameter_gets_a_gradient_and_padding_changes_no_loss(changes):
    model = make_model(**changes, dropout=0, video_dropout=0, text_dropout=0)
    terms = model.losses(*make_batch(model, [20, 1, 75, 9, 30]), LossConfig())
    sum(terms.values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    torch.testing.assert_close(
        terms, model.losses(*make_batch(model, [20, 1, 75, 9, 30], True), LossConfig())
    )


@pytest.mark.parametrize(
    ("prompt", "is_guided"), [("mean", True), ("tokens", True), ("none", False)]
)
def test_the_prompt_guides_vtemo_even_for_an_unpadded_query(prompt, is_guided):
    model, (pair,), (other,) = (
        make_model(**PAPER, prompt=prompt).eval(),
        *(make_pairs([9], n) for n in (0, 1)),
    )
    batches = [collate([Pair(pair.video, text)], model.config) for text in (pair.text, other.text)]
    first, second = (model.vtemo(inputs.frames["taps"].float(), inputs)[:9] for inputs in batches)
    assert torch.equal(first, second) != is_guided


def shots(seconds, shown, fps=1.0, seed=0):
    """A video of shots of these lengths, a query that the `shown` ones show, and a bank."""
    rng = np.random.default_rng(seed)

    def unit(rows):
        return (rows / np.linalg.norm(rows, axis=-1, keepdims=True)).astype(np.float32)

    query, looks = unit(rng.normal(size=256)), unit(rng.normal(size=(len(seconds), 256)))
    looks[list(shown)] += query
    frames = np.repeat(looks, np.multiply(seconds, fps).astype(int), 0)
    video = {"embedding": unit(frames + 0.01 * rng.normal(size=frames.shape))}
    bank = torch.from_numpy(unit(rng.normal(size=(100, 256))))
    return Pair(video, {"embedding": query, "tokens": query[None]}), ZeroShot(bank, fps)


@given(
    seconds=st.lists(st.sampled_from([4, 8, 14, 30]), min_size=3, max_size=12),
    fps=st.sampled_from([0.5, 1, 3]),
    data=st.data(),
)
def test_zero_shot_finds_the_shot_anywhere_at_any_rate_and_nothing_else(seconds, fps, data):
    shown = data.draw(st.integers(0, len(seconds) - 1))
    assume(2 * seconds[shown] <= sum(seconds))
    pair, model = shots(seconds, [shown], fps)
    (found,), edges = predict(model, [pair]), np.cumsum([0, *seconds])
    assert found.windows[0][:2] == pytest.approx(edges[shown : shown + 2], abs=0.1 * seconds[shown])
    assert found.match[0] > 0.9 > 0.5 > max(found.match[1:], default=0)
    times = np.array(sorted(found.windows))[:, :2].ravel()
    assert (np.diff(times) >= 0).all(), "hits share no time"


def test_an_absent_query_matches_nothing_even_in_silence_or_a_still_video():
    pair, model = shots([10] * 6, [])
    frames = pair.video["embedding"]
    silent = frames * (np.arange(60) < 5)[:, None]
    for rows in (frames, silent, 0 * frames, frames[[0] * 60]):
        (found,) = predict(model, [Pair({"embedding": rows}, pair.text)])
        assert np.isfinite(found.windows).all() and max(found.match) < 0.2


def test_a_long_moment_and_every_occurrence_are_found_in_a_long_video():
    pair, model = shots([10] * 100 + [300] + [10] * 50, [3, 40, 100, 150])
    (found,) = predict(model, [pair], 40)
    hits = [Moment("", *own, match) for own, match in zip(found.windows, found.match, strict=True)]
    times = sorted((moment.start, moment.end) for moment in occurrences(hits))
    np.testing.assert_allclose(times, [(30, 40), (400, 410), (1000, 1300), (1790, 1800)], atol=4)


def test_the_untrained_model_is_the_zero_shot_rule():
    model, pairs = make_model(noise=0), make_pairs([20, 1, 75])
    assert predict(model, pairs) == predict(ZeroShot(model.bank, 1.0), pairs)


def test_span_scores_equal_their_definition():
    torch.manual_seed(0)
    videos, fps, votes = Segments.of([3, 45]), 2.0, spans.Votes(*torch.randn(11, 1, 48))
    outputs, own = spans.score(votes, videos, spans.ladder(45), fps), [v[0, 3:] for v in votes]
    start, end, inside, contrast, level, *weights = own[:9]
    seen = set()
    for first, column in (outputs.logits[0, 3:] > -1e3).nonzero().tolist():
        frames = int(outputs.lengths[3 + first, column])
        span, seconds = slice(first, first + frames), frames / fps
        size, tens = np.log(seconds / 1.6 / (45 / fps) ** 0.5), np.log(seconds / 10)
        expected = (
            start[first]
            + end[span.stop - 1]
            + inside[span].sum() / fps
            + (contrast - contrast.mean())[span].sum()
            / (2 * fps * frames * (45.5 - frames) / 45) ** 0.5
            + (level - level.mean())[span].mean() * seconds**0.25
            + sum(
                w[first] * x for w, x in zip(weights, (size, size**2, tens, tens**2), strict=True)
            )
        )
        assert outputs.logits[0, 3 + first, column] == pytest.approx(float(expected), abs=1e-3)
        assert (first, frames) not in seen
        seen.add((first, frames))
    assert {(0, 45), (44, 1), (5, 32), (5, 34)} <= seen


def test_absent_rows_teach_match():
    """The streams say that both queries are there. The rows say that one is not."""
    (pair,), (other,) = make_pairs([30]), make_pairs([30], 1)
    pair.video["embedding"][10:20] = 0.7 * (pair.text["embedding"] + other.text["embedding"])
    model, pairs = make_model(noise=0), [pair, Pair(pair.video, other.text)]
    queries = Query(0, "", "", [(10, 20)]), Query(1, "", "", absent=True)
    inputs, optimizer = model.collate(pairs), torch.optim.Adam(model.parameters(), 0.01)
    examples = [Example(query, 30, 30, 1.0) for query in queries]
    targets = model.targets(inputs, examples, Scales(0.5, 1, 1 / 60))
    for _ in range(50):
        optimizer.zero_grad()
        sum(model.losses(inputs, targets, LossConfig()).values()).backward()
        optimizer.step()
    present, absent = predict(model, pairs)
    assert present.windows[0][:2] == [10, 20]
    assert present.match[0] > 0.5 > max(present.match[1:] + absent.match)


def ideal_outputs(head, targets):
    outputs = torch.zeros(len(targets["weight"]), len(head.initial_bias))
    own = {name: torch.from_numpy(values) for name, values in targets.items()}
    outputs[:, SCORE] = torch.where(own["weight"] > 0, 9, -9)
    if isinstance(head, CentreHead):
        outputs[:, head.WIDTH], outputs[:, head.OFFSET] = own["width"], own["offset"]
        return outputs
    rows, (start, end) = torch.arange(len(outputs)), own["window"].T
    outputs[:, head.START] = 9.0 * ((own["weight"] > 0) & (own["back"] == 0))
    outputs[:, head.END] = 9.0 * ((own["weight"] > 0) & (own["ahead"] == 0))
    outputs[:, head.START_SHIFT], outputs[:, head.END_SHIFT] = start - rows, end - rows - 1
    return outputs


@pytest.mark.parametrize("head", [CentreHead(), BoundaryHead()])
@given(
    fps=st.sampled_from([0.5, 1, 2, 5, 29.97]),
    duration=st.floats(8, 160),
    ends=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_targets_decode_back_to_their_window(head, fps, duration, ends):
    start = min(ends) * (duration - 1.5 / fps)
    window = start, min(max(start + 1.5 / fps, max(ends) * duration), duration)
    frames = clip_count(duration, fps)
    targets = losses.sample_targets(head, Query(0, "", "", [window]), frames, duration, fps)
    outputs, videos = ideal_outputs(head, targets), Segments.of([frames])
    (found,) = decode(head, outputs, videos, [duration], fps, ModelConfig(), 1)
    assert found.windows[0][:2] == pytest.approx(window, abs=0.011)


def test_boundary_scan_equals_a_softmax_for_each_frame():
    head, lengths = BoundaryHead(), [6, 9]
    torch.manual_seed(0)
    outputs = torch.randn(15, 8, dtype=torch.float64)
    targets = losses.collate_targets([head.targets([(1, 5)], n) for n in lengths], 15, 1, 1)
    ours = head.losses(outputs, targets, Segments.of(lengths))["extent"].tolist()
    for first, own in zip((0, 6), outputs.split(lengths), strict=True):
        for t in range(1, 5):
            starts = torch.stack(
                [own[s, head.START] + own[s : t + 1, head.LEFT].sum() for s in range(t + 1)]
            )
            ends = torch.stack(
                [own[e, head.END] + own[t : e + 1, head.RIGHT].sum() for e in range(t, len(own))]
            )
            expected = -starts.log_softmax(0)[1] - ends.log_softmax(0)[4 - t]
            assert ours[first + t] == pytest.approx(float(expected) / 4, rel=1e-5)


def test_centre_targets_follow_the_formula():
    targets = CentreHead().targets([(4, 16)], 20)  # centre 9.5, width 11, radius 2, sigma 0.6
    assert (targets["width"][9], targets["offset"][9]) == (11, 0.5)
    heat = 1 - targets["background"][6:10] ** 0.25
    assert heat == pytest.approx([0, np.exp(-4 / 0.72), np.exp(-1 / 0.72), 1], abs=1e-6)


def test_soft_nms_decays_by_overlap():
    kept = soft_nms(
        np.array([[[0, 10], [0, 5], [20, 30.0]]]), np.array([[0.9, 0.8, 0.6]]), 5, 0.5, 1.0
    )
    np.testing.assert_allclose(kept[0], [[0, 10, 0.9], [20, 30, 0.6], [0, 5, 0.8 * np.exp(-0.5)]])


def test_dropout_keeps_the_right_share_and_the_mean():
    torch.manual_seed(0)
    dropped = Dropout(0.3)(torch.ones(501, 999))
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.003)
    assert dropped.mean() == pytest.approx(1, abs=0.005)


def test_gradients_repeat_exactly_on_several_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(4)
    model = make_model().eval()
    batch = make_batch(model, [900, 2500, 40])

    def gradients():
        loss = sum(model.losses(*batch, LossConfig()).values())
        return torch.autograd.grad(loss, [*model.parameters()])

    first = gradients()
    for _ in range(4):
        torch.testing.assert_close(gradients(), first, rtol=0, atol=0)


def test_work_is_all_but_linear_in_a_videos_length():
    model = make_model()

    def bytes_allocated(frames):
        batch = make_batch(model, [frames])
        with profile(profile_memory=True) as profiler:
            sum(model.losses(*batch, LossConfig()).values()).backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    assert 3 < bytes_allocated(4000) / bytes_allocated(1000) < 5  # the ladder grows a little


def test_an_epoch_of_varied_lengths_compiles_whole_and_few_times():
    model, graphs = make_model(), []
    torch._dynamo.reset()
    step = torch.compile(
        VMRNet.losses, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(60):
        batch = make_batch(model, rng.lognormal(3, 0.3, 8).astype(int).tolist(), few_shapes=True)
        sized = (
            batch[0].videos.owner,
            batch[0].tokens,
            batch[0].chunks.offsets,
            batch[0].span_lengths,
        )
        shapes.add(tuple(map(len, sized)))
        assert sum(step(model, *batch, LossConfig()).values()).isfinite()
    assert len(graphs) <= 4
    assert len(shapes) <= 16

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import profile

from crossreel.core.inference.moment_predictor import MomentPredictor
from crossreel.core.media.video import clip_count
from crossreel.core.models.blocks import Dropout
from crossreel.core.models.moments import Pair, Widths
from crossreel.core.models.packing import Segments
from crossreel.core.models.vmrnet import losses
from crossreel.core.models.vmrnet.config import LossConfig, ModelConfig
from crossreel.core.models.vmrnet.decode import decode, soft_nms
from crossreel.core.models.vmrnet.heads import HEADS, SCORE, BoundaryHead, CentreHead
from crossreel.core.models.vmrnet.inputs import collate
from crossreel.core.models.vmrnet.model import VMRNet
from crossreel.core.types import Query

PAPER = {"head": "centre", "alignment": False, "motion": False, "gating": False}
VARIANTS = [
    {},
    PAPER,
    {"vtemo_layers": 0},
    {"vtemo_layers": 3, "prompt": "tokens"},
    PAPER | {"vtemo_layers": 2, "prompt": "none"},
    {"head": "centre"},
]


def make_model(**changes):
    torch.manual_seed(0)
    config = ModelConfig(width=16, vtemo_width=16, heads=2, context=32, **changes)
    model = VMRNet(config, Widths(12, 10, 8, bank=5))
    for parameter in model.parameters():  # some layers start at zero, which would hide faults
        parameter.data += 0.05 * torch.randn_like(parameter)
    return model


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
    targets = [
        losses.sample_targets(model.head, Query(0, "", "", [(n / 4, n / 2)]), n, n, 1.0)
        for n in lengths
    ]
    return inputs, losses.collate_targets(
        targets, len(inputs.videos.owner), 1 / len(lengths), 1 / sum(lengths)
    )


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_a_prediction_does_not_depend_on_its_batch(changes):
    predictor = MomentPredictor(make_model(**changes).eval(), 1.0, torch.device("cpu"))
    items = [(pair, float(len(pair))) for pair in make_pairs([20, 1, 75, 2, 20])]
    for item, together in zip(items, predictor.predict(items), strict=True):
        (alone,) = predictor.predict([item])
        np.testing.assert_allclose(alone.windows, together.windows, atol=0.011)
        np.testing.assert_allclose(alone.saliency, together.saliency, atol=1e-5)


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_every_parameter_gets_a_gradient_and_padding_changes_no_loss(changes):
    model = make_model(**changes, dropout=0, video_dropout=0, text_dropout=0)
    terms = model.losses(*make_batch(model, [20, 1, 75]), LossConfig())
    sum(terms.values()).backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())
    torch.testing.assert_close(
        terms, model.losses(*make_batch(model, [20, 1, 75], True), LossConfig())
    )


@pytest.mark.parametrize(
    ("prompt", "is_guided"), [("mean", True), ("tokens", True), ("none", False)]
)
def test_the_prompt_guides_vtemo_even_for_an_unpadded_query(prompt, is_guided):
    model, (pair,), (other,) = make_model(prompt=prompt).eval(), make_pairs([9]), make_pairs([9], 1)
    batches = [collate([Pair(pair.video, text)], model.config) for text in (pair.text, other.text)]
    first, second = (model.vtemo(inputs.frames["taps"].float(), inputs)[:9] for inputs in batches)
    assert torch.equal(first, second) != is_guided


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


@pytest.mark.parametrize("head", HEADS)
@given(
    fps=st.sampled_from([0.5, 1, 2, 5, 29.97]),
    duration=st.floats(8, 160),
    ends=st.tuples(st.floats(0, 1), st.floats(0, 1)),
)
def test_targets_decode_back_to_their_window(head, fps, duration, ends):
    start = min(ends) * (duration - 1.5 / fps)
    window = start, min(max(start + 1.5 / fps, max(ends) * duration), duration)
    frames = clip_count(duration, fps)
    targets = losses.sample_targets(HEADS[head], Query(0, "", "", [window]), frames, duration, fps)
    outputs, videos = ideal_outputs(HEADS[head], targets), Segments.of([frames])
    (found,) = decode(outputs, videos, [duration], fps, ModelConfig(head=head), 1)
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


def test_work_is_linear_in_a_videos_length():
    model = make_model()

    def bytes_allocated(frames):
        batch = make_batch(model, [frames])
        with profile(profile_memory=True) as profiler:
            sum(model.losses(*batch, LossConfig()).values()).backward()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())

    assert 3 < bytes_allocated(4000) / bytes_allocated(1000) < 4.5


def test_an_epoch_of_varied_lengths_compiles_whole_and_few_times():
    model, graphs = make_model(), []
    torch._dynamo.reset()
    step = torch.compile(
        VMRNet.losses, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(60):
        batch = make_batch(model, rng.lognormal(3, 0.3, 8).astype(int).tolist(), few_shapes=True)
        shapes.add((len(batch[0].videos.owner), len(batch[0].tokens), len(batch[0].chunks.offsets)))
        assert sum(step(model, *batch, LossConfig()).values()).isfinite()
    assert len(graphs) <= 4
    assert len(shapes) <= 16

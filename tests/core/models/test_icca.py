import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.baselines import icca as dense
from crossreel.core.models.icca import losses
from crossreel.core.models.icca.config import LossConfig, ModelConfig, Widths
from crossreel.core.models.icca.model import ICCA, collate
from crossreel.core.runtime.world import World
from crossreel.core.types import Share


def make_case(samples=30, **changes):
    torch.manual_seed(0)
    rng, everyone = np.random.default_rng(0), np.arange(samples)
    labels = rng.random((samples, 5)) < 0.3
    labels[everyone, everyone % 5] = True
    model = ICCA(
        ModelConfig(width=24, gcn_width=12, student_hidden=9, **changes), Widths(7, 6, 5, False)
    )
    features = (torch.from_numpy(rng.random((samples, width), np.float32)) for width in (7, 6))
    return model, collate(*features, labels, Share(everyone, everyone, [everyone]), 1)


@pytest.mark.parametrize("samples", [2, 30])
def test_factored_losses_and_gradients_equal_their_definitions(samples):
    model, batch = make_case(samples)
    ours, expected = (
        losses.teacher_losses(model, batch, LossConfig(), World()),
        dense.teacher_losses(model, batch, LossConfig()),
    )
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
    gradients = [
        torch.autograd.grad(sum(terms.values()), [*model.teacher.parameters()])
        for terms in (ours, expected)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["sea", "cla", "cal", "con", "mat"])
def test_each_loss_switches_off_alone(name):
    terms = losses.teacher_losses(*make_case(), LossConfig(**{name: 0}), World())
    assert [key for key, term in terms.items() if term == 0] == [name]


def test_cosine_of_embeddings_mixes_the_common_space_and_shared_labels():
    model, batch = make_case(label_share=0.75)
    student = model.student.eval()
    (image, image_logits), (text, text_logits) = (
        student.sides[m](own)
        for m, own in zip(("image", "text"), model.features(batch), strict=True)
    )
    both = image_logits.sigmoid()[:, None] * text_logits.sigmoid()
    series = (both + 0.7 * sum(both**power for power in (2, 4, 8, 16, 32))).sum(2)
    torch.testing.assert_close(series, -(1 - both).log().sum(2), rtol=0.05, atol=0)
    expected = 0.25 * F.normalize(image) @ F.normalize(text).T + 0.75 * series
    embedded = student.embed("image", batch.images)
    cosines = embedded @ student.embed("text", batch.texts).T
    torch.testing.assert_close(cosines, expected / (0.25 + 0.75 * 5 * 4.5))
    torch.testing.assert_close(student.probs_in(embedded), image_logits.sigmoid())


@pytest.mark.parametrize("phase", ["teacher", "student"])
def test_a_step_compiles_whole(phase):
    torch._dynamo.reset()
    step = torch.compile(getattr(losses, f"{phase}_losses"), fullgraph=True, backend="aot_eager")
    terms = step(*make_case(), *[LossConfig()] * (phase == "teacher"), World())
    assert sum(terms.values()).isfinite()

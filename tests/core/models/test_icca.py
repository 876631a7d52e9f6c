import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks.baselines import icca as dense
from crossreel.core.models.icca import losses
from crossreel.core.models.icca.config import LossConfig, ModelConfig, Widths
from crossreel.core.models.icca.model import ICCA, collate
from crossreel.core.models.icca.student import Student
from crossreel.core.runtime.compute.world import World
from crossreel.core.types import Share


def make_case(samples=30, aligned=False, unlabelled=0, **changes):
    torch.manual_seed(0)
    rng, everyone = np.random.default_rng(0), np.arange(samples)
    labels = rng.random((samples, 5)) < 0.3
    labels[everyone, everyone % 5] = True
    labels[samples - unlabelled :] = False
    widths = 7, 7 if aligned else 6
    config = ModelConfig(width=24, gcn_width=12, student_hidden=9, **changes)
    model = ICCA(config, Widths(*widths, 5, False, aligned))
    features = (torch.from_numpy(rng.random((samples, width), np.float32)) for width in widths)
    return model, collate(*features, labels, Share(everyone, everyone, [everyone]), 0)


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


def test_cosine_of_embeddings_mixes_both_spaces_and_shared_labels():
    model, batch = make_case(pair_share=0.2, label_share=0.75)
    student = model.student.eval()
    (seen, image, image_logits), (read, text, text_logits) = (
        student.parts(student.sides[m](own), None)
        for m, own in zip(("image", "text"), model.features(batch), strict=True)
    )
    both = image_logits.sigmoid()[:, None] * text_logits.sigmoid()
    series = (both + 0.7 * sum(both**power for power in (2, 4, 8, 16, 32))).sum(2)
    torch.testing.assert_close(series, -(1 - both).log().sum(2), rtol=0.05, atol=0)
    expected = 0.25 * F.normalize(image) @ F.normalize(text).T + 0.75 * series
    expected = 0.2 * F.normalize(seen) @ F.normalize(read).T + 0.8 * expected
    embedded = student.embed("image", batch.images)
    cosines = embedded @ student.embed("text", batch.texts).T
    torch.testing.assert_close(cosines, expected / (0.2 + 0.8 * (0.25 + 0.75 * 5 * 4.5)))
    torch.testing.assert_close(student.probs_in(embedded), image_logits.sigmoid())


@pytest.mark.parametrize("phase", ["teacher", "student"])
def test_a_step_compiles_whole(phase):
    torch._dynamo.reset()
    step = torch.compile(getattr(losses, f"{phase}_losses"), fullgraph=True, backend="aot_eager")
    terms = step(*make_case(), *[LossConfig()] * (phase == "teacher"), World())
    assert sum(terms.values()).isfinite()


def test_the_pair_loss_is_the_usual_contrastive_one_on_the_features_own_cosine_at_first():
    model, batch = make_case(aligned=True)
    logits = 20 * F.normalize(batch.images) @ F.normalize(batch.texts).T
    expected = sum(F.cross_entropy(own, torch.arange(30)) for own in (logits, logits.T))
    torch.testing.assert_close(losses.student_losses(model, batch, World())["pairs"], expected)


@pytest.mark.parametrize("aligned", [False, True])
def test_gradients_reach_the_features_even_where_they_are_zero(aligned):
    model, batch = make_case(aligned=aligned)
    batch.images[0, 0] = 0
    features = batch.images.requires_grad_(), batch.texts.requires_grad_()
    loss = sum(losses.student_losses(model, batch, World()).values())
    assert all(own.isfinite().all() and own.any() for own in torch.autograd.grad(loss, features))


def test_samples_with_no_label_teach_the_teacher_nothing():
    model, batch = make_case(unlabelled=4)
    terms = losses.teacher_losses(model, batch, LossConfig(), World())
    batch.images[-4:], batch.texts[-4:] = 5, -3
    torch.testing.assert_close(losses.teacher_losses(model, batch, LossConfig(), World()), terms)


def test_with_every_label_set_known_the_score_is_the_chance_of_sharing_a_label():
    sets = torch.cartesian_prod(*[torch.arange(2.0)] * 3)[1:]
    config = ModelConfig(student_hidden=0, pair_share=0, teacher=False)
    student = Student(config, Widths(4, 4, 3, False, label_sets=7)).eval()
    student.label_sets[:], features = sets, torch.randn(6, 4)
    image, text = (
        student.sides[m](student.standardise[m](features)).sigmoid() for m in ("image", "text")
    )
    both, embedded = image[:, None] * text, student.embed("image", features)
    given_a_label = (1 - (1 - both).prod(2)) / (1 - (1 - text).prod(1))
    cosines = embedded @ student.embed("text", features).T
    torch.testing.assert_close(cosines * (0.03 + 7**0.5), given_a_label + 0.01 * both.sum(2))
    torch.testing.assert_close(student.probs_in(embedded), image)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from crossreel import UserError
from crossreel.core.backbones.towers import FrameStates
from crossreel.core.backbones.tuning import TuneConfig, TunedBackbone, export_backbone
from crossreel.core.media import images
from tests.core.backbones.tiny_models import TEXTS, embeddings, encoder, noise

JPEGS = [noise(seed=0), noise(seed=1)]
METHODS = pytest.mark.parametrize("method", ["lora", "full"])


def outputs(tuned, source):
    frames = [tuned.encode_frames(source.pixels(JPEGS))] if source.has_image_tower else []
    texts = [tuned.encode_texts(source.tokenize(TEXTS))] if source.has_text_tower else []
    return [own.embedding for own in frames + texts]


def inferred(source):
    frames = [next(source.encode_videos([JPEGS]))["embedding"]] if source.has_image_tower else []
    return frames + ([embeddings(source)] if source.has_text_tower else [])


def gradients(tuned, embedded):
    trained = [own for own in tuned.parameters() if own.requires_grad]
    return torch.autograd.grad(sum(own[:, 0].sum() for own in embedded), trained)


def assert_close(ours, theirs):
    for own, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, their, atol=1e-3)


@METHODS
@pytest.mark.parametrize("family", ["clip", "siglip", "chinese_clip", "vit", "sentence"])
def test_tuned_weights_are_trained_used_and_exported(folder_of, tmp_path, family, method):
    source = encoder(folder_of(family))
    tuned, frozen = TunedBackbone(source, TuneConfig(method, 2, rank=2)).train(), inferred(source)
    assert_close([own.detach() for own in outputs(tuned, source)], frozen)
    weights = tuned.tuned_weights()
    assert all(("lora_" in name) == (method == "lora") for name in weights)
    assert {n for n in range(4) for name in weights if f".{n}." in name and "proj" not in name} == {
        2,
        3,
    }

    for weight, gradient in zip(
        weights.values(), gradients(tuned, outputs(tuned, source)), strict=True
    ):
        weight += (0.1 if method == "lora" else 0.02) * gradient.sign()
    expected = [own.detach() for own in outputs(tuned, source)]
    assert all(
        abs(new.numpy() - old).max() > 2e-3 for new, old in zip(expected, frozen, strict=True)
    )

    key = source.key()
    source.tune(weights, "checksum")
    assert_close(inferred(source), expected)
    export_backbone(source, tmp_path / "out")
    assert_close(inferred(encoder(tmp_path / "out")), expected)
    assert source.key() != key
    assert_close(inferred(encoder(folder_of(family))), frozen)


@METHODS
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_cached_states_and_checkpointing_change_no_gradient(folder_of, family, method):
    source = encoder(folder_of(family))
    plain, lean = (TunedBackbone(source, TuneConfig(method, 2), checkpointing=c) for c in (0, 1))
    for weight in plain.tuned_weights().values():
        weight += 0.01 * torch.randn_like(weight)
    lean.load_state_dict(plain.state_dict())
    assert lean.splits == {"vision": 2, "text": 2}

    tokens = source.tokenize(TEXTS)
    rows = [lean.frozen_frames(source.pixels([jpeg])) for jpeg in JPEGS]
    cached = (
        FrameStates(*map(torch.cat, zip(*rows, strict=True))),
        tokens,
        lean.frozen_texts(tokens),
    )

    def run(tuned, *inputs):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            features = tuned(*inputs)
        return features, gradients(tuned, [own.embedding for own in features]), len(kept)

    *expected, kept_by_plain = run(plain, source.pixels(JPEGS), tokens)
    *actual, kept_by_lean = run(lean, *cached)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert actual[0][0].taps.shape[1] == 3 and kept_by_lean < kept_by_plain / 2


def test_transformers_alone_reads_an_export_as_it_was_tuned(folder_of, tmp_path):
    source = encoder(folder_of("clip"))
    source.tune({"vision.tower.encoder.layers.3.mlp.fc1.weight": torch.randn(32, 16)}, "checksum")
    export_backbone(source, tmp_path)
    processor = AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    inputs = processor([images.from_jpeg(jpeg) for jpeg in JPEGS], return_tensors="pt")
    pooled = transformers.AutoModel.from_pretrained(tmp_path).get_image_features(**inputs)
    assert_close([F.normalize(pooled.pooler_output.detach())], inferred(source)[:1])
    with pytest.raises(UserError, match="never overwritten"):
        export_backbone(source, tmp_path)


def test_weights_of_another_backbone_are_refused(folder_of):
    source = encoder(folder_of("clip"))
    source.tune({"text.tower.encoder.layers.9.mlp.fc1.weight": torch.ones(32, 16)}, "checksum")
    with pytest.raises(UserError, match="does not fit this backbone"):
        embeddings(source)

import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import crossreel
from crossreel import UserError
from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.media import images
from crossreel.core.runtime.world import World


def encoder(folder, **options):
    return Encoder(str(folder), FeatureConfig(precision="fp32", **options), torch.device("cpu"))


@pytest.fixture(scope="module", params=["clip", "siglip", "resnet"])
def family(request, sources, tmp_path_factory):
    folder = shutil.copytree(sources / "backbone", tmp_path_factory.mktemp("family") / "model")
    tower = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_hidden_layers": 4,
    }
    if request.param == "siglip":
        vision, text = (
            tower | {"image_size": 32, "patch_size": 8},
            tower | {"max_position_embeddings": 12},
        )
        transformers.SiglipModel(
            transformers.SiglipConfig(text_config=text, vision_config=vision)
        ).save_pretrained(folder)
        processor = (
            '{"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}}'
        )
        (folder / "preprocessor_config.json").write_text(processor)
    elif request.param == "resnet":
        transformers.ResNetModel(
            transformers.ResNetConfig(hidden_sizes=[8], depths=[1])
        ).save_pretrained(folder)
        processor = (
            '{"image_processor_type": "ConvNextImageProcessor", "size": 32, "crop_pct": 0.875}'
        )
        (folder / "preprocessor_config.json").write_text(processor)
    return encoder(folder)


@pytest.mark.parametrize("shape", [(45, 80), (71, 40), (20, 21)])
def test_frames_match_the_models_own_pipeline(family, shape):
    jpeg = images.to_jpeg(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    )
    inputs, model = (
        family.backbone.processor(images.from_jpeg(jpeg), return_tensors="pt"),
        family.backbone.load_model(),
    )
    expected = getattr(model, "get_image_features", model)(**inputs).pooler_output.flatten()
    ours = next(family.encode_videos([[jpeg]]))
    np.testing.assert_allclose(ours["embedding"][0], expected / expected.norm(), atol=1e-3)
    assert ours["taps"].shape[1] == 3 * family.backbone.has_text_tower


def test_texts_match_the_models_own_pipeline(family):
    if not family.backbone.has_text_tower:
        with pytest.raises(UserError, match="encodes no text"):
            next(family.encode_texts(["red"]))
        return
    model, tokenizer = family.backbone.load_model(), family.backbone.tokenizer
    ids = tokenizer(["red ball"], padding="max_length", max_length=12, return_tensors="pt")[
        "input_ids"
    ]
    expected = model.get_text_features(input_ids=ids).pooler_output[0]
    (short, short_cut), (long, long_cut) = family.encode_texts(["Red ball", "ball " * 99])
    np.testing.assert_allclose(short["embedding"], expected / expected.norm(), atol=1e-3)
    assert (len(short["tokens"]), short_cut, len(long["tokens"]) <= 32, long_cut) == (
        3,
        False,
        True,
        True,
    )


def test_the_pass_resumes_is_shared_and_is_never_stale(sources, tmp_path):
    backbone = shutil.copytree(sources / "backbone", tmp_path / "backbone")

    def fill(data="vmrnet", kind="moments", **options):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/*.tar")}
        cache = FeatureCache(encoder(backbone, **options), tmp_path / "cache", World())
        shards = cache.videos(Dataset(sources / data, kind).shards).shards
        return sum(before.get(shard) != shard.stat().st_mtime_ns for shard in shards)

    assert fill() == 15
    next(tmp_path.glob("cache/*/*.json")).unlink()  # as an interruption leaves it
    assert fill() == 1
    assert fill("dual_encoding", "captions") == 0  # the same frames, prepared for another model
    assert fill(taps=[4]) == 15
    processor = backbone / "preprocessor_config.json"
    processor.write_text(processor.read_text().replace("{", '{"image_mean": [0.1, 0.1, 0.1], ', 1))
    assert fill() == 15
    weights = backbone / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert fill() == 15


def test_videos_are_not_encoded_again_when_prepared_in_other_shards(sources, tmp_path, monkeypatch):
    val = sources / "val.jsonl"
    crossreel.prepare_captions(videos=sources / "videos", train=val, out=tmp_path / "data", fps=1)
    cache = FeatureCache(encoder(sources / "backbone"), tmp_path / "cache", World())
    first = cache.videos(Dataset(sources / "vmrnet", "moments").shards)
    monkeypatch.delattr(Encoder, "pixels")
    second = cache.videos(Dataset(tmp_path / "data", "captions").shards)
    assert set(first.shards).isdisjoint(second.shards)
    np.testing.assert_equal(first.read_arrays(["val001.mp4"]), second.read_arrays(["val001.mp4"]))


def test_a_backbone_that_cannot_load_gets_one_message(sources, tmp_path):
    with pytest.raises(UserError, match="no such folder"):
        encoder(tmp_path / "absent")
    folder = shutil.copytree(sources / "backbone", tmp_path / "backbone")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="Cannot load the backbone"):
        next(encoder(folder).encode_texts(["red"]))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled weights are never opened"):
        encoder(folder)

import shutil

import numpy as np
import pytest

import crossreel
from crossreel import UserError
from crossreel.core.backbones.encoder import Encoder
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.runtime.world import World
from tests.core.backbones.tiny_models import encoder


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

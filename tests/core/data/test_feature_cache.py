import shutil

import numpy as np
import pytest
import torch

import crossreel
from crossreel.core.backbones.encoder import Encoder, FeatureConfig
from crossreel.core.data.dataset import Dataset
from crossreel.core.data.feature_cache import FeatureCache
from crossreel.core.runtime.compute.world import World
from crossreel.trainers.engine.deepspeed_engine import Engine
from tests.helpers import assert_same_weights


@pytest.fixture
def fill(sources, tmp_path, monkeypatch):
    """Runs the pass, and gives its features and the number of videos that it encoded."""
    monkeypatch.setenv("CROSSREEL_CACHE", str(tmp_path / "cache"))
    backbone = shutil.copytree(sources / "backbone", tmp_path / "backbone")

    def run(data=sources / "vmrnet", kind="moments", folder=tmp_path / "cache/features", **options):
        encoder = Encoder(
            str(backbone), FeatureConfig(precision="fp32", **options), torch.device("cpu")
        )
        encode, made = encoder.encode_videos, []
        encoder.encode_videos = lambda videos: (made.append(v) or v for v in encode(videos))
        return FeatureCache(encoder, folder, World()).videos(Dataset(data, kind).shards), len(made)

    return run


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.tar"))


def test_the_pass_resumes_is_shared_and_is_never_stale(fill, sources, tmp_path):
    assert fill()[1] == 15
    next(tmp_path.glob("cache/features/*/*.json")).unlink()  # as an interruption leaves it
    assert fill()[1] == 3
    assert fill(sources / "dual_encoding", "captions")[1] == 0  # the same frames, for another model
    assert fill(folder=tmp_path / "shared")[1] == 0  # as when a run grows to a second node
    assert fill(taps=[4])[1] == 15
    processor = tmp_path / "backbone" / "preprocessor_config.json"
    processor.write_text(processor.read_text().replace("{", '{"image_mean": [0.1, 0.1, 0.1], ', 1))
    assert fill()[1] == 15
    weights = tmp_path / "backbone" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert fill()[1] == 15


def test_the_cache_grows_by_what_is_new_up_to_a_limit(fill, sources, tmp_path, monkeypatch):
    crossreel.prepare_moments(
        videos=sources / "videos", train=sources / "train.jsonl", out=tmp_path / "some", fps=1
    )
    first, size = fill(tmp_path / "some")[0], stored_bytes(tmp_path / "cache")
    second, encoded = fill()
    assert encoded == 5 and stored_bytes(tmp_path / "cache") < 1.7 * size
    np.testing.assert_equal(*(own.read_arrays(["train001.mp4"]) for own in (first, second)))
    monkeypatch.setenv("CROSSREEL_CACHE_GIGABYTES", "0")
    newest = fill(taps=[4])[0]
    assert set(tmp_path.glob("cache/features/*/*.tar")) == set(newest.stored.shards.shards)


@pytest.mark.parametrize("harm", ["deleted", "zeroed"])
def test_a_run_outlives_its_cache(tiny, trained, tmp_path, monkeypatch, harm):
    whole, step, calls = trained("vmrnet", epochs=4), Engine.step, []

    def harm_then_step(*given):
        calls.append(None)
        if len(calls) == 2:
            for file in tmp_path.glob("cache/*/*.tar"):
                file.unlink() if harm == "deleted" else file.write_bytes(bytes(file.stat().st_size))
        return step(*given)

    monkeypatch.setattr(Engine, "step", harm_then_step)
    options = tiny("vmrnet", tmp_path / "run", epochs=4, features__cache=tmp_path / "cache")
    crossreel.train("vmrnet", **options)
    assert_same_weights(tmp_path / "run", whole)

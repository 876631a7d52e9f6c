import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from crossreel import UserError
from crossreel.core.data.batch_plan import BatchPlan
from crossreel.core.runtime import storage
from crossreel.core.shards import Sample, ShardSet, array_sample, write_shard
from crossreel.core.shards.local_cache import LocalCache

fields = st.dictionaries(
    st.from_regex(r"[a-z0-9][a-z0-9.]{0,12}", fullmatch=True), st.binary(max_size=1100)
)


@given(st.dictionaries(st.text(max_size=200), fields, max_size=5))
def test_any_ids_and_bytes_round_trip(tmp_path_factory, samples):
    shard = tmp_path_factory.mktemp("shards") / "0.tar"
    write_shard(shard, [Sample(*item) for item in samples.items()])
    stored = ShardSet([shard])
    assert {
        id_: {k: bytes(v) for k, v in stored.read(id_).items()} for id_ in stored.entries
    } == samples


@given(
    arrays.arrays(st.sampled_from(["f2", "f4", "u1"]), arrays.array_shapes(min_side=0, max_dims=3))
)
def test_arrays_round_trip(tmp_path_factory, array):
    shard = tmp_path_factory.mktemp("shards") / "0.tar"
    write_shard(shard, [array_sample("a.b", {"x": array.T})])
    np.testing.assert_array_equal(
        ShardSet([shard]).read_arrays(["a.b"])[0]["x"], array.T, strict=True
    )


def test_webdataset_reads_prepared_shards(sources):
    paths = sorted((sources / "vmrnet" / "frames").glob("*.tar"))
    samples = list(webdataset.WebDataset([*map(str, paths)], shardshuffle=False).decode("pil"))
    assert [sample["json"]["id"] for sample in samples] == list(ShardSet(paths).entries)
    assert len({sample["__key__"] for sample in samples}) == 15
    assert samples[0][f"{samples[0]['json']['frames'] - 1:06d}.jpg"].size == (32, 32)


def test_damage_is_named(tmp_path):
    shard = tmp_path / "0.tar"
    write_shard(shard, [Sample(id_, {"bin": bytes(512)}) for id_ in "ab"])
    whole = shard.read_bytes()
    shard.write_bytes(whole[:1024])  # at a member's end, where tar itself sees nothing wrong
    with pytest.raises(UserError, match=r"0\.tar is truncated"):
        ShardSet([shard])
    shard.write_bytes(whole[:1600] + b"x" + whole[1601:])
    with pytest.raises(UserError, match="'b' fails its checksum"):
        ShardSet([shard]).read("b")
    index = shard.with_suffix(".json")
    index.write_text(index.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="Upgrade"):
        ShardSet([shard])


def test_local_cache_stays_within_its_size(tmp_path):
    cache = LocalCache(64e-6, tmp_path)
    for number in range(400):
        content = number.to_bytes(500)
        cache.put(storage.digest(content), content)
        assert cache.get(storage.digest(content)) == content
    assert 32_000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 64_000


@given(
    st.lists(st.integers(1, 500), min_size=1, max_size=60),
    st.integers(1, 20),
    st.integers(1, 5),
    st.integers(1, 3),
)
def test_every_sample_once_an_epoch_on_any_workers(costs, batch_size, workers, passes):
    plan = BatchPlan(np.array(costs), batch_size, seed=1)
    second_epoch, seen = range(plan.steps_per_epoch, 2 * plan.steps_per_epoch), []
    by_rank = [plan.shares(second_epoch, rank, workers, passes) for rank in range(workers)]
    for (alone,), *step in zip(plan.shares(second_epoch), *by_rank, strict=True):
        parts = [share.batch[share.positions] for shares in step for share in shares]
        assert sorted(np.concatenate(parts)) == sorted(alone.batch)
        loads = [plan.costs[part].sum() for part in parts]
        assert max(loads) - min(loads) <= max(costs)
        seen += alone.batch.tolist()
    assert sorted(seen) == list(range(len(costs)))

import threading
import time
import uuid

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from crossreel import UserError
from crossreel.core.data.batch_plan import BatchPlan
from crossreel.core.runtime import storage
from crossreel.core.shards import Sample, ShardSet, array_sample, write_shard, write_shards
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


@pytest.fixture
def store(monkeypatch):
    """An object store that takes 30 ms to answer a read, and notes how many are under way."""
    read_range, waiting = storage.read_range, set()

    def slowly(*arguments):
        waiting.add(threading.get_ident())
        at_once.append(len(waiting))
        time.sleep(0.03)
        waiting.remove(threading.get_ident())
        return read_range(*arguments)

    at_once, folder = [], storage.locate(f"memory://{uuid.uuid4().hex}")
    monkeypatch.setattr(storage, "read_range", slowly)
    samples = (array_sample(str(n), {"x": np.full(2000, n)}) for n in range(1200))
    yield write_shards(folder, samples, per_shard=200).shards, at_once
    storage.remove(folder)


def test_a_pass_over_an_object_store_reads_neighbours_together_and_ahead(store, tmp_path):
    shards, at_once = store
    stored = ShardSet(shards, LocalCache(0, tmp_path))
    values = [sample["x.npy"][-8:].cast("q")[0] for sample in stored.read_ahead([*stored.entries])]
    assert values == list(range(1200))
    assert len(at_once) == 12 and max(at_once) > 1


@pytest.mark.parametrize("gigabytes", [0, 1])
def test_a_shuffled_epoch_fetches_each_span_once_if_it_can_be_kept(store, tmp_path, gigabytes):
    shards, at_once = store
    stored = ShardSet(shards, LocalCache(gigabytes, tmp_path))
    batches = np.random.default_rng(0).permutation(1200).reshape(12, 100)
    for batch in [*batches, [7, 3, 7]]:
        arrays = stored.read_arrays([*map(str, batch)])
        assert [sample["x"][0] for sample in arrays] == list(batch)
    assert len(at_once) == 12 if gigabytes else len(at_once) <= 12 * 12 + 1


def test_damage_in_an_object_store_is_named_and_spares_its_neighbours(store, tmp_path):
    shards, _ = store
    whole = shards[0].read_bytes()
    shards[0].write_bytes(whole[:1000] + b"x" + whole[1001:])
    stored = ShardSet(shards, LocalCache(1, tmp_path))
    assert stored.read_arrays(["1"])[0]["x"][0] == 1
    with pytest.raises(UserError, match="'0' fails its checksum"):
        stored.read("0")
    shards[0].write_bytes(whole)
    assert stored.read_arrays(["0"])[0]["x"].sum() == 0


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

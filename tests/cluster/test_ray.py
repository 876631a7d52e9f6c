"""On a real cluster of two hosts. The tests share it, and the last ones take a node away."""

import json
import re
import shutil
import signal
from itertools import groupby, product

import pytest

import crossreel
from crossreel.core.data.dataset import Dataset
from tests.cluster.processes import Cluster, finish, kill_tree
from tests.helpers import (
    assert_same_weights,
    flags,
    has_checkpoint,
    last_checkpoint,
    logged,
    wait_until,
)

LONG = {"epochs": 12, "checkpoint__every_steps": 3}


@pytest.fixture(scope="module")
def cluster(private_cache):
    started = Cluster()
    try:
        started.add_node()
        yield started
    finally:
        started.close()


def train(cluster, kind, options):
    return cluster.start("python", f"trainers/{kind}.py", *flags(options))


def test_two_nodes_match_one_worker(cluster, tiny, trained, tmp_path):
    cases = [("vmrnet", zero, 2) for zero in (0, 2)]
    cases += [(kind, zero, 1) for kind, zero in product(("icca", "dual_encoding"), (0, 3))]
    runs = []
    for kind, zero, passes in cases:
        engine = {"engine__zero": zero, "engine__accumulation": passes}
        engine["engine__compile"] = (kind, zero) == ("dual_encoding", 0)
        runs.append((kind, tiny(kind, tmp_path / f"{kind}-{zero}", **engine), False))
    lora = {"tune": "lora", "tune_layers": 2, "optimizer__backbone_lr": 1e-3, "epochs": 1}
    tuned = [
        ("dual_encoding", lora, {"engine__zero": 0, "engine__pass_size": 5}),
        ("vmrnet", lora | {"tune": "full"}, {"engine__zero": 1}),
        ("icca", lora, {"engine__zero": 2}),
        ("vmrnet", lora, {"engine__zero": 3, "engine__pass_size": 60}),
    ]
    for number, (kind, how, engine) in enumerate(tuned):
        runs.append((kind, tiny(kind, tmp_path / f"tuned-{number}", **how, **engine), False))
    # These were saved by one worker after the first epoch, and go on with two.
    constant = {"optimizer__schedule": "constant"}
    resumed = [tmp_path / f"resumed-{zero}" for zero in (0, 1, 3)]
    for zero, run in zip((0, 1, 3), resumed, strict=True):
        shutil.copytree(trained("vmrnet", epochs=1, **constant), run)
        runs.append(("vmrnet", tiny("vmrnet", run, engine__zero=zero, **constant), True))
    resumed_tuning, longer = tmp_path / "resumed-tuning", lora | constant | {"epochs": 2}
    shutil.copytree(trained("dual_encoding", **lora, **constant), resumed_tuning)
    runs.append(
        ("dual_encoding", tiny("dual_encoding", resumed_tuning, engine__zero=2, **longer), True)
    )
    # And these the other way round.
    handed_over = [tmp_path / f"handed-{zero}" for zero in (2, 3)]
    for zero, run in zip((2, 3), handed_over, strict=True):
        runs.append(("vmrnet", tiny("vmrnet", run, epochs=1, engine__zero=zero, **constant), False))

    output = cluster.run("python", "-m", "tests.cluster.many_runs", json.dumps(runs, default=str))

    assert "workers, nodes, and whether it compiled: (2, 2, True)" in output
    for kind, options, _ in runs[: len(cases)]:
        assert_same_weights(options["run"], trained(kind))
        results = [
            json.loads((run / "results.json").read_text())
            for run in (options["run"], trained(kind))
        ]
        assert results[0]["val"] == pytest.approx(results[1]["val"], abs=0.02)
        assert sum(row["samples"] for row in logged(options["run"])) == 80 * (1 + (kind == "icca"))
    for number, (kind, how, _) in enumerate(tuned):
        assert_same_weights(tmp_path / f"tuned-{number}", trained(kind, **how))
    assert_same_weights(resumed_tuning, trained("dual_encoding", **longer))
    for run in handed_over:
        crossreel.train("vmrnet", run=run, resume=True, epochs=2, engine={"zero": 0})
    for run in resumed + handed_over:
        assert_same_weights(run, trained("vmrnet", **constant))


def test_a_model_from_outside_trains_as_a_job_from_an_uploaded_folder(cluster, sources):
    options = {"data": sources / "vmrnet", "backbone": sources / "backbone", "run": "runs/relative"}
    options |= {"workers": 2, "epochs": 1, "model.width": 16, "model.heads": 2}
    cluster.submit("--working-dir", ".", "--", "python", "examples/moment_detr.py", *flags(options))
    run = cluster.home / "crossreel/runs/relative"  # since the uploaded folder is temporary
    assert "test" in json.loads((run / "results.json").read_text())
    assert logged(run)[0]["workers"] == 2


def test_prepare_on_the_cluster_writes_the_same_shards(cluster, sources, tmp_path):
    splits = {split: sources / f"{split}.jsonl" for split in ("train", "val", "test")}
    options = {"videos": sources / "videos", "out": tmp_path / "data", "fps": 1, **splits}
    cluster.submit("--", "crossreel", "prepare", "moments", *flags(options))
    ours, local = (Dataset(folder, "moments") for folder in (tmp_path / "data", sources / "vmrnet"))
    assert ours.fingerprint() == local.fingerprint()


def test_index_on_the_cluster_gives_the_same_hits(cluster, sources, tmp_path):
    videos, backbone = sources / "videos", sources / "backbone"
    options = {"out": tmp_path / "spread", "backbone": backbone}
    cluster.submit("--", "crossreel", "index", str(videos), *flags(options))
    crossreel.index(videos, out=tmp_path / "here", backbone=backbone)
    ours, local = (crossreel.search(tmp_path / name, "red ball") for name in ("spread", "here"))
    assert [(hit.video, hit.start) for hit in ours] == [(hit.video, hit.start) for hit in local]


def test_doctor_checks_storage_and_a_collective_and_misses_a_node(cluster, tmp_path):
    asked_for = "{provider: {type: local}, available_node_types: {worker: {min_workers: 2}}}"
    (cluster.home / "ray_bootstrap_config.yaml").write_text(asked_for)
    output = cluster.run("crossreel", "doctor", "--storage", tmp_path, status=1)
    assert "2 workers on 2 node(s)" in output and "on node2" in output
    assert "2 of 3 have joined" in output
    assert output.count("is shared and writable") == 2
    assert not list(tmp_path.iterdir())


def test_killed_worker_then_killed_driver_then_sigterm(cluster, tiny, trained, tmp_path):
    run = tmp_path / "run"
    options = tiny("vmrnet", run, workers=2, cluster__min_workers=2, **LONG)
    driver = train(cluster, "vmrnet", options)
    step = wait_until(lambda: has_checkpoint(run), process=driver)
    cluster.workers(cluster.nodes[1])[0].kill()
    step = wait_until(lambda: has_checkpoint(run, step + 6), process=driver)
    driver.kill()
    assert "Resuming from step" in finish(driver, -signal.SIGKILL)
    wait_until(lambda: not any(cluster.workers(node) for node in cluster.nodes))

    step, driver = has_checkpoint(run), train(cluster, "vmrnet", options)
    wait_until(lambda: has_checkpoint(run, step), process=driver)
    driver.terminate()
    output = finish(driver, 130)
    assert f"Stopped at step {last_checkpoint(run).position.step}." in output
    crossreel.train("vmrnet", run=run, resume=True, workers=1)
    assert_same_weights(run, trained("vmrnet", **LONG))


def test_damage_on_one_worker_ends_the_run_without_a_retry(cluster, tiny, sources, tmp_path):
    data = shutil.copytree(sources / "vmrnet", tmp_path / "data")
    shard = data / "frames" / "000005.tar"
    content = bytearray(shard.read_bytes())
    content[2000] ^= 1
    shard.write_bytes(content)
    options = tiny("vmrnet", tmp_path / "run", data=data, workers=2, stream=True)
    output = finish(train(cluster, "vmrnet", options), status=2)
    assert f"{shard} is damaged" in output
    assert "Traceback" not in output


def test_run_shrinks_when_a_link_is_cut_and_grows_when_one_joins(cluster, tiny, trained, tmp_path):
    run, constant = tmp_path / "run", {"optimizer__schedule": "constant"}
    endless = {"epochs": 9999, "checkpoint__every_steps": 4, "checkpoint__keep": 9999}
    endless["cluster__silence_seconds"] = 5
    driver = train(cluster, "vmrnet", tiny("vmrnet", run, workers=2, **endless, **constant))

    def workers_logged():
        counts = re.findall(r'"workers": (\d)', (run / "metrics.jsonl").read_text())
        return "".join(count for count, _ in groupby(counts))

    wait_until(lambda: has_checkpoint(run), process=driver)
    cluster.network.cut(cluster.network.hosts[1])
    wait_until(lambda: workers_logged() == "21" and has_checkpoint(run, 48), process=driver)
    kill_tree(cluster.nodes.pop())
    cluster.add_node()
    wait_until(lambda: workers_logged() == "212", process=driver)
    driver.terminate()
    before, _, after = finish(driver, 130).rpartition("Starting 1 CPU worker")
    assert re.search("A worker was lost.*(lost contact|node)", before)
    assert "A worker was lost" not in after
    for checkpoint in sorted((run / "checkpoints").glob("step-*")):
        if int(checkpoint.stem[5:]) > 48:
            checkpoint.unlink()
    assert_same_weights(run, trained("vmrnet", epochs=12, **constant))


def test_storage_that_a_node_does_not_share_is_refused(cluster, tiny, tmp_path):
    cluster.add_node(f"mount -t tmpfs none {tmp_path}")
    everywhere = len(cluster.nodes)
    options = tiny("vmrnet", tmp_path / "run", workers=everywhere, cluster__min_workers=everywhere)
    output = finish(train(cluster, "vmrnet", options), status=2)
    assert "does not share" in output
    assert "s3://" in output

"""Seeds side by side, a sweep, and the report of two workers on an object store."""

import json
import re
import subprocess
import sys

from tests.cluster.processes import finish, free_port
from tests.cluster.test_object_store import server  # noqa: F401
from tests.helpers import BIN, ROOT, check_report, flags, last_checkpoint, logged

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
PROGRAM = """
import json, os, signal, sys, threading, time
from pathlib import Path
from crossreel.cluster import environment
environment.keep_private_cluster_on_loopback()
from crossreel.cluster.on_ray import ray_session
from crossreel.core.runtime.errors import Stopped
import ray
{docs}
folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
del options["run"]

def press_ctrl_c_once_both_train():
    while sum(bool(log.stat().st_size) for log in folder.glob("seeds/*/metrics.jsonl")) < 2:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGINT)

ray_session.usable_cores = lambda: 2
with ray_session.connected():
    sweep(folder / "sweep", 2, {{"cpu": 1}}, **options)
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    threading.Thread(target=press_ctrl_c_once_both_train, daemon=True).start()
    try:
        crossreel.train("vmrnet", run=folder / "seeds", seeds=[0, 1], **options | {{"epochs": 999}})
    except Stopped as stop:
        print(stop)
"""


def test_the_documented_sweep_and_seeds_side_by_side(tiny, tmp_path):
    docs = re.search(r"```python\n(import.*?)```", (ROOT / "docs/experiments.md").read_text(), re.S)
    options = json.dumps(tiny("vmrnet", ""), default=str)
    program = [sys.executable, "-c", PROGRAM.format(docs=docs[1]), tmp_path, options]
    assert f"--run {tmp_path / 'seeds'} --resume" in finish(subprocess.Popen(program, **PIPES))
    trials = [logged(run) for run in (tmp_path / "sweep").iterdir()]
    assert len({rows[0]["lr"] for rows in trials}) == 2 and max(map(len, trials)) == 2
    for seed in (0, 1):
        run = tmp_path / "seeds" / f"seed-{seed}"
        assert last_checkpoint(run).position.step >= logged(run)[-1]["step"]
        assert "status stopped" in (run / "report.html").read_text()


def test_the_report_of_two_workers_on_an_object_store(server, tiny, tmp_path, page):  # noqa: F811
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}", "--no-python", "--", BIN / "crossreel"]
    options = flags(tiny("dual_encoding", "s3://bucket/run", epochs=3))
    environment = server.env | {"CUDA_VISIBLE_DEVICES": ""}
    finish(
        subprocess.Popen([*torchrun, "train", "dual_encoding", *options], env=environment, **PIPES)
    )
    server.files.get("bucket/run", str(tmp_path / "run"), recursive=True)
    check_report(page, tmp_path / "run" / "report.html", "Finished")
    assert page.locator(".card img").count() and logged(tmp_path / "run")[0]["workers"] == 2
    assert not list((tmp_path / "run").glob(".lock*"))

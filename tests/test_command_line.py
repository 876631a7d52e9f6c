import json
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

import crossreel
from crossreel.cli import main
from crossreel.core.formats.annotations import read_queries
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.metrics.evaluate import score
from crossreel.core.runtime import settings
from crossreel.core.runtime.flags import Parser
from crossreel.trainers.engine.task import task_type
from crossreel.trainers.vmrnet import VMRNetConfig
from tests.helpers import ROOT, flags


def build(text, **options):
    return settings.build(
        VMRNetConfig, [("a.yaml", settings.parse_yaml(text, "a.yaml")), ("flags", options)], ""
    )


def test_config_values_are_read_by_type():
    config = build(
        "optimizer:\n  lr: 1e-4\nrun: 2024_01\nseed: 10\nstream: Yes\n"
        "model:\nfeatures: {taps: [3, 9]}\nepochs: 3",
        epochs=5,
    )
    assert (config.optimizer.lr, config.run, config.seed, config.stream) == (
        1e-4,
        "2024_01",
        10,
        True,
    )
    assert (config.features.taps, config.epochs) == ([3, 9], 5)
    assert build(settings.to_yaml(config)) == config
    for name in ("1e3", "a: b", "[x]", "true", "007"):
        assert build("", run=name).run == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "optimiser: {lr: 1}",
            r"a\.yaml: unknown key 'optimiser\.lr'\. Did you mean 'optimizer\.lr'",
        ),
        ("model: {widht: 1}", "Did you mean 'model.width'"),
        ("epochs: many", "'many'.*epochs"),
        ("epochs: 1\nepochs: 2", "given twice"),
        ("model:\n\twidth: 8", "line 2"),
        ("model: {members: 0}", "model.members"),
        ("optimizer: {lr: nan}", "lr"),
        ("a: &a [x]\nb: [*a, *a]", "alias"),
        ("[" * 50_000, "not valid YAML"),
    ],
    ids=range(9),
)
def test_config_mistakes_are_named(text, message):
    with pytest.raises(crossreel.UserError, match=message):
        build(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fnid", "Did you mean 'find'"),
        ("train vmrnet --epoch 3", "Did you mean 'epochs'"),
        ("train vmrnet --data absent", "crossreel prepare moments"),
        ("train icca --config absent.yaml", "absent.yaml"),
        ("train vmrnet --data A --data=B", "--data is given twice"),
        ("search index red --top 1 --top 2", "--top is given twice"),
        ("train vmrnt", "Did you mean 'vmrnet'"),
        ("find a.mp4 red --plugin absent.py", "absent.py does not exist"),
        ("evaluate --predictions p", "annotations"),
        ("find absent.mp4 red", "absent.mp4"),
        ("search absent red", "crossreel index"),
    ],
)
def test_a_mistake_is_one_message_and_status_two(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    out, error = capsys.readouterr()
    assert not out and message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "",
        "prepare pairs",
        "prepare captions",
        "train icca",
        "train dual_encoding",
        "index",
        "serve",
    ],
)
def test_help(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*words.split(), "--help"])
    assert f"crossreel {words}" in capsys.readouterr().out


def test_a_repeated_flag_adds_to_a_list():
    parser = Parser("crossreel")
    parser.add_argument("--train", nargs="+", default=["usual"])
    assert parser.parse(["--train", "a", "b", "--train=c"]) == {"train": ["a", "b", "c"]}


def test_a_plugins_model_trains_and_pickles_by_value(tiny, tmp_path):
    from ray import cloudpickle

    (tmp_path / "mine.py").write_text(
        "from crossreel.trainers.vmrnet import VMRNetTask\n"
        "class Mine(VMRNetTask):\n"
        "    name = 'mine'\n"
        "    def score(self, metrics): return 1234.5\n"
    )
    options = flags(tiny("vmrnet", tmp_path / "run", epochs=1))
    main(["train", "mine", *options, "--plugin", str(tmp_path / "mine.py")])
    assert SavedModel.open(tmp_path / "run").facts["score"] == 1234.5
    assert struct.pack(">d", 1234.5) in cloudpickle.dumps(task_type("mine"))


def test_training_leaves_the_host_program_as_it_was(tiny, tmp_path):
    program = """
import ctypes, gc, json, logging, sys
import numpy
class Heap(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]
def maps_large_blocks():
    info = ctypes.CDLL(None).mallinfo2
    info.restype = Heap
    before, block = info().field4, numpy.empty(200 << 20, "uint8")
    return info().field4 - before >= block.size
def state():
    root = logging.getLogger()
    return root.level, root.handlers[:], root.manager.disable, gc.get_threshold(), gc.isenabled()
logging.basicConfig(stream=sys.stdout, level="WARNING")
before, options = state(), json.loads(sys.argv[1])
import crossreel
crossreel.train("icca", **options)
print("silence", file=sys.stderr)
logging.getLogger("crossreel").setLevel("ERROR")
crossreel.train("icca", **options | {"resume": True, "student_epochs": 3})
assert state() == before and maps_large_blocks() and "deepspeed" in sys.modules
"""
    options = json.dumps(tiny("icca", tmp_path), default=str)
    done = subprocess.run([sys.executable, "-c", program, options], capture_output=True, text=True)
    assert done.returncode == 0 and not done.stdout, done.stderr
    assert "Teacher epoch 1/2" in done.stderr and done.stderr.endswith("silence\n")


def run_and_list_imports(*arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "crossreel", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_commands_import_only_what_they_need_and_print_clean_json(trained, sources):
    run = trained("vmrnet")
    assert "torch" not in run_and_list_imports("--help")[1]
    out, modules = run_and_list_imports(
        "evaluate",
        "--json",
        "--predictions",
        run / "predictions_val.jsonl",
        "--annotations",
        sources / "val.jsonl",
    )
    assert json.loads(out) == json.loads((run / "results.json").read_text())["val"]
    assert "torch" not in modules
    out, modules = run_and_list_imports(
        "find", sources / "videos/val000.mp4", "red: [ball]", "--model", run, "--top=2", "--json"
    )
    assert [list(hit)[:5] for hit in json.loads(out)] == [
        ["video", "start", "end", "score", "match"]
    ] * 2
    assert "torch" in modules and not {"ray", "deepspeed"} & modules


def test_doctor_passes_here():
    checks = crossreel.doctor()
    assert all(check.ok for check in checks) and len(checks) >= 12


def test_the_demo_learns_motion_from_the_queries(tmp_path):
    subprocess.run([sys.executable, ROOT / "trainers/vmrnet.py"], cwd=tmp_path, check=True)
    (run,) = (tmp_path / "runs").iterdir()
    recall = json.loads((run / "results.json").read_text())["test"]["MR-full-R1@0.5"]
    assert recall >= 70
    queries, finder = read_queries(run / "demo/test.jsonl"), crossreel.Finder(run)
    twins = [query for query in queries if query.qid % 4 < 2]  # these differ only in direction
    assert score(twins, finder.predict(run / "demo/videos", twins))["MR-full-R1@0.5"] >= 70
    for query, text in zip(
        queries, np.random.default_rng(0).permutation([q.text for q in queries]), strict=True
    ):
        query.text = str(text)
    assert (
        score(queries, finder.predict(run / "demo/videos", queries))["MR-full-R1@0.5"] < recall / 2
    )


@pytest.mark.parametrize(
    ("kind", "metric", "least"), [("icca", "i2t_mAP", 0.75), ("dual_encoding", "t2v_R@5", 80)]
)
def test_the_other_demos_learn(tmp_path, kind, metric, least):
    assert crossreel.train(kind, run=tmp_path)["test"][metric] >= least


def test_a_built_wheel_trains_outside_the_checkout(tiny, tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        symlinks=True,
        ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__"),
    )
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    program = "import sys; sys.path.insert(0, 'site'); from crossreel import cli; "
    program += "cli.main(); print(cli.preparing.environment.storage.__file__)"
    arguments = ["train", "vmrnet", *flags(tiny("vmrnet", "run"))]
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert "site/crossreel/core/runtime/storage.py" in done.stdout, done.stderr
    assert (tmp_path / "run" / "report.html").exists()

"""Small real data sets, and ways to run and compare training."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch

import crossreel
from crossreel.core.inference.saved_model import SavedModel
from crossreel.core.runtime import settings
from crossreel.core.runtime.errors import Stopped
from crossreel.trainers.engine.checkpoints import Checkpoints
from crossreel.trainers.engine.deepspeed_engine import Engine

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
_EXACT = {
    "fps": 1,
    "epochs": 2,
    "keep_untrained": False,  # so that the saved model is a trained one
    "engine.precision": "fp32",
    "features.precision": "fp32",
    "optimizer.lr": 3e-3,
    # With the usual 1e-8, Adam turns the rounding in a gradient of zero into a whole step.
    "optimizer.epsilon": 1e-3,
}
# No dropout, so that any number of workers gives the same result. The batch sizes leave a last
# batch of one sample, which one of two workers gets nothing of.
TINY = {
    "vmrnet": _EXACT
    | {"batch_size": 13, "model.width": 16, "model.vtemo_width": 16, "model.heads": 2}
    | {
        "model.decoder_layers": 1,
        "model.dropout": 0,
        "model.video_dropout": 0,
        "model.text_dropout": 0,
    },
    "icca": _EXACT
    | {"batch_size": 13, "model.width": 15, "model.gcn_width": 9, "model.student_hidden": 11}
    | {"model.dropout": 0, "model.input_dropout": 0},
    "dual_encoding": _EXACT
    | {"batch_size": 13, "model.gru": 7, "model.filters": 5, "model.word_width": 8}
    | {"model.latent": 9, "model.dropout": 0},
}


def flags(options):
    return [f"--{key}={value}" for key, value in settings.flatten(options).items()]


def command(*arguments, **options):
    """Run the installed `crossreel` in a process of its own."""
    return subprocess.run(
        [BIN / "crossreel", *map(str, arguments)], capture_output=True, text=True, **options
    )


@contextmanager
def at_step(monkeypatch, number, action):
    """Call `action` during that step of the next launch."""
    step, calls = Engine.step, itertools.count(1)

    def counted(engine, batches, rates):
        if rates.head and next(calls) == number:
            action()
        return step(engine, batches, rates)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", counted)
        yield


def interrupted(monkeypatch, kind, options, after_steps):
    """Train until Ctrl-C is pressed during the given step."""
    press = partial(os.kill, os.getpid(), signal.SIGINT)
    with at_step(monkeypatch, after_steps, press), pytest.raises(Stopped, match="--resume"):
        crossreel.train(kind, **options)


def last_checkpoint(run):
    return Checkpoints(run / "checkpoints", keep=1).load_latest()


def assert_same_weights(run, other, exactly=False):
    ours, theirs = last_checkpoint(run), last_checkpoint(other)
    assert ours.position.step == theirs.position.step > 0
    if exactly:
        torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
        torch.testing.assert_close(
            SavedModel.open(run).weights, SavedModel.open(other).weights, rtol=0, atol=0
        )
        return
    if "bank" in ours.weights:  # cached in half precision, whose last bit depends on the batch
        banks = ours.weights.pop("bank"), theirs.weights.pop("bank")
        torch.testing.assert_close(*banks, rtol=2**-10, atol=2e-5)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-4, atol=2e-5)
    torch.testing.assert_close(ours.optimizer_state, theirs.optimizer_state, rtol=1e-3, atol=1e-5)


def logged(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def wait_until(condition, seconds=360, process=None):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, (
            process.communicate()[0] or "the process ended too early"
        )
        time.sleep(0.02)
    return result


def has_checkpoint(run, after=0):
    steps = [int(path.stem[5:]) for path in (run / "checkpoints").glob("step-*")]
    return max(steps, default=0) > after and max(steps)


def one_thread():
    return {**os.environ, "OMP_NUM_THREADS": "1"}


def check_report(page, file, status):
    """Open a report in a narrow, dark window."""
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.goto(file.as_uri())
    assert page.inner_text(".status") == status
    assert page.inner_text("time").endswith("UTC") and "model" in page.inner_text("#val")
    legend = page.locator(".legend").first.inner_text()
    assert "chosen: epoch" in legend and "zero-shot" in legend
    width, smallest, brightness, pictures_load = page.evaluate(
        """() => {
        document.querySelectorAll('details').forEach(part => part.open = true);
        const texts = [...document.querySelectorAll('svg text, small, .ends span, bdi')];
        const heights = texts.filter(t => t.textContent).map(t => t.getBoundingClientRect().height);
        return [
            document.documentElement.scrollWidth,
            Math.min(...heights),
            Math.max(...getComputedStyle(document.body).backgroundColor.match(/\\d+/g)),
            [...document.images].every(i => i.src.startsWith('data:') && i.naturalWidth),
        ]}"""
    )
    assert width <= 390 and smallest >= 11 and brightness < 64 and pictures_load

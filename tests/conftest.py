import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if find_spec("triton") and not torch.cuda.is_available():
    # Triton reads this as it is imported, which collecting any test may cause. The processes that
    # tests start must not inherit it.
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language  # noqa: F401

    del os.environ["TRITON_INTERPRET"]

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure():
    try:
        from hypothesis import settings
    except ImportError:  # tests/kernels needs only pytest, torch and Triton
        return
    settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CROSSREEL_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("needs the research data in ../shared/data, which cannot be redistributed")
    return SHARED_DATA


@pytest.fixture(scope="session")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Generated videos, images, annotations and a tiny backbone, and each kind of prepared data."""
    import crossreel
    from crossreel.trainers import generated_videos

    folder = tmp_path_factory.mktemp("sources")
    generated_videos.write_backbone(folder / "backbone")
    splits = generated_videos.write_moment_set(folder, {"train": 10, "val": 3, "test": 2})
    manifest = generated_videos.write_pair_set(folder, {"train": 40, "val": 9, "test": 9})
    crossreel.prepare("moments", videos=folder / "videos", out=folder / "vmrnet", fps=1, **splits)
    crossreel.prepare(
        "captions", videos=folder / "videos", out=folder / "dual_encoding", fps=1, **splits
    )
    crossreel.prepare("pairs", source=manifest, out=folder / "icca")
    return folder


@pytest.fixture(scope="session")
def tiny(sources):
    """A model's settings for a run of a few steps on `sources`."""
    from tests.helpers import TINY

    def options(kind, run, **changes):
        places = {"data": sources / kind, "backbone": sources / "backbone", "run": run}
        return (
            TINY[kind] | places | {key.replace("__", "."): value for key, value in changes.items()}
        )

    return options


@pytest.fixture(scope="session")
def trained(tiny, tmp_path_factory):
    """The folder of a finished one-worker run, made once for each set of changes."""
    import crossreel

    runs = {}

    def run(kind, **changes):
        key = kind, str(sorted(changes.items()))
        if key not in runs:
            folder = tmp_path_factory.mktemp(kind)
            crossreel.train(kind, **tiny(kind, folder, **changes))
            runs[key] = folder
        return runs[key]

    return run

import os
from pathlib import Path

import pytest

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

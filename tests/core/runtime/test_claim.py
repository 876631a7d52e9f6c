import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from crossreel import UserError
from crossreel.core.runtime import claim, storage
from crossreel.core.runtime.claim import claimed


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(claim, "LEASE_SECONDS", 2)


@pytest.fixture
def bucket():
    return storage.locate(f"memory://{uuid.uuid4().hex}/out")


@pytest.fixture(params=["disk", "store"])
def folder(request, tmp_path, bucket):
    return tmp_path / "out" if request.param == "disk" else bucket


def test_a_folder_of_other_files_is_refused_and_left_alone(folder):
    storage.write_bytes(folder / "thesis.tex", b"")
    with pytest.raises(UserError, match=r"already holds.*--out"), claimed(folder, "a", "--out"):
        pass
    assert not storage.locks_in(folder)
    with claimed(folder, ("a", "thesis.tex"), "--out"):
        assert storage.names_in(folder) == ["thesis.tex"]


def test_of_simultaneous_claims_exactly_one_holds(folder):
    start, refused = threading.Barrier(4), threading.Semaphore(0)

    def attempt(_):
        start.wait()
        try:
            with claimed(folder, "a", "--out"):
                return all(refused.acquire(timeout=20) for _ in range(3))
        except UserError as error:
            refused.release()
            assert "being written" in str(error)

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(attempt, range(4)), key=bool) == [None, None, None, True]
    with claimed(folder, "a", "--out"):
        pass


def test_a_killed_holders_lease_expires(bucket):
    storage.write_bytes(bucket / ".lock-elsewhere", b"1")
    with claimed(bucket, "a", "--out"):
        assert ".lock-elsewhere" not in storage.locks_in(bucket)
    assert not storage.locks_in(bucket)


def test_a_holder_whose_lease_was_taken_does_not_succeed(bucket, monkeypatch):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.5)
    with pytest.raises(UserError, match="took over"), claimed(bucket, "a", "--out"):
        storage.remove(bucket / storage.locks_in(bucket)[0])
        time.sleep(1.5)

"""What crossreel does to a process of its own, and never to a program that imports it."""

import ctypes
import gc
import importlib.util
import platform
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

from crossreel.core.runtime import storage
from crossreel.core.runtime.errors import require


def tune_for_throughput() -> None:
    gc.set_threshold(100_000)  # at the usual 700, collecting adds a sixth to importing PyTorch
    # glibc returns each large tensor to the system, and then takes a page fault on every page of
    # the next one. Have it reuse up to 1 GiB instead.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 1 << 28)


def import_plugin(file: Path) -> None:
    """Run a file that defines models or backbones. It is left out of `sys.modules`, so its classes
    pickle by value, and reach Ray workers that do not have the file."""
    require(file.is_file(), f"{file} does not exist. Give --plugin a Python file.")
    name = f"crossreel_plugin_{storage.digest_of(str(file.resolve()))[:8]}"
    loader = SourceFileLoader(name, str(file.resolve()))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up
    try:
        loader.exec_module(module)
    finally:
        del sys.modules[name]

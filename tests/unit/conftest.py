"""What makes the unit tests quick. Each of these saves work that no test here looks at."""

import copy
import functools
import gc
import os

import pytest

from seatrial.base import paths
from seatrial.base.tomlfile import read_toml

BUILT_IN = paths.packaged("shapes")

read_built_in = functools.cache(read_toml)


def pytest_configure():
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on the cores of the other workers
    gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the tests have imported


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A rollout syncs each of its many writes, which only a power cut could show."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def built_in_files_parsed_once(monkeypatch):
    def read(path):
        return copy.deepcopy(read_built_in(path)) if path.is_relative_to(BUILT_IN) else read_toml(path)

    for module in ("spec.board", "render.validation"):
        monkeypatch.setattr(f"seatrial.{module}.read_toml", read)


@pytest.fixture
def small_copy(tmp_path_factory, monkeypatch):
    """Sweeps time a copy of 1 MiB for the memory's bandwidth. The real one takes most of a second."""
    real, packaged = paths.packaged("sweep/worker.py"), paths.packaged
    small = tmp_path_factory.mktemp("worker") / real.name
    small.write_text(real.read_text().replace("COPY_BYTES = 2**28", "COPY_BYTES = 2**20"))
    monkeypatch.setattr(paths, "packaged", lambda name: small if name == "sweep/worker.py" else packaged(name))

"""These tests build the stand-in driver, except under `make test-gpu`, which uses the machine's."""

import gc
import os
import zlib

import pytest

from tests.conftest import GPU_RUN
from tests.gpu import arrays
from tests.gpu.support import build_standin, live, watch_mappings


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    """The folder that has it."""
    return None if GPU_RUN else build_standin(tmp_path_factory.mktemp("standin"))


@pytest.fixture(autouse=True)
def gpu(request, standin, monkeypatch, tmp_path):
    """A test also fails if it leaks, or on the stand-in if it breaks a rule of the driver's.

    Its name is its seed, unless STANDIN_CUDA_SEED has been set.
    """
    if standin:
        monkeypatch.setenv("STANDIN_CUDA", str(standin / "libcuda.so.1"))
        monkeypatch.setenv("LD_LIBRARY_PATH", str(standin))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if not arrays.is_standin():
        if request.node.get_closest_marker("standin"):
            pytest.skip("it looks inside the stand-in driver")
        watch_mappings(monkeypatch)
        before = live()
        yield
        gc.collect()
        assert live() == before
        return
    if request.node.get_closest_marker("real_gpu"):
        pytest.skip("it needs a real GPU")
    log = tmp_path / "violations"
    log.touch()
    seed = os.environ.get("STANDIN_CUDA_SEED", zlib.crc32(request.node.name.encode()) >> 1)
    monkeypatch.setenv("STANDIN_CUDA_LOG", str(log))
    monkeypatch.setenv("STANDIN_CUDA_SEED", str(seed))
    monkeypatch.setenv("UCX_TLS", "^cuda_ipc")  # the stand-in has too little of the driver for that
    arrays.standin("seed", int(seed))
    before = live()
    yield log
    gc.collect()
    assert (live(), log.read_text()) == (before, "")


@pytest.fixture
def two_gpus():
    if arrays.device_count() < 2:
        pytest.skip("needs two GPUs")

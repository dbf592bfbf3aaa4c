"""These tests use the stand-in driver, or the real one under `make test-gpu`."""

import gc
import os
import subprocess

import pytest

from tests.gpu import arrays
from tests.support import ROOT, cuda_headers

IS_REAL = bool(os.environ.get("MESHCORE_TEST_GPU"))


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    library = tmp_path_factory.mktemp("standin") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-O1", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    source = ROOT / "native/standin_cuda_for_ucx.c"
    subprocess.run(["cc", *flags, f"-I{cuda_headers()}", source, "-o", library], check=True)
    library.with_name("libnvidia-ml.so.1").symlink_to(library)
    return library


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch, tmp_path):
    """On the stand-in, a test also fails if it breaks a rule of the driver's, or leaks."""
    if IS_REAL:
        yield
        return
    log = tmp_path / "violations"
    log.touch()
    monkeypatch.setenv("STANDIN_CUDA", str(request.getfixturevalue("standin")))
    monkeypatch.setenv("STANDIN_CUDA_LOG", str(log))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    before = arrays.driver().standin_live()
    yield log
    gc.collect()
    assert (log.read_text(), arrays.driver().standin_live()) == ("", before)


@pytest.fixture
def two_gpus():
    if arrays.device_count() < 2:
        pytest.skip("needs two GPUs")


standin_only = pytest.mark.skipif(IS_REAL, reason="it looks inside the stand-in driver")

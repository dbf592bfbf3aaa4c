import os

import pytest

from tests.cli.support import command
from tests.gpu import arrays
from tests.gpu.conftest import IS_REAL


@pytest.mark.slow
def test_the_doctor_tries_cuda_ipc_on_each_gpu():
    env = {} if IS_REAL else {"LD_LIBRARY_PATH": os.path.dirname(os.environ["STANDIN_CUDA"])}
    out = command("doctor", env=env)
    assert out.count("another process read and wrote 4 MiB by CUDA IPC") == arrays.device_count()

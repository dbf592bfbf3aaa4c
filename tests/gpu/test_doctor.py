import pytest

from tests.cli.support import command
from tests.gpu import arrays


@pytest.mark.slow
def test_the_doctor_tries_cuda_ipc_on_each_gpu():
    out = command("doctor")
    assert out.count("another process read and wrote 4 MiB by CUDA IPC") == arrays.device_count()

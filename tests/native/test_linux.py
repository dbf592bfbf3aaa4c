import os
import select
import signal
import subprocess

import pytest

from meshcore._native.linux import memfd_create, pidfd_open, pidfd_send_signal
from tests.support import ROOT, run_program


def test_a_memfd_has_its_name_and_is_not_inherited():
    with open(memfd_create("meshcore-test"), "wb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:meshcore-test (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="Invalid argument"):
        memfd_create("x" * 300)


def test_a_pidfd_signals_its_process_and_shows_its_end():
    with subprocess.Popen(["sleep", "30"]) as child, open(pidfd_open(child.pid)) as pidfd:
        assert not os.get_inheritable(pidfd.fileno())
        assert not select.select([pidfd], [], [], 0)[0]
        pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
        assert select.select([pidfd], [], [], 20)[0]
        assert child.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
    with pytest.raises(ProcessLookupError):
        pidfd_open(child.pid)


def test_a_job_runs_on_a_python_that_was_built_without_them(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "for name in ('memfd_create', 'pidfd_open', 'pidfd_send_signal'):\n"
        "    vars(os).pop(name, None), vars(signal).pop(name, None)\n"
    )
    source = """
        import os, numpy, trio, meshcore

        class Probe(meshcore.Actor):
            @meshcore.endpoint
            async def look(self, array):
                paths = meshcore.current_actor().node.statistics().bytes_by_path
                return hasattr(os, "memfd_create"), int(array.sum()), paths["shm"] > 0

        async def main():
            async with meshcore.open_procs(1) as procs:
                probe = await procs.spawn(Probe)
                print(await probe.call_one(Probe.look, numpy.ones(1 << 20)))

        trio.run(main)
    """
    out, _ = run_program(tmp_path, source, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    assert out == f"(False, {1 << 20}, True)\n"

import contextlib
import errno
import os
import pathlib
import subprocess
import sys
from unittest import mock

import pytest

from meshcore._native import exits
from meshcore._native.linux import memfd_create
from tests.support import ROOT, all_exit_within, program, run_program, until


def test_a_memfd_has_its_name_and_is_not_inherited():
    with open(memfd_create("meshcore-test"), "wb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}") == "/memfd:meshcore-test (deleted)"
        assert not os.get_inheritable(file.fileno())
    with pytest.raises(OSError, match="Invalid argument"):
        memfd_create("x" * 300)


@pytest.mark.anyio
@pytest.mark.parametrize("refusal", [0, errno.ENOSYS, errno.EPERM])
async def test_an_exit_is_seen_with_a_pidfd_or_without_and_not_before_the_last_threads(
    monkeypatch, refusal
):
    if refusal:
        monkeypatch.setattr(exits, "pidfd_open", mock.Mock(side_effect=OSError(refusal, "")))
    source = (
        "import ctypes, os, threading; "
        "threading.Thread(target=lambda: os._exit(len(os.read(0, 1)))).start(); "
        "ctypes.CDLL(None).pthread_exit(0)"
    )
    with (
        subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE) as child,
        contextlib.closing(exits.watch_exit(child.pid)) as watch,
    ):
        await until(lambda: ") Z " in pathlib.Path(f"/proc/{child.pid}/stat").read_text())
        watch.block(0.1)
        assert not watch.has_exited() and not os.get_inheritable(watch.fileno())
        child.stdin.close()
        await watch.wait()
        assert child.poll() == 0 and watch.has_exited()
    with pytest.raises(ProcessLookupError):
        exits.watch_exit(child.pid)


# Classic BPF: load the call's number, and fail 434 with ENOSYS.
WITHOUT_PIDFD = """
import ctypes, struct
steps = [(32, 0, 0, 0), (21, 0, 1, 434), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, long = ctypes.CDLL(None).prctl, ctypes.c_long
assert prctl(38, *map(long, (1, 0, 0, 0))) == 0
assert prctl(22, long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
"""


@pytest.mark.one_case
@pytest.mark.parametrize("launcher", ["Local()", "Command('env', ['a'])"])
def test_on_a_kernel_with_no_pidfd_a_job_runs_and_ends_with_its_owner(tmp_path, launcher):  # G1
    source = f"""
import os, trio, meshcore
from meshcore.launch import *
from tests.support import Worker

async def main():
    options = dict(launcher={launcher}, config=meshcore.Config(interface="lo"))
    for is_last in (False, True):
        async with meshcore.open_procs(1, **options) as procs:
            worker = await procs.spawn(Worker)
            print(*await worker.call_one(Worker.run, lambda _: (os.getpid(), os.getppid())))
            await trio.sleep(600 * is_last)

trio.run(main)
"""
    with program(tmp_path, WITHOUT_PIDFD + source, env={"PYTHONPATH": str(ROOT)}) as owner:
        first, second = (list(map(int, owner.stdout.readline().split())) for _ in "12")
        assert len(second) == 2 and all_exit_within(0, first) and not all_exit_within(0, second)
        owner.kill()
        assert all_exit_within(20, second)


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

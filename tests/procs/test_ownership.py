"""G1, on real programs: however the owner ends, nothing is left."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import anyio
import pytest

import meshcore
from tests.support import ROOT, Worker, all_exit_within, hold_the_gil, marked_processes, program

STUBBORN = """
    import contextlib, ctypes, os, signal, subprocess, sys, time, anyio, meshcore

    class Stubborn(meshcore.Actor):
        @meshcore.endpoint
        async def dig_in(self, depth):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            subprocess.Popen(["sleep", "600"])
            os.system("setsid sleep 600 &")  # a daemon: a new session, and a parent that has gone
            if depth:
                async with meshcore.open_procs(1) as procs:
                    await (await procs.spawn(Stubborn)).call(Stubborn.dig_in, depth - 1)
            print("stuck", flush=True)
            ctypes.PyDLL(None).sleep(600)  # in C, with the GIL

        @meshcore.endpoint
        async def echo(self):
            pass

    async def main():
        config = meshcore.Config(grace=float(sys.argv[2]))
        async with meshcore.open_procs(3, config=config) as procs:
            actors = await procs.spawn(Stubborn)
            if "fork" in sys.argv and ctypes.CDLL(None).fork() == 0:  # it hides every EOF
                ctypes.CDLL(None).prctl(15, b"forked", 0, 0, 0)
                time.sleep(3)
                os._exit(0)
            if "busy" in sys.argv:
                print("stuck\\nstuck")
            else:
                await actors[:2].scatter(Stubborn.dig_in, [0, 1])
            while True:
                await actors[2].call_one(Stubborn.echo)

    anyio.run(main, backend=sys.argv[1])
"""


def once_stuck(owner):
    """Every process that the owner has started."""
    for _ in range(2):
        assert "stuck" in owner.stdout.readline()
    return {pid: name for pid, name in marked_processes() if pid != owner.pid}


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("doing", ["waiting", "busy"])
def test_ctrl_c_gives_one_traceback_and_leaves_nothing(tmp_path, backend, doing):
    with program(tmp_path, STUBBORN, backend, 0.3, doing) as owner:
        once_stuck(owner)
        os.killpg(owner.pid, signal.SIGINT)
        _, err = owner.communicate()
    assert marked_processes() == []
    assert err.endswith("KeyboardInterrupt\n")
    assert "ExceptionGroup" not in err
    # asyncio.run always shows the CancelledError by which it delivers the interrupt.
    assert err.count("Traceback") == {"trio": 1, "asyncio": 2}[backend], err


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_second_ctrl_c_does_not_wait_for_the_grace(tmp_path, backend):
    with program(tmp_path, STUBBORN, backend, 600) as owner:
        once_stuck(owner)
        while not all_exit_within(0.5, [owner.pid]):
            os.killpg(owner.pid, signal.SIGINT)
    assert all_exit_within(2, dict(marked_processes()))


@pytest.mark.parametrize("extra", [[], ["fork"]])
def test_sigkill_of_the_owner_leaves_nothing_after_two_seconds(tmp_path, extra):
    with program(tmp_path, STUBBORN, "trio", 600, *extra) as owner:
        started = once_stuck(owner)
        assert {"meshcore-worker", "sleep"} <= {*started.values()}
        owner.kill()
        assert all_exit_within(2, [pid for pid, name in started.items() if name != "forked"])
        # One that was in the middle of its exec could not be seen before.
        assert [name for _, name in marked_processes()] == ["forked"] * len(extra)
        assert all_exit_within(10, started)


@pytest.mark.anyio
@pytest.mark.parametrize("victim", ["meshcore-agent", "meshcore-templ"])
async def test_killing_the_agent_or_the_template_fails_the_block_and_leaves_nothing(victim):
    with pytest.raises(meshcore.SupervisionError, match="killed by SIGKILL"):
        async with meshcore.open_procs(2) as procs:
            workers = await procs.spawn(Worker)
            await workers.call(Worker.run, lambda _: os.system("sleep 600 &"))
            (pid,) = [pid for pid, name in marked_processes() if name == victim]
            os.kill(pid, signal.SIGKILL)
            await workers.call(Worker.wait)
    assert all_exit_within(2, dict(marked_processes()))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_cancellation_cannot_cut_the_clean_up_short(anyio_backend):
    async def job(started):
        async with meshcore.open_procs(1, config=meshcore.Config(grace=0.3)) as procs:
            worker = await procs.spawn(Worker)
            await worker.cast(Worker.run, lambda _: hold_the_gil(600))
            started()
            await worker.flush()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await job(lambda: timeout.reschedule(0))
    assert marked_processes() == []

    started = asyncio.Event()
    task = asyncio.create_task(job(started.set))
    await started.wait()
    while not task.done():
        task.cancel()
        await asyncio.wait([task], timeout=0.01)
    assert task.cancelled()
    assert marked_processes() == []


@pytest.mark.anyio
@pytest.mark.parametrize("after", [0, 0.02, 0.2, 0.3, 0.4])
async def test_cancelling_the_start_leaves_nothing(after):
    with anyio.move_on_after(after) as scope:
        async with meshcore.open_procs(8) as procs:
            await (await procs.spawn(Worker)).call(Worker.wait)
    assert scope.cancelled_caught
    assert marked_processes() == []


@pytest.mark.anyio
async def test_a_worker_that_ends_takes_its_own_children_along():
    async with meshcore.open_procs(1, on_failure=lambda failure: None) as procs:
        worker = await procs.spawn(Worker)
        await worker.call_one(
            Worker.run, lambda _: os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")
        )
        child = [pid for pid, _ in marked_processes()][-1]
        await worker.try_call(Worker.run, lambda _: os._exit(1))
        assert all_exit_within(2, [child])


@pytest.mark.parametrize(
    ("kind", "spare", "outcome"),
    [
        ("descriptors", 0, "Too many open files"),
        ("descriptors", 3, "Too many open files"),
        ("descriptors of workers", 15, "Too many open files"),
        ("memory", 10, "start new thread|[Mm]emory"),
    ],
)
def test_running_out_gives_a_clear_error_and_leaves_nothing(kind, spare, outcome):  # G1, G9
    command = [sys.executable, ROOT / "tests/bench/limits.py", "--one", kind, str(spare)]
    assert re.search(outcome, subprocess.check_output(command, text=True))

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

pytestmark = pytest.mark.one_case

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


@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("stopped", "killed"),
    [
        (["meshcore-templ"], []),
        (["meshcore-templ", "meshcore-agent", "meshcore-worker"], []),
        ([], ["meshcore-templ"]),
    ],
)
def test_a_killed_owner_leaves_nothing_under_a_stopped_or_killed_template(
    tmp_path, stopped, killed
):
    with program(tmp_path, STUBBORN, "trio", 600) as owner:
        started = once_stuck(owner)
        os.kill(owner.pid, signal.SIGSTOP)  # so that it does none of the clean-up
        for names, number in [(stopped, signal.SIGSTOP), (killed, signal.SIGKILL)]:
            for pid in (pid for pid, name in started.items() if name in names):
                os.kill(pid, number)
        owner.kill()
        assert all_exit_within(2, started)


def start_daemon(_):
    """It has no parent, session, variable or descriptor of the worker's, and ignores SIGTERM."""
    daemon = "trap '' TERM; echo $$; exec sleep 60 <&- >&- 2>&-"
    return int(subprocess.check_output(["env", "-i", "setsid", "-f", "sh", "-c", daemon]))


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize(
    ("victims", "number"),
    [
        (["meshcore-agent"], signal.SIGKILL),
        (["meshcore-templ"], signal.SIGKILL),
        (["meshcore-templ"], signal.SIGHUP),
        (["meshcore-templ"], signal.SIGALRM),
        (["meshcore-agent", "meshcore-templ"], signal.SIGKILL),
    ],
)
async def test_killing_the_agent_or_the_template_fails_the_block_and_leaves_nothing(
    victims, number, anyio_backend
):
    with pytest.raises(meshcore.SupervisionError, match=f"killed by {number.name}"):
        async with meshcore.open_procs(2) as procs:
            workers = await procs.spawn(Worker)
            daemons = await workers.call(Worker.run, start_daemon)
            pids = [pid for pid, name in marked_processes() if name in victims]
            for each in (signal.SIGSTOP, number) if len(pids) > 1 else (number,):
                for pid in pids:
                    os.kill(pid, each)
            await workers.call(Worker.wait)
    assert all_exit_within(2, [*daemons, *dict(marked_processes())])


@pytest.mark.anyio
async def test_a_stopped_template_ends_with_its_agent():
    with pytest.raises(meshcore.SupervisionError, match="killed by SIGKILL"):
        async with meshcore.open_procs(1):
            pids = {name: pid for pid, name in marked_processes()}
            os.kill(pids["meshcore-templ"], signal.SIGSTOP)
            os.kill(pids["meshcore-agent"], signal.SIGKILL)
            await anyio.sleep_forever()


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


@pytest.mark.slow
@pytest.mark.anyio
async def test_what_a_killed_worker_started_is_gone_by_its_restart_and_no_others_is():
    async def nest(_, port):
        async with meshcore.open_procs(1) as procs:
            await port.send(await (await procs.spawn(Worker)).call_one(Worker.run, start_daemon))
            await anyio.sleep_forever()

    async with (
        meshcore.open_procs(2, on_failure=meshcore.Restart()) as procs,
        meshcore.open_port(1) as (send, receive),
        anyio.create_task_group() as group,
    ):
        workers = await procs.spawn(Worker)
        doomed, spared = await workers.call(Worker.run, start_daemon)
        group.start_soon(workers[0].try_call, Worker.beside, nest, send)
        nested = await receive.receive()
        await workers[0].try_call(Worker.run, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        await workers[0].call(Worker.pid)
        assert all_exit_within(0, [doomed, nested])
        assert not all_exit_within(0, [spared])
    assert all_exit_within(0, [spared])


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

import ctypes
import os
import resource
import signal
import sys
import time

import anyio
import pytest

import meshcore
from meshcore import Config, Restart
from meshcore._protocol import frames
from meshcore.launch import Local
from tests.support import Worker, hold_the_gil, marked_processes, rank, run_program

pytestmark = pytest.mark.anyio


async def test_output_comes_in_whole_lines_with_the_rank(capsys):
    def chatter(_):
        for number in range(200):
            os.write(1, b"half a ")
            os.write(1, f"line {number} from {rank()}\n".encode())
        print("é\x1b[1m", file=sys.stderr)
        os.write(2, b"\xff no newline")

    async with meshcore.open_procs({"dp": 2}) as procs:
        await (await procs.spawn(Worker)).cast(Worker.run, chatter)
    out, err = capsys.readouterr()
    for at in range(2):
        prefix = f"[dp={at}] "
        assert [line for line in out.splitlines() if line.startswith(prefix)] == (
            [f"{prefix}half a line {number} from {at}" for number in range(200)]
        )
        assert f"{prefix}é\x1b[1m\n" in err
        assert f"{prefix}\ufffd no newline\n" in err
    assert len(out.splitlines()) == 400


async def test_env_is_a_mapping_or_a_function_of_the_placement(tmp_path):
    def read(_, name):
        return os.environ[name]

    async with meshcore.open_procs(1, env={"A": "a b", "N": 3}) as procs:
        worker = await procs.spawn(Worker)
        assert [await worker.call_one(Worker.run, read, name) for name in "AN"] == ["a b", "3"]
    assert "A" not in os.environ

    seen = []

    def env(placement):
        seen.append(placement)
        return {"WHO": f"{placement.coords} {placement.local_rank}/{placement.local_size}"}

    async with meshcore.open_procs({"dp": 3}, launcher=Local(hosts=2), env=env) as procs:
        assert list(await (await procs.spawn(Worker)).call(Worker.run, read, "WHO")) == (
            ["{'dp': 0} 0/2", "{'dp': 1} 1/2", "{'dp': 2} 0/1"]
        )
    assert [(each.rank, each.size) for each in seen] == [(0, 3), (1, 3), (2, 3)]
    assert seen[0].host == seen[1].host != seen[2].host
    assert len({each.rendezvous for each in seen}) == 1

    (tmp_path / "found_by_path.py").write_text("")
    async with meshcore.open_procs(1, env={"PYTHONOPTIMIZE": 2, "PYTHONPATH": tmp_path}) as procs:
        worker = await procs.spawn(Worker)
        assert await worker.call_one(Worker.run, lambda _: sys.flags.optimize) == 2
        await worker.call_one(Worker.run, lambda _: __import__("found_by_path").__name__)


@pytest.mark.parametrize(
    ("env", "error", "text"),
    [
        ({"A=B": "c"}, ValueError, "cannot be the name"),
        ({"A": None}, TypeError, r"env\['A'\] must be a string"),
        (lambda placement: None, TypeError, "env must be a mapping"),
        (lambda placement: 1 / 0, ZeroDivisionError, "division"),
        (
            {"PYTHONHOME": "/nowhere"},
            meshcore.SupervisionError,
            r"(?s)did not start.*code 1.*encodings",
        ),
    ],
)
async def test_a_bad_env_is_named(env, error, text):
    with pytest.raises(error, match=text):
        async with meshcore.open_procs(1, env=env):
            pass


async def test_an_agent_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if "site-packages" not in each])
    with pytest.raises(
        meshcore.MeshError, match=r"(?s)agent could not be started.*No module named"
    ):
        async with meshcore.open_procs(1):
            pass
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(meshcore.MeshError, match=r"agent could not be started.*/no/such/python"):
        async with meshcore.open_procs(1):
            pass


@pytest.mark.parametrize(
    ("die", "text"),
    [
        (
            lambda _: ctypes.string_at(0),
            r"(?s)was killed by SIGSEGV; its last output:.*in string_at",
        ),
        (lambda _: print("bye", file=sys.stderr) or os._exit(0), "exited with code 0; .*: bye$"),
        (lambda _: sys.exit(3), "exited with code 3"),
        (lambda _: (os.fork() and os.kill(os.getpid(), 9)) or time.sleep(60), "killed by SIGKILL$"),
    ],
)
async def test_a_death_cancels_the_block_with_one_error_that_says_how(die, text):  # G6
    with pytest.raises(meshcore.SupervisionError, match=text) as caught:
        async with meshcore.open_procs({"dp": 2}) as procs, anyio.create_task_group() as group:
            workers = await procs.spawn(Worker)
            pid = await workers[1].call_one(Worker.pid)
            assert procs.failure is None
            group.start_soon(workers[0].call, Worker.run, lambda _: workers[1].call("beside", wait))
            await workers[1].call(Worker.run, die)
    failure = caught.value.failure
    assert (failure, failure.rank, failure.actor) == (procs.failure, 1, "Worker")
    assert failure.reason.startswith("Worker[dp=1] on ")
    assert f"(pid {pid})" in failure.reason
    assert caught.value.__context__ is None or caught.value.__suppress_context__


async def wait(worker):
    await worker.wait()


async def test_a_restart_gives_a_fresh_process_and_a_new_rendezvous():
    def env(placement):
        return {"MEET": placement.rendezvous}

    def look(_):
        return os.getpid(), os.environ["MEET"]

    async with meshcore.open_procs(2, env=env, on_failure=Restart(scope="mesh")) as procs:
        workers = await procs.spawn(Worker)
        before = await workers.call(Worker.run, look)
        with pytest.raises(meshcore.ActorDied, match="SIGKILL"):
            await workers[0].call_one(Worker.run, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        after = await workers.call(Worker.run, look)
        assert len({pid for pid, _ in [*before, *after]}) == 4
        assert before[0][1] == before[1][1] != after[0][1] == after[1][1]
        assert len(marked_processes()) == 4


async def test_a_busy_owner_or_worker_is_not_dead_and_holds_up_nobody_else():  # G8
    async def chat(worker, others):
        await anyio.sleep(0.1)
        await others.call(Worker.note, "hello")  # a first message, with all that that takes
        worker.log.append(time.monotonic())

    async with meshcore.open_procs(4, launcher=Local(4), config=Config(host_timeout=0.5)) as procs:
        workers = await procs.spawn(Worker)
        await workers[1].cast(Worker.run, lambda _: hold_the_gil(3))
        await workers[0].cast(Worker.run, chat, workers[2:])
        hold_the_gil(2)
        woke = time.monotonic()
        logs = await workers.call(Worker.read_log)
        assert logs[0][0] < woke
        assert list(logs[1:]) == [[], ["hello"], ["hello"]]


@pytest.mark.slow
async def test_a_stopped_process_is_reported_and_not_declared_dead(caplog):
    async with meshcore.open_procs(2, launcher=Local(2), config=Config(host_timeout=0.5)) as procs:
        workers = await procs.spawn(Worker)
        pid = await workers[1].call_one(Worker.pid)
        os.kill(pid, signal.SIGSTOP)
        await workers.cast(Worker.note, 1)
        await anyio.sleep(1.5)
        assert "worker[1] on " in caplog.text
        assert "stopped by a signal" in caplog.text
        os.kill(pid, signal.SIGCONT)
        assert list(await workers.call(Worker.read_log)) == [[1], [1]]


@pytest.mark.slow
def test_running_out_of_descriptors_is_a_clear_error(tmp_path):
    out, _ = run_program(
        tmp_path,
        """
        import resource, trio, meshcore

        async def main():
            async with meshcore.open_procs(40, config=meshcore.Config(host_timeout=0.5)) as procs:
                await procs.spawn(meshcore.Actor)

        for limits in [(30, 4096), (60, 60)]:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            try:
                trio.run(main)
            except meshcore.MeshError as error:
                print(str(error).lower())
        """,
    )
    assert ["too many open files" in line for line in out.splitlines()] == [True, True]


@pytest.mark.slow
def test_output_that_the_owners_terminal_cannot_show_is_escaped(tmp_path):
    source = """
        import trio, meshcore

        class Talker(meshcore.Actor):
            def __init__(self):
                print("caf\\xe9")

        async def main():
            async with meshcore.open_procs(1) as procs:
                await procs.spawn(Talker)

        trio.run(main)
        """
    out, _ = run_program(tmp_path, source, env={"PYTHONIOENCODING": "ascii"})
    assert out == "[0] caf\\xe9\n"


async def test_a_moment_without_descriptors_is_no_death():
    async def call_while_starved(_, other):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        async with anyio.create_task_group() as group:
            group.start_soon(other.call_one, Worker.note, "got through")
            await anyio.sleep(0.2)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    async with meshcore.open_procs(2) as procs:
        workers = await procs.spawn(Worker)
        await workers[0].call_one(Worker.run, call_while_starved, workers[1])
        assert await workers[1].call_one(Worker.read_log) == ["got through"]


async def test_a_worker_that_sends_what_cannot_be_read_is_killed_and_reported():
    def babble(_):
        for peer in meshcore.current_actor().node._core.remoting.peers.values():
            if peer.ref.pid == owner:
                peer.send(frames.ACTORS, b"\xc1")

    owner = os.getpid()
    with pytest.raises(meshcore.SupervisionError, match="sent a message that could not be read"):
        async with meshcore.open_procs(1) as procs:
            await (await procs.spawn(Worker)).try_call(Worker.run, babble)
            await anyio.sleep_forever()

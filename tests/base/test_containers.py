"""A process with no home, and one under a control group's limits."""

import os
import pathlib
import signal
import sys
from unittest import mock

import anyio
import pytest

import meshcore
from meshcore._agent.interpreter import thread_limits
from meshcore._base import cgroups
from meshcore._memory.copier import BLOCKING
from meshcore._memory.pool import Pool
from meshcore.launch import SSH, Command
from meshcore.store import open_store_server
from tests.support import Worker, until

MIB = 1 << 20


@pytest.mark.anyio
async def test_with_no_home_nothing_makes_a_folder_called_tilde(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    with pytest.raises(meshcore.AuthenticationError, match=r"HOME is not set\. Set MESHCORE_KEY"):
        await open_store_server().__aenter__()
    for use in [
        lambda: meshcore.open_procs(1, log_dir="~/logs"),
        lambda: meshcore.Config(trace="~/trace.json"),
        lambda: Command("env", ["a"], code=["~"]),
        lambda: SSH("~/hosts"),
    ]:
        with pytest.raises(meshcore.UsageError, match="needs a home folder"):
            use()
    assert os.listdir() == []


FILES = {
    "2": ("0::/pod/box", "pod/memory.max", "pod/memory.current", "inactive_file"),
    "1": (
        "4:memory:/host/sees/this\n3:cpu,cpuacct:/host/sees/this",
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


@pytest.fixture(params=FILES)
def use_memory(request, monkeypatch, tmp_path):
    """The files of a group with 64 MiB and half a core. It gives a way to say what is in use."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    groups, limit, usage, cache = FILES[request.param]
    write("cgroup", groups)
    write("pod/box/memory.max", "max")
    write("pod/box/cpu.max", "50000 100000")
    write("cpu/cpu.cfs_quota_us", 50000)
    write("cpu/cpu.cfs_period_us", 100000)
    write(limit, 64 * MIB)
    write(usage, 10 * MIB)
    write(pathlib.Path(usage).with_name("memory.stat"), f"anon 1\n{cache} {10 * MIB}")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_OWN_GROUPS", tmp_path / "cgroup")
    cgroups._memory_limits.cache_clear()
    yield lambda size: write(usage, size + 10 * MIB)
    cgroups._memory_limits.cache_clear()


def test_memory_and_threads_go_by_the_groups_limits(use_memory, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    use_memory(24 * MIB)
    assert (cgroups.memory(), cgroups.memory_left()) == (64 * MIB, 40 * MIB)
    assert thread_limits({}, 1)["OMP_NUM_THREADS"] == "1"


@pytest.mark.anyio
async def test_idle_memory_is_given_back_as_the_group_fills_up(use_memory):
    pool, dropped = Pool(BLOCKING, 1 << 40, lambda call: call(), cgroups.memory_left), []
    pool.on_drop = lambda block: dropped.append(block.size)
    async with anyio.create_task_group() as group:
        group.start_soon(pool.expire)
        await anyio.wait_all_tasks_blocked()
        pool.private(32 * MIB), pool.private(4 * MIB)
        assert dropped == [32 * MIB]
        use_memory(60 * MIB)  # by a neighbour
        await until(lambda: len(dropped) == 2)
        group.cancel_scope.cancel()
    pool.close()


@pytest.fixture
def events(monkeypatch, tmp_path):
    """The `memory.events` that a job's processes read."""
    (tmp_path / "cgroup").write_text("0::/\n")
    (events := tmp_path / "memory.events").write_text("oom_kill 5\n")  # before this job
    (tmp_path / "sitecustomize.py").write_text(
        "from meshcore._base import cgroups\n"
        f"cgroups._ROOT, cgroups._OWN_GROUPS = {str(tmp_path)!r}, {str(tmp_path / 'cgroup')!r}\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return events


@pytest.mark.anyio
async def test_a_kill_for_want_of_memory_explains_a_failed_preload(events, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "greedy.py").write_text(
        "import os, pathlib\n"
        "print('.' * 200_000, flush=True)  # which blocks until its agent is watching it\n"
        f"pathlib.Path({str(events)!r}).write_text('oom_kill 6')\n"
        "os.kill(os.getpid(), 9)\n"
    )
    with pytest.raises(meshcore.MeshError, match=r"cannot preload: .*OOMKilled"):
        await meshcore.open_procs(1, preload=["greedy"]).__aenter__()


@pytest.mark.anyio
async def test_a_kill_for_want_of_memory_explains_one_death(events):
    def die(_):
        print("one more batch", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    reasons = []
    async with meshcore.open_procs(3, on_failure=lambda failure: True) as procs:
        workers = await procs.spawn(Worker)
        for rank, kills in enumerate([5, 6, 6]):
            events.write_text(f"oom_kill {kills}\n")
            with pytest.raises(meshcore.ActorDied) as caught:
                await workers[rank].call_one(Worker.run, die)
            reasons.append(str(caught.value))
    assert ["OOMKilled" in reason for reason in reasons] == [False, True, False]
    assert all("SIGKILL" in reason and "one more batch" in reason for reason in reasons)

"""One suite for every launcher, each against the real thing."""

import json
import os
import pathlib
import re
import shutil
import signal
import sys

import pytest

from tests.launch.clusters import CLUSTERS, KEY, cluster
from tests.launch.control_plane import everything
from tests.launch.daemons import output_of, soon
from tests.support import ROOT, all_exit_within, program, run_program

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180)]

PRELUDE = """
import json, os, subprocess, sys, time
import numpy, trio, meshcore
from meshcore import launch

def make(**options):
    return {launcher}

class Worker(meshcore.Actor):
    @meshcore.endpoint
    async def run(self, fn, *args):
        result = fn(*args)
        return await result if hasattr(result, "__await__") else result

def pids():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    return [os.getpid(), os.getppid(), child.pid]
"""


@pytest.fixture(scope="module", params=CLUSTERS)
def real(request, tmp_path_factory):
    with cluster(request.param, tmp_path_factory.mktemp(request.param)) as (launcher, names):
        yield request.param, launcher, names


@pytest.fixture
def prelude(real, monkeypatch):
    monkeypatch.setenv("MESHCORE_KEY", KEY)
    yield PRELUDE.format(launcher=real[1])
    if real[0] == "slurm":  # G1: the job is released
        soon(lambda: not output_of("squeue", "-h"))
    if real[0] == "kubernetes":
        soon(lambda: not everything())


def run(*args):
    out, err = run_program(*args, timeout=150)
    return re.sub(r"meshcore-[0-9a-f]{10}-", "meshcore-JOB-", out), err


JOB = """
from meshcore.shuffle import open_shuffle

async def swap(array):
    async with open_shuffle("s", 4) as shuffle:
        await shuffle.insert(3 - meshcore.current_actor().rank, array)
        await shuffle.finish()
        return [int(c.sum()) async for _, chunks in shuffle.extract() async for c in chunks]

def look():
    import shipped.inner
    print("hello")
    names = ["HOST", "LOCAL", "CUDA_VISIBLE_DEVICES"]
    return shipped.inner.WORD, shipped.__file__, *map(os.environ.get, names)

async def main():
    env = lambda placement: {"HOST": placement.host, "LOCAL": placement.local_rank}
    launcher = make(code=[sys.argv[1]])
    policy = meshcore.Restart()
    async with meshcore.open_procs(4, launcher=launcher, env=env, on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        await mesh[3].try_call("run", os._exit, 1)
        await mesh.cast("run", int)
        sums = await mesh.call("run", swap, numpy.ones(10**6))
        looks = await mesh.call("run", look)
        report = [list(sums), list(looks), sum(await mesh.call("run", pids), [])]
    print(json.dumps(report))

trio.run(main) if sys.argv[2] == "trio" else __import__("asyncio").run(main())
"""


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
def test_a_job_runs_with_shipped_code_survives_a_restart_and_leaves_nothing(
    real, prelude, tmp_path, loop
):  # G1
    (package := tmp_path / "elsewhere" / "shipped").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "inner.py").write_text("WORD = 'carried'")
    out, err = run(tmp_path, prelude + JOB, package, loop)
    sums, looks, pids = json.loads(out.splitlines()[-1])
    words, files, hosts, local_ranks, gpus = zip(*looks, strict=True)
    assert sums == [[10**6]] * 4 and set(words) == {"carried"}
    assert list(hosts[::2]) == list(hosts[1::2]) == real[2] and local_ranks == ("0", "1") * 2
    assert real[0] != "ray" or sorted(gpus) == ["0", "0", "1", "1"]
    assert all(f"[{rank}] hello" in out for rank in range(4)) and "Traceback" not in err
    assert all_exit_within(0, pids) and not any(map(os.path.exists, files))


HOLD = """
async def main():
    async with meshcore.open_procs(2, launcher=make()) as procs:
        print(json.dumps(sum(await (await procs.spawn(Worker)).call("run", pids), [])))
        await trio.sleep_forever()

trio.run(main)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT], ids=lambda each: each.name)
def test_when_the_owner_is_ended_so_is_everything_on_every_host(real, prelude, tmp_path, how):  # G1
    with program(tmp_path, prelude + HOLD) as owner:
        pids = json.loads(owner.stdout.readline())
        for path in pathlib.Path("/proc").glob("[0-9]*/cmdline"):  # G10
            assert KEY not in output_of("cat", "-v", path)
        os.kill(owner.pid, how)
        assert all_exit_within(10 if real[0] == "ray" else 2, pids)
        owner.wait()


FAIL = """
async def main():
    async with meshcore.open_procs(2, launcher=make(python=sys.argv[1])):
        pass

try:
    trio.run(main)
except meshcore.MeshError as error:
    print(error)
"""


def test_a_host_that_cannot_start_is_named_with_its_launchers_words(real, prelude, tmp_path):
    out, _ = run(tmp_path, prelude + FAIL, "/no such/python")
    assert any(f"the agent on {name} could not be started" in out for name in real[2])
    assert re.search(r"/no such/python.*(No such file|not found)", out)


def test_another_release_is_refused_naming_both(prelude, tmp_path):
    shutil.copytree(ROOT / "meshcore", other := tmp_path / "other" / "meshcore")
    (other / "_base/release.py").write_text("RELEASE = '0.0.9'")
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\ncd {other.parent}\n{sys.executable} "$@"'
    )
    python.chmod(0o755)
    out, _ = run(tmp_path, prelude + FAIL, python)
    assert "this host has meshcore 0.0.9 on Python 3." in out and "the owner meshcore 0." in out


OUTLIVE = """
import signal

def where():
    return os.environ["HOST"], os.environ.get("SLURM_JOB_ID"), "wave" in sys.modules

async def main():
    notices, restarted = [], trio.Event()
    options = {"env": lambda it: {"HOST": it.host}, "gpus": 0.5}
    policy = meshcore.Restart(scope="mesh", on_restart=lambda _: restarted.set())
    responses = {"on_failure": policy, "on_notice": notices.append}
    launcher, config = make(python=sys.argv[1]), meshcore.Config(notice=1)
    async with (
        meshcore.open_hosts(launcher, spares=1, preload=["wave"], config=config) as hosts,
        meshcore.open_procs(1, launcher=hosts, **options, **responses) as procs,
    ):
        mesh = await procs.spawn(Worker)
        async with meshcore.open_pool(1, launcher=hosts, **options) as pool:
            places = [await it.call_one("run", where) for it in (mesh, await pool.spawn(Worker))]
        await mesh.call("run", lambda: subprocess.run(SIGTERM_TO_MY_HOST, shell=True))
        await restarted.wait()
        places.append(await mesh.call_one("run", where))
    print(json.dumps([places, [(it.host, it.signal.name, it.ranks) for it in notices]]))

# The template is the parent of the preloaded one.
SIGTERM_TO_MY_HOST = "kill $(cut -d' ' -f4 /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/stat)"
trio.run(main)
"""


def test_blocks_share_one_allocation_and_move_to_a_spare_after_a_notice(real, prelude, tmp_path):
    (python := tmp_path / "python").write_text(
        f'#!/bin/sh\nexport CUDA_VISIBLE_DEVICES=0\nexec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    out, err = run(tmp_path, prelude + OUTLIVE, python)
    places, notices = json.loads(out.splitlines()[-1])
    hosts, jobs, preloaded = zip(*places, strict=True)
    first, spare = real[2]
    assert hosts == (first, first, spare) and len(set(jobs)) == 1 and all(preloaded)
    assert notices == [[first, "SIGTERM", [0]]] and "Traceback" not in err


REPLACE = """
async def main():
    restarted = trio.Event()
    policy = meshcore.Restart(on_restart=lambda _: restarted.set())
    async with meshcore.open_procs(2, launcher=make(), on_failure=policy) as procs:
        mesh = await procs.spawn(Worker)
        before = await mesh.call("run", os.getppid)
        await mesh[1].try_call("run", lambda: (os.kill(os.getppid(), 9), time.sleep(60)))
        await restarted.wait()
        after = await mesh.call("run", os.getppid)
        print(after[0] == before[0], after[1] == before[1])

try:
    trio.run(main)
except meshcore.SupervisionError as error:
    print(error)
"""


def test_a_lost_host_is_replaced_if_the_launcher_can_get_another(real, prelude, tmp_path):
    out, _ = run(tmp_path, prelude + REPLACE)
    lost = f"was lost with its host, {real[2][1]}"
    assert ("True False" if real[0] in ("ray", "attach", "kubernetes") else lost) in out

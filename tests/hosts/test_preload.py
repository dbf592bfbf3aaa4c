import os
import signal
import sys
import textwrap

import anyio
import pytest
import threadpoolctl

import meshcore
from meshcore.launch import Local
from tests.gpu.support import build_standin
from tests.hosts.support import hosts_of, settled
from tests.support import Worker, marked_processes, run_program, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def module(tmp_path, monkeypatch):
    def write(source, name="loaded_early"):
        (tmp_path / f"{name}.py").write_text(
            f"import os\nPID = os.getpid()\n{textwrap.dedent(source)}"
        )
        return name

    monkeypatch.syspath_prepend(tmp_path)
    return write


def importer(_, name="loaded_early"):
    return getattr(sys.modules.get(name), "PID", None)


async def test_a_module_is_imported_once_for_all_workers_and_their_restarts(module, capsys):
    name = module("print('importing')")
    async with meshcore.open_procs(2, preload=[name]) as procs:
        mesh = await procs.spawn(Worker)
        first = await mesh.call("run", importer)
        await procs.restart()
        assert len({*first, *await mesh.call("run", importer)} - {None}) == 1
    assert capsys.readouterr().out.count("importing") == 1 and name not in sys.modules


@pytest.mark.slow
async def test_a_blocks_own_modules_are_added_to_its_hosts_and_to_no_other_block(module):  # G1
    async with meshcore.open_hosts(preload=module("")) as hosts:
        idle = marked_processes()
        async with (
            meshcore.open_procs(1, launcher=hosts, preload=module("", "own")) as first,
            meshcore.open_pool(1, launcher=hosts) as second,
        ):
            first, second = await first.spawn(Worker), await second.spawn(Worker)
            assert await first.call_one("run", importer, "own")
            assert await first.call_one("run", importer) and await second.call_one("run", importer)
            assert await second.call_one("run", importer, "own") is None
        await until(lambda: marked_processes() == idle)


REFUSED = {
    "import threading; threading.Thread(target=threading.Event().wait, name='poller').start()": (
        r"'loaded_early': importing it starts threads \(poller\)"
    ),
    "import faulthandler; faulthandler.dump_traceback_later(99)": "importing it starts threads",
    "import absent_module": "ModuleNotFoundError: No module named 'absent_module'",
    "raise SystemExit(3)": "SystemExit: 3",
    "import signal; print('last words', file=os.sys.stderr); signal.raise_signal(signal.SIGKILL)": (
        "was killed by SIGKILL; its last output: last words"
    ),
}


@pytest.mark.one_case
@pytest.mark.parametrize("source", REFUSED)
async def test_a_module_that_cannot_be_preloaded_is_a_clear_error_and_harms_no_host(module, source):
    async with meshcore.open_hosts() as hosts:
        with pytest.raises(meshcore.UsageError, match=f"cannot preload.*{REFUSED[source]}"):
            async with meshcore.open_procs(1, launcher=hosts, preload=[module(source)]):
                pass
        async with meshcore.open_procs(1, launcher=hosts) as procs:
            assert await (await procs.spawn(Worker)).call_one("run", importer) is None


@pytest.mark.heavy
def test_a_module_that_initialises_cuda_is_refused_and_a_host_has_the_drivers_gpus(
    module, tmp_path, monkeypatch
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    module("import ctypes; ctypes.CDLL('libcuda.so.1')", "loads")
    module("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "initialises")
    source = """
        import meshcore

        with meshcore.open_hosts(preload=["loads"]) as hosts:
            print(hosts.gpus)
            try:
                meshcore.open_procs(1, launcher=hosts, preload=["initialises"]).__enter__()
            except meshcore.UsageError as error:
                print(error)
    """
    out, _ = run_program(tmp_path, source, env={"LD_LIBRARY_PATH": str(build_standin(tmp_path))})
    assert out.startswith("('0', '1')\ncannot preload 'initialises': importing it initialises CUDA")


@pytest.mark.slow
async def test_an_import_that_never_ends_can_be_cancelled(module, tmp_path):  # G1
    name = module(f"import time; open('{tmp_path}/began', 'w'); time.sleep(600)")

    async def open_one():
        async with meshcore.open_procs(1, preload=[name]):
            pytest.fail("it has started")

    async with anyio.create_task_group() as group:
        group.start_soon(open_one)
        await until((tmp_path / "began").exists)
        group.cancel_scope.cancel()
    assert not marked_processes()


async def test_workers_have_their_own_random_numbers_and_their_share_of_the_cores():
    def look(_):
        import numpy

        pools = threadpoolctl.threadpool_info()
        return numpy.random.rand(), {each["num_threads"] for each in pools}

    modules, env = ["numpy.random", "pandas"], lambda it: {"OMP_NUM_THREADS": it.rank + 1}
    async with meshcore.open_procs(2, preload=modules, env=env) as procs:
        numbers, threads = zip(*await (await procs.spawn(Worker)).call("run", look), strict=True)
    assert numbers[0] != numbers[1] and threads == ({1}, {2})


@pytest.mark.slow
async def test_a_modules_seeds_handlers_and_folders_stay(module, tmp_path):
    def look(_):
        it = sys.modules[name]
        kept = signal.getsignal(signal.SIGUSR1) is print, os.path.isdir(it.FOLDER.name)
        return it.numpy.random.rand(), it.random.random(), kept

    name = module(f"""
        import numpy, random, signal, tempfile
        numpy.random.seed(7), random.seed(7), signal.signal(signal.SIGUSR1, print)
        FOLDER = tempfile.TemporaryDirectory(dir="{tmp_path}")
    """)
    async with meshcore.open_procs(2, preload=[name]) as procs:
        mesh = await procs.spawn(Worker)
        await procs[0].restart()
        first, second = await mesh.call("run", look)
    assert first == second and first[2] == (True, True)


@pytest.mark.slow
async def test_the_users_own_module_sees_its_workers_gpus(module, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    name = module("GPUS = os.environ['CUDA_VISIBLE_DEVICES']")
    async with meshcore.open_procs(2, preload=[name], gpus=1) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh.call("run", lambda _: sys.modules[name].GPUS) == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("env", [{"MODE": "a"}, lambda it: {"MODE": "a"}], ids=["fixed", "by rank"])
async def test_a_module_sees_the_environment_that_it_would_have_in_its_worker(module, env, capsys):
    name = module("MODE = os.getenv('MODE')")
    async with meshcore.open_procs(1, preload=[name], env=env) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh.call_one("run", lambda _: sys.modules[name].MODE) == "a"
    assert ("since an import has read MODE" in capsys.readouterr().err) == callable(env)


@pytest.mark.slow
async def test_the_death_of_the_preloaded_template_is_the_loss_of_its_host(module):  # G6
    async with (
        meshcore.open_hosts(Local(2), spares=1, preload=[module("")]) as hosts,
        meshcore.open_procs(1, launcher=hosts, on_failure=meshcore.Restart()) as procs,
    ):
        mesh = await procs.spawn(Worker)
        os.kill(await mesh.call_one("run", importer), signal.SIGKILL)

        async def has_moved():
            return await hosts_of(mesh) == [1]

        await settled(has_moved)

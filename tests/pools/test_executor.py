"""`Executor`, by itself and under what takes one."""

import asyncio
import concurrent.futures
import gc
import os
import pathlib
import signal
import sys
import threading

import pytest

import meshcore
from tests.support import all_exit_within, program, run_program


def test_it_takes_a_scripts_functions_with_no_guard_and_finishes_at_exit(tmp_path):
    source = """
        import time, meshcore
        SCALE = None
        def set_up(scale):
            global SCALE
            SCALE = scale
        def scaled(x, y): return (x + y) * SCALE
        executor = meshcore.Executor(2, initializer=set_up, initargs=[10])
        print(list(executor.map(scaled, range(5), range(9), chunksize=2)))
        executor.submit(lambda: time.sleep(0.2) or print("last", SCALE))
    """
    assert run_program(tmp_path, source) == ("[0, 20, 40, 60, 80]\nlast 10\n", "")


def test_a_dead_worker_fails_only_the_task_that_it_was_running():
    with meshcore.Executor(2) as executor:
        futures = [executor.submit(os._exit if n % 5 == 0 else int, n) for n in range(50)]
        exits, unfit = executor.submit(sys.exit, 3), executor.submit(id, threading.Lock())
    for number, future in enumerate(futures):
        if number % 5:
            assert future.result() == number
        else:
            assert f"exited with code {number}" in str(future.exception())
    assert exits.exception().code == 3
    assert isinstance(unfit.exception(), meshcore.SerializationError)


@pytest.mark.parametrize("kind", [StopIteration, asyncio.CancelledError])
def test_what_would_end_an_iterator_or_a_task_comes_back_as_it_is(kind):
    def fail_at_two(number):
        if number == 2:
            raise kind
        return number

    with meshcore.Executor(1) as executor:
        assert type(executor.submit(fail_at_two, 2).exception()) is kind
        with pytest.raises((kind, RuntimeError)):
            list(executor.map(fail_at_two, range(8), chunksize=4))


def test_a_failed_pool_breaks_every_future():  # G6
    with meshcore.Executor(1, initializer=lambda: 1 / 0) as executor:
        futures = [executor.submit(int) for _ in range(3)]
        futures.pop().cancel()
        for future in futures:
            with pytest.raises(concurrent.futures.BrokenExecutor, match="ZeroDivisionError"):
                future.result()
        with pytest.raises(concurrent.futures.BrokenExecutor):
            executor.submit(int)


def test_it_works_under_asyncio_and_ends_when_it_is_dropped():  # G1
    async def main():
        return await asyncio.get_running_loop().run_in_executor(meshcore.Executor(1), os.getpid)

    pid = asyncio.run(main())
    gc.collect()
    assert pid != os.getpid() and all_exit_within(10, [pid])


@pytest.mark.heavy
def test_it_is_a_scheduler_for_dask():
    import dask
    import dask.array

    with meshcore.Executor(2) as executor:
        total = dask.array.arange(10_000, chunks=500).map_blocks(lambda block: block * 2).sum()
        pid = dask.delayed(os.getpid)()
        total, pid = dask.compute(total, pid, scheduler=executor)
    assert total == 9_999 * 10_000 and pid != os.getpid()


SUITE = pathlib.Path("/usr/lib/python3.11/test")  # from Debian's libpython3.11-testsuite
# Some of its tests start a Python that imports the executor from concurrent.futures, by its name.
SITE = f"""
import concurrent.futures, importlib.util, sys

class Finder:
    def find_spec(name, path, target):
        if name == "test":
            return importlib.util.spec_from_file_location(name, "{SUITE}/__init__.py")

def find(name):
    if name == "MeshExecutor":
        import meshcore
        return type(name, (meshcore.Executor,), {{}})
    return standard(name)

sys.meta_path.insert(0, Finder)
standard, concurrent.futures.__getattr__ = concurrent.futures.__getattr__, find
"""


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_it_passes_the_generic_executor_tests_of_cpython(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    source = f"""
        import concurrent.futures, unittest
        from test import test_concurrent_futures as suite
        from test.support import script_helper

        assert suite.__file__.startswith("{SUITE}")
        script_helper.interpreter_requires_environment = lambda: True  # so, no -I

        class Ours(suite.ExecutorMixin):
            executor_type = concurrent.futures.MeshExecutor

        generic = "ExecutorTest ExecutorShutdownTest WaitTests AsCompletedTests InitializerMixin"
        for name in [*generic.split(), "FailingInitializerMixin"]:
            globals()[name] = type(name, (getattr(suite, name), Ours, suite.BaseTestCase), {{}})
        result = unittest.main(exit=False).result
        print(result.testsRun, result.wasSuccessful(), len(result.skipped))
    """
    out, err = run_program(tmp_path, source, env={"PYTHONPATH": str(tmp_path)}, timeout=280)
    count, *rest = out.split()[-3:]
    assert int(count) >= 28 and rest == ["True", "0"], err


@pytest.mark.parametrize("how", ["with executor:", "if True:"])
def test_one_ctrl_c_ends_its_tasks(tmp_path, how):
    source = f"""
        import time, meshcore
        executor = meshcore.Executor(1, config=meshcore.Config(grace=0.1))
        {how}
            list(executor.map(lambda _: print("running") or time.sleep(1000), range(3)))
    """
    with program(tmp_path, source) as process:
        assert process.stdout.readline() == "running\n"
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert out == "" and "KeyboardInterrupt" in err


def test_a_managers_proxy_works_in_a_task(tmp_path):
    source = """
        import multiprocessing, meshcore
        context = multiprocessing.get_context("fork")
        with context.Manager() as manager, meshcore.Executor(1) as executor:
            executor.submit((queue := manager.Queue()).put, 5).result()
            print(queue.get())
    """
    assert run_program(tmp_path, source)[0] == "5\n"

"""`Executor`, by itself and under what takes one."""

import asyncio
import concurrent.futures
import gc
import os
import pathlib
import sys
import threading

import pytest

import meshcore
from tests.support import all_exit_within, run_program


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
    count, *rest = out.split()
    assert int(count) >= 28 and rest == ["True", "0"], err

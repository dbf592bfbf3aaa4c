import subprocess
import sys

TESTS = """
import pytest, pytest_asyncio, meshcore

class Adder(meshcore.Actor):
    @meshcore.endpoint
    def add(self, a, b):
        return a + b

@pytest_asyncio.fixture
async def procs():
    async with meshcore.open_procs(1) as procs:
        yield procs

@pytest_asyncio.fixture
async def barrier(procs):
    from meshcore.sync import open_barrier
    async with open_barrier(1) as barrier:
        yield barrier

@pytest.mark.asyncio
async def test_it(procs, barrier):
    assert await (await procs.spawn(Adder)).call_one(Adder.add, 1, 2) == 3
    assert await barrier.wait(0) == 0
"""


def test_fixtures_may_yield_inside_blocks(tmp_path):
    (tmp_path / "test_user.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout

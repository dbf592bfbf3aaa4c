"""meshcore inside other programs: a real notebook kernel, and the examples under real uvicorn."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest
from jupyter_client import AsyncKernelManager

from tests.cli.support import eventually
from tests.support import ROOT, all_exit_within, marked_processes


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    manager = AsyncKernelManager(ip="127.0.0.1")

    async def start():
        await manager.start_kernel(cwd=tmp_path)
        (client := manager.client()).start_channels()
        await client.wait_for_ready(40)
        return client

    async def execute(cell, interrupt_at):
        """What the cell prints, and its error."""
        said, id = "", client.execute(cell, stop_on_error=False)
        while True:
            message = await client.get_iopub_msg(timeout=30)
            content = message["content"]
            if message["parent_header"].get("msg_id") != id:
                continue
            if content.get("execution_state") == "idle":
                return said
            said += content.get("text") or content.get("evalue") or content.get("ename") or ""
            if interrupt_at and interrupt_at in said:
                interrupt_at = await manager.interrupt_kernel()

    with asyncio.Runner() as runner:
        client = runner.run(start())
        try:
            yield (
                lambda cell, interrupt_at=None: runner.run(execute(cell, interrupt_at)),
                lambda: runner.run(manager.shutdown_kernel()),
            )
        finally:
            client.stop_channels()
            if manager.has_kernel:
                runner.run(manager.shutdown_kernel(now=True))
            client.context.destroy()


CLASS = """
class A(meshcore.Actor):
    state = "new"
    @meshcore.endpoint
    async def get(self): return {}, self.state
    @meshcore.endpoint
    async def pid(self): return os.getpid()
    @meshcore.endpoint
    async def stall(self):
        try:
            print("stalling")
            await trio.sleep_forever()
        finally:
            self.state = "cancelled"
"""


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_a_portal_lasts_across_a_notebooks_cells(kernel):
    run, shut_down = kernel
    start = "procs = portal.enter(meshcore.open_procs(2))"
    assert run(f"import meshcore, os, trio; portal = meshcore.Portal(); {start}") == ""
    assert run(CLASS.format(1) + "old = portal.run(procs.spawn, A)") == ""
    assert run(CLASS.format(2) + "new = portal.run(procs.spawn, A)") == ""
    both = "print(*(portal.run(mesh[0].call_one, A.get) for mesh in (old, new)))"
    assert run(both) == "(1, 'new') (2, 'new')\n"

    assert run("portal.run(new[0].call, A.stall)", "stalling") == "[0] stalling\nKeyboardInterrupt"
    assert run(both) == "(1, 'new') (2, 'cancelled')\n"

    pids = list(map(int, run("print(*portal.run(new.call, A.pid))").split()))
    os.kill(pids[1], signal.SIGKILL)
    assert all_exit_within(10, pids)
    assert re.fullmatch(rf"A\[1\] on .* \(pid {pids[1]}\) was killed by SIGKILL", run(both))
    assert (
        run(f"{start}; old = new = portal.run(procs.spawn, A); {both}") == "(2, 'new') (2, 'new')\n"
    )

    pids = [pid for pid, _ in marked_processes()]
    shut_down()
    assert len(pids) == 5 and all_exit_within(5, pids)


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_blocking_handles_and_async_blocks_last_across_a_notebooks_cells(kernel):
    run, _ = kernel
    assert run("import asyncio, contextlib, meshcore, os, trio" + CLASS.format(1)) == ""
    whole = "with meshcore.open_procs(1) as procs: print(procs.spawn(A).call_one(A.get))"
    assert run(whole) == "(1, 'new')\n"

    enter = "procs = await stack.enter_async_context(meshcore.open_procs(1))"
    assert run(f"stack = contextlib.AsyncExitStack(); {enter}") == ""
    assert run("async with meshcore.lend(b''): mesh = await procs.spawn(A)") == ""
    pid = int(run("print(await mesh.call_one(A.pid))"))
    assert run("await stack.aclose()") == "" and all_exit_within(0.1, [pid])

    assert run("mesh = meshcore.Portal().enter(meshcore.open_procs(1)).blocking.spawn(A)") == ""
    assert run("mesh.call(A.stall)", "stalling") == "[0] stalling\nKeyboardInterrupt"
    assert run("with meshcore.lend(b''): print(mesh.call_one(A.get))") == "(1, 'cancelled')\n"


@pytest.mark.timeout(120)
def test_a_notebooks_tracebacks_have_source_and_autoreload_reaches_workers(kernel, tmp_path):
    run, _ = kernel
    module = (
        "import meshcore\nclass M(meshcore.Actor):\n  @meshcore.endpoint\n  def get(s): return "
    )
    (file := tmp_path / "edited.py").write_text(f"{module}1")
    start = (
        "import meshcore; portal = meshcore.Portal(); procs = portal.enter(meshcore.open_procs(1))"
    )
    assert run(f"%load_ext autoreload\n%autoreload 2\nfrom edited import M\n{start}") == ""
    use = "print(portal.run(portal.run(procs.spawn, M).call_one, M.get))"
    assert run(use) == "1\n"
    file.write_text(f"{module}22")
    os.utime(file, (later := file.stat().st_mtime + 2, later))
    assert run(use) == "22\n"

    assert (
        run("class B(meshcore.Actor):\n  @meshcore.endpoint\n  def get(s): return {}['odd']") == ""
    )
    failed = "portal.run(portal.run(procs.spawn, B).try_call, B.get)[0]"
    assert "def get(s): return {}['odd']" in run(f"print({failed}.__notes__[0])")


@pytest.fixture
def service():
    command = [sys.executable, ROOT / "docs/examples/serve.py", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in server.stderr)))[0]
            with httpx.Client(base_url=url, timeout=20, trust_env=False) as client:
                yield server, client
        finally:
            server.kill()


def workers(client):
    return client.get("/health").json().get("workers")


def test_the_service_streams_cancels_restarts_and_stops(service):
    server, client = service
    *words, last = map(json.loads, client.get("/generate?prompt=a&words=5").iter_lines())
    assert [list(word) for word in words] == [["word"]] * 5 and last == {"done": True}
    assert client.get("/generate?prompt=a&words=-1").status_code == 422

    with client.stream("GET", "/generate?prompt=a&words=100000") as response:
        assert "word" in next(lines := response.iter_lines())
        assert sorted(each["running"] for each in workers(client)) == [0, 1]
    eventually(lambda: workers(client), lambda all: not any(each["running"] for each in all))

    with client.stream("GET", "/generate?prompt=a&words=100000") as response:
        next(lines := response.iter_lines())
        (victim,) = (each["pid"] for each in workers(client) if each["running"])
        os.kill(victim, signal.SIGKILL)
        assert "was killed by SIGKILL" in json.loads([*lines][-1])["error"]
    pids = [each["pid"] for each in eventually(lambda: workers(client), bool)]
    assert len(pids) == 2 and victim not in pids
    assert all("done" in client.get("/generate?prompt=b&words=1").text for _ in pids)

    server.send_signal(signal.SIGTERM)
    assert "Traceback" not in server.stderr.read() and all_exit_within(5, pids)


@pytest.mark.slow
def test_the_services_health_says_when_the_pool_is_past_its_restarts(service):
    def is_settled(response):
        return response.status_code == 200 or "past the limit" in response.text

    # A check that is sent before a death is known makes that one during a request, so not counted.
    (_, client), kills = service, 0
    while (response := eventually(lambda: client.get("/health"), is_settled)).status_code == 200:
        os.kill(pid := response.json()["workers"][0]["pid"], signal.SIGKILL)
        assert all_exit_within(5, [pid]) and (kills := kills + 1) < 50
    assert response.status_code == 503 and kills >= 4


@pytest.mark.slow
def test_the_rl_loop_learns_and_its_crashed_generator_comes_back_current():
    done = subprocess.run(
        [sys.executable, ROOT / "docs/examples/rl_loop.py"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "Generator[1]" in done.stderr, done.stderr
    assert "generator 1 is back, with version 5: the learner's weights" in done.stdout
    rounds = re.findall(r"round (\d): versions (.*), best action (\d+)%", done.stdout)
    assert [json.loads(it[1]) for it in rounds] == [[n] * (2 if n == 5 else 3) for n in range(10)]
    assert int(rounds[0][2]) < 40 and int(rounds[-1][2]) > 95

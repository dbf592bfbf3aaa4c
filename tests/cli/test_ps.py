import json
import os
import pathlib
import re
import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cli.support import COMMAND, command, eventually, job, processes, terminal, why
from tests.support import all_exit_within

pytestmark = pytest.mark.one_case

BACKENDS = pytest.mark.parametrize("backend", ["trio", "asyncio"])

FIVE_STATES = """
class Trainer(Actor):
    @endpoint
    async def step(self):
        match current_actor().rank:
            case 1: await anyio.sleep_forever()
            case 2: time.sleep(1000)
            case 3: ctypes.PyDLL(None).sleep(1000)
            case 4: os.kill(os.getpid(), signal.SIGSTOP)

async def main():
    async with meshcore.open_procs(5, launcher=Local(2)) as procs:
        trainers = await procs.spawn(Trainer)
        for _ in range(4):
            await trainers.cast(Trainer.step)
        print(procs.node.address)
        await anyio.sleep_forever()
"""
IDLE = """
class Idle(Actor): pass

async def main():
    async with meshcore.open_procs({"dp": 1, "tp": 2}, on_failure=lambda _: None) as procs:
        await procs.options(name="[bold]:smile:[/] \\\\[x]").spawn(Idle)
        print(procs.node.address)
        await anyio.sleep_forever()
"""


def runtime_files():
    return list(pathlib.Path(os.environ["XDG_RUNTIME_DIR"], "meshcore").iterdir())


@BACKENDS
def test_it_answers_for_workers_that_are_idle_waiting_busy_silent_or_stopped(tmp_path, backend):
    states = ["running", "running", "running", "busy", "holds the GIL", "stopped"]
    with job(tmp_path, FIVE_STATES, backend) as owner:
        found = eventually(processes, lambda it: [p["state"] for p in it.values()] == states)
        table = command("ps")
    assert found.pop("owner")["pid"] == owner.pid
    for rank, process in enumerate(found.values()):
        (actor,) = process["actors"]
        assert process["name"] == f"worker[{rank}]" and 5e6 < process["memory"] < 5e8
        assert (actor["name"], actor["mesh"], actor["rank"]) == (
            f"Trainer[{rank}]",
            "Trainer",
            rank,
        )
        assert (actor["state"], actor["mailbox"]) == (("handling", 3) if rank else ("idle", 0))
        assert [each["name"] for each in actor["handlers"]] == ["step"] * bool(rank)
        assert all(0 < each["age"] < 60 for each in actor["handlers"])
    assert re.search(rf"worker\[4\] +{process['pid']} +stopped +\d+ MB\n", table)
    assert re.search(r"Trainer\[4\] +handling +step +[\d.]+ s +3\n", table)
    assert len(re.findall(r"(?m)^    \S+/[01]$", table)) == 2


@pytest.mark.parametrize("how", ["stopped", "holds the GIL", "busy"])
def test_it_reaches_the_workers_of_an_owner_that_cannot_answer(tmp_path, how):  # G8
    jam = {
        "stopped": "os.kill(os.getpid(), signal.SIGSTOP)",
        "holds the GIL": "ctypes.PyDLL(None).sleep(1000)",
        "busy": "time.sleep(1000)",
    }
    with job(tmp_path, IDLE.replace("await anyio.sleep_forever()", jam[how])):
        found = eventually(processes, lambda it: it["owner"]["state"] == how)
    assert found["worker[dp=0, tp=1]"]["actors"][0]["state"] == "idle"


@pytest.mark.slow
def test_names_stay_text_and_a_dead_worker_is_shown_with_its_cause(tmp_path):
    with job(tmp_path, IDLE):
        os.kill(processes()["worker[dp=0, tp=0]"]["pid"], signal.SIGKILL)
        table = eventually(lambda: command("ps"), lambda out: " dead" in out)
    assert "[bold]:smile:[/] \\[x][dp=0, tp=1]" in table
    assert "worker[dp=0, tp=0] was killed by SIGKILL" in table


@pytest.mark.slow
def test_nested_blocks_and_the_owners_own_actors_are_in_the_tree(tmp_path):
    source = """
    class Leaf(Actor): pass

    class Branch(Actor):
        @endpoint
        async def grow(self):
            async with meshcore.open_procs(1) as procs:
                await procs.spawn(Leaf)
                print("ready")
                await anyio.sleep_forever()

    async def main():
        async with meshcore.open_procs(1) as procs:
            for _ in range(40):
                await procs.node.spawn(Leaf)
            await (await procs.node.spawn(Leaf)).aclose()
            await (await procs.spawn(Branch)).call(Branch.grow)
    """
    with job(tmp_path, source) as owner:
        found = processes()
        os.kill(owner.pid, signal.SIGSTOP)
        stopped = eventually(processes, lambda it: it["owner"]["state"] == "stopped")
    for each in (found, stopped):
        actors = {name: [actor["name"] for actor in it["actors"]] for name, it in each.items()}
        assert actors == {
            "owner": ["Leaf[0]"] * 40,
            "worker[0]": ["Branch[0]"],
            "worker[0]/worker[0]": ["Leaf[0]"],
        }


@pytest.mark.slow
def test_jobs_are_found_by_a_private_file_which_goes_with_them(tmp_path):  # G1, G10
    assert "no meshcore job" in command("ps") and "no meshcore job" in command("why")
    with job(tmp_path, IDLE) as one, job(tmp_path, IDLE) as two:
        assert {stat.S_IMODE(path.stat().st_mode) for path in runtime_files()} == {0o600}
        jobs = json.loads(command("ps", "--json"))["jobs"]
        assert {each["address"] for each in jobs} == {one.said, two.said}
        for given in (one.pid, one.said, f" {one.said.replace('unix', 'UNIX')}\r\n"):
            assert processes(given)["owner"]["pid"] == one.pid
        one.send_signal(signal.SIGINT)
        one.wait()
        assert len(runtime_files()) == 1
        two.kill()
        assert all_exit_within(5, [two.pid]) and len(runtime_files()) == 1
    runtime_files()[0].with_name("1-rubbish.json").write_bytes(b"\xff{")
    assert json.loads(command("ps", "--json")) == {"jobs": []}
    assert runtime_files() == []


@pytest.mark.slow
def test_a_forked_child_does_not_keep_a_dead_job_listed(tmp_path):
    source = """
    async def main():
        async with meshcore.open_node():
            if not (child := os.fork()):
                time.sleep(1000)
            print(child)
            os._exit(0)
    """
    with job(tmp_path, source) as owner:
        try:
            owner.wait()
            assert "no meshcore job" in command("ps")
        finally:
            os.kill(int(owner.said), signal.SIGKILL)


def test_a_folder_that_others_can_write_in_gets_no_key_and_the_job_runs(tmp_path):  # G10
    (folder := pathlib.Path(os.environ["XDG_RUNTIME_DIR"], "meshcore")).mkdir()
    folder.chmod(0o777)
    with job(tmp_path, IDLE) as owner:
        assert "only this user can write in" in owner.stderr.readline()
        assert runtime_files() == []
        assert processes(owner.said)["owner"]["pid"] == owner.pid  # by the shared key


@pytest.mark.slow
def test_an_address_with_no_file_needs_the_shared_key(tmp_path, monkeypatch):  # G10
    source = """
    async def main():
        async with meshcore.open_node("127.0.0.1:0") as node, meshcore.open_procs(1):
            print(node.address)
            await anyio.sleep_forever()
    """
    monkeypatch.setenv("MESHCORE_KEY", "right")
    with job(tmp_path, source) as owner:
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        assert list(processes(owner.said)) == ["owner", "worker[0]"]
        assert "different key" in command("ps", owner.said, code=1, env={"MESHCORE_KEY": "wrong"})


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("nonsense", "is not an address"),
        ("", "is not an address"),
        ("999999999", "no meshcore job of yours has the pid"),
        ("unix:@meshcore-gone", "no connection to unix:@meshcore-gone within 3 s"),
    ],
)
def test_a_bad_address_gets_a_line_that_says_so(address, words):
    said = command("ps", address, code=1)
    assert words in said and "Traceback" not in said


@pytest.mark.slow
def test_looking_disturbs_no_call_and_no_sleep(tmp_path):
    source = """
    class A(Actor):
        @endpoint
        async def echo(self, n): return n
        @endpoint
        async def nap(self): return ctypes.PyDLL(None).usleep(4_000_000)

    async def main():
        async with meshcore.open_procs(2) as procs, anyio.create_task_group() as group:
            mesh = await procs.spawn(A)
            async def chatter():
                for n in range(10**9):
                    assert await mesh[0].call_one(A.echo, n) == n
            for _ in range(20):
                group.start_soon(chatter)
            print("ready")
            print(await mesh[1].call_one(A.nap))
            group.cancel_scope.cancel()
    """
    with job(tmp_path, source) as owner:
        while owner.poll() is None:
            command("why")
        assert (owner.returncode, *owner.communicate()) == (0, "0\n", "")


@pytest.mark.slow
def test_the_loop_goes_on_while_a_report_on_many_handlers_is_written(tmp_path):
    source = """
    from meshcore._actors.diagnostics import activities

    class A(Actor):
        @endpoint(concurrent=True)
        async def wait(self):
            await anyio.sleep_forever()

    async def main():
        describe, turn, turns = activities.Describer.describe, 0, set()
        activities.Describer.describe = lambda *args: turns.add(turn) or describe(*args)
        async with meshcore.open_node(config=meshcore.Config(window=5000)) as node:
            actor = await node.spawn(A)
            for _ in range(3000):
                await actor.cast(A.wait)
            print("ready")
            while len(turns) < 5:
                turn += 1
                await anyio.sleep(0)
            print("it took turns")
            await anyio.sleep_forever()
    """
    with job(tmp_path, source) as owner:
        why("(3000 handlers)")
        assert len(processes()["owner"]["actors"][0]["handlers"]) == 3000
        owner.kill()
        assert owner.stdout.read() == "it took turns\n"


@pytest.mark.slow
def test_many_threads_that_take_turns_at_the_gil_are_not_taken_for_one_that_keeps_it(
    tmp_path,
):  # G9
    source = """
    import threading

    def churn(depth=0):
        while not depth:
            churn(30)
        return depth == 1 or churn(depth - 1)

    class A(Actor):
        @endpoint
        async def start(self):
            for _ in range(40):
                threading.Thread(target=churn, daemon=True).start()

    async def main():
        sys.argv.append(3)
        async with meshcore.open_procs(1) as procs:
            await (await procs.spawn(A)).cast(A.start)
            print("ready")
            await anyio.sleep_forever()
    """
    with job(tmp_path, source) as owner, ThreadPoolExecutor(3) as askers:
        assert not any("GIL" in out for out in askers.map(command, ["why"] * 3))
        assert owner.poll() is None


def test_a_narrow_terminal_gets_whole_words_and_every_fact(tmp_path):
    source = """
    class ParameterServer(Actor):
        @endpoint
        async def apply_gradients(self):
            await anyio.sleep_forever()

    async def main():
        async with meshcore.open_procs({"dp": 1, "tp": 2}) as procs:
            servers = await procs.spawn(ParameterServer)
            for _ in range(11):
                await servers.cast(ParameterServer.apply_gradients)
            print("ready")
            await anyio.sleep_forever()
    """

    def look(tool="ps"):
        with terminal(tmp_path, *COMMAND, tool, size=(50, 50)) as child:
            return child.read().splitlines()[1:]

    with job(tmp_path, source):
        lines = eventually(look, lambda lines: "".join(lines).count("10 queued") == 2)
        waits = look("why")
    assert max(map(len, lines + waits)) <= 50 and "ParameterServer.apply_gradients," in "\n".join(
        waits
    )
    text = " ".join(" ".join(lines).split())
    assert re.search(r"worker\[dp=0, tp=1\]: pid \d+, running, \d+ MB", text)
    assert re.search(r"ParameterServer\[dp=0, tp=1\]: in apply_gradients for [\d.]+ s, 10 q", text)

import re
import sys

import anyio
import pexpect
import pytest

from meshcore._procs.console import _Console
from tests.cli.support import script, terminal
from tests.support import program

pytestmark = pytest.mark.one_case

SOURCE = """
class A(Actor):
    @endpoint
    async def waits(self, x):
        rank = current_actor().rank
        breakpoint()
        await anyio.sleep(0.01)
        x += rank
        return x

    @endpoint
    def blocks(self, x):
        rank = current_actor().rank
        breakpoint()
        time.sleep(0.01)
        x += rank
        return x

    @endpoint
    async def nests(self, x):
        async with meshcore.open_procs(1) as procs:
            return await (await procs.spawn(A)).call_one(A.waits, x)

async def main():
    async with meshcore.open_procs(2, launcher=Local(2), on_failure=lambda _: None) as procs:
        mesh = await procs.spawn(A)
        print("results", list(await mesh.try_call(sys.argv[1], 10)))
"""


def say(child, line):
    child.sendline(line)
    child.expect_exact("(Pdb) ")
    return child.before.replace("\r", "").partition("\n")[2]


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
@pytest.mark.parametrize("method", ["waits", "blocks"])
def test_ranks_take_turns_at_the_owners_terminal(tmp_path, backend, method):
    (tmp_path / "job.py").write_text(script(SOURCE, backend))
    with terminal(tmp_path, sys.executable, tmp_path / "job.py", method) as child:
        child.expect(r"A\[(\d)\] on \S+ \(pid \d+\) is at a breakpoint")
        first = child.match[1]
        child.expect("waits at a breakpoint")
        child.sendline("p 'in' + 'step'")
        child.expect(r"instep'\s+\(Pdb\) ")
        assert say(child, "where").count("job.py") == 1
        while "-> return x" not in (said := say(child, "next")):
            assert "is at a breakpoint" not in said and "meshcore/" not in said
        assert say(child, "p rank") == f"{first}\n"
        say(child, "x += 100")
        while "is at a breakpoint" not in (said := say(child, "next")):  # off the handler's end
            assert "meshcore/" not in said
        assert say(child, "p rank") == f"{1 - int(first)}\n"
        child.sendline("continue")
        child.expect(pexpect.EOF)
    assert ("results [110, 11]" if first == "0" else "results [10, 111]") in child.before


@pytest.mark.anyio
async def test_of_two_that_come_together_the_one_with_the_terminal_is_named_first(capsys):
    async def take_a_turn(who):
        async for _ in console.turn(who):
            pass

    console = _Console(None, None)
    async with anyio.create_task_group() as group:
        for who in "AB":
            group.start_soon(take_a_turn, who)
        await anyio.wait_all_tasks_blocked()
        group.cancel_scope.cancel()
    said = [line[2:] for line in capsys.readouterr().out.splitlines()]
    assert said == ["is at a breakpoint", "waits at a breakpoint"]


@pytest.mark.parametrize(
    ("method", "typed", "results"),
    [
        ("nests", "x = 1\r\nc\r\nx = 1\nc\n", ["1", "1"]),
        ("waits", "", ["10", "11"]),
        ("blocks", "quit\nquit\n", ["BdbQuit", "BdbQuit"]),
        ("waits", "!os._exit(1)\n!x = -rank\nc\n", ["0", "ActorDied"]),
    ],
    ids=["nested", "no input", "quit", "a death frees the terminal"],
)
def test_with_piped_input(tmp_path, method, typed, results):
    source = script(SOURCE).replace("rank = current", "os.getpid(); rank = current")
    source = source.replace("launcher=Local(2), ", "")
    source = source.replace("list(await", "[repr(r).split('(')[0] for r in await").replace(
        "10)))", "10)])"
    )
    with program(tmp_path, source, method) as process:
        out, err = process.communicate(typed, timeout=40)
    assert sorted(re.findall(r"'(\w+)'", out.rpartition("results")[2])) == results, out + err
    assert ("input has ended" in out) == (not typed)


@pytest.mark.slow
def test_pythonbreakpoint_turns_it_off(tmp_path):
    with program(tmp_path, script(SOURCE), "waits", env={"PYTHONBREAKPOINT": "0"}) as process:
        assert process.communicate("", timeout=40) == ("results [10, 11]\n", "")

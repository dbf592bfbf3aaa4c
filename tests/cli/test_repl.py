import os
import re
import signal

import pexpect
import pytest

from tests.cli.support import COMMAND, command, job, terminal
from tests.manual import DOCS, blocks
from tests.support import all_exit_within, marked_processes

CLASS = """\
class A(meshcore.Actor):
    cancelled = 0
    @meshcore.endpoint
    async def rank(self):
        return meshcore.current_actor().rank * 11
    @meshcore.endpoint
    async def stall(self):
        try:
            print("stall" + "ing")
            await anyio.sleep_forever()
        finally:
            self.cancelled += 1
    @meshcore.endpoint
    async def count(self): return f"cancelled {self.cancelled}"
    @meshcore.endpoint
    async def debug(self, x):
        breakpoint()
        return x

"""


def enter(child, text):
    """What it prints before the next prompt."""
    for line in text.removesuffix("\n").split("\n"):
        child.sendline(line)
        child.expect(r"(>>>|\.\.\.|\(Pdb\)) $")
    return child.before.replace("\r", "").partition("\n")[2]


@pytest.fixture
def repl(tmp_path, anyio_backend):
    options = "--procs", "dp=2,tp=1", "--backend", anyio_backend
    with terminal(tmp_path, *COMMAND, "repl", *options) as child:
        child.expect_exact(">>> ")
        enter(child, f"{CLASS}mesh = await procs.spawn(A)")
        yield child


def test_a_typed_class_is_spawned_and_shown_in_tables_and_leaving_leaves_nothing(repl):  # G1
    assert enter(repl, "await mesh.call(A.rank)").split("\n") == [
        "rank  dp  tp  value",
        "   0   0   0  0",
        "   1   1   0  11",
        "",
    ]
    assert enter(repl, "_[1] + 1") == "12\n"
    assert re.search(
        r"ActorMesh of A.*\n.*host +pid +state\n(.* \d+  alive\n){2}$", enter(repl, "mesh")
    )
    assert enter(repl, "await mesh.choose().call_one(A.count)") == "'cancelled 0'\n"
    assert re.search(r"owner +\d+ +running.*A\[dp=1, tp=0\] +idle", enter(repl, "ps()"), re.S)
    assert "nothing is waiting" in enter(repl, "why()")
    repl.sendeof()
    repl.expect(pexpect.EOF)
    assert repl.wait() == 0 and marked_processes() == []


def test_ctrl_c_cancels_the_statement_and_its_handlers_and_keeps_the_prompt(repl):
    repl.sendline("await mesh.call(A.stall)")
    for _ in range(2):
        repl.expect("stalling")
    repl.sendintr()
    repl.expect("KeyboardInterrupt\r\n>>> ")
    assert enter(repl, "await mesh.call(A.count)").count("cancelled 1") == 2

    enter(
        repl,
        "async def spin():\n    print('go' + 'ing')\n    while True: pass\n\n"
        "async def in_a_child():\n    async with anyio.create_task_group() as group:\n"
        "        group.start_soon(spin)\n\n",
    )
    repl.sendline("await in_a_child()")
    repl.expect("going")
    repl.sendintr()
    repl.expect("KeyboardInterrupt\r\n>>> ")

    for blocking in ["time.sleep(1000)", "any(x < 0 for x in range(10**12))"]:
        repl.sendline(f"import time; await anyio.sleep(0); print('go' + 'ing'); {blocking}")
        repl.expect("going")
        repl.sendintr()
        repl.expect("KeyboardInterrupt\r\n>>> ")

    enter(repl, "if True:")
    repl.send("half a line")
    repl.expect("half a line")
    repl.sendintr()
    repl.expect("KeyboardInterrupt\r\n>>> ")
    assert enter(repl, "await mesh[1].call_one(A.rank)") == "11\n"


@pytest.mark.slow
def test_errors_and_deaths_are_shown_and_the_prompt_goes_on(repl):
    said = enter(repl, "1 / 0")
    assert "    1 / 0\n" in said and "ZeroDivisionError" in said and "meshcore" not in said
    assert "SyntaxError" in enter(repl, "def")
    assert "rank must be from 0 to 1" in enter(repl, "kill(2)")
    repl.sendline("kill(1)")
    repl.expect(r"A\[dp=1, tp=0\] .* was killed by SIGKILL")
    repl.sendline("await mesh.call(A.rank)")
    repl.expect(r"CallError: rank failed on A\[dp=1, tp=0\].*>>> $")
    enter(repl, "await procs.restart()")
    assert enter(repl, "await mesh[1].call_one(A.rank)") == "11\n"


@pytest.mark.slow
def test_output_comes_at_the_prompt_and_why_explains_it(repl):
    repl.sendline("await mesh[0].cast(A.stall)")
    repl.expect("stalling")
    repl.sendline("why()")
    repl.expect(r"has been in A.stall, <stdin 1> line 10")


@pytest.mark.slow
def test_a_breakpoint_uses_the_prompts_own_terminal(repl):
    assert "is at a breakpoint" in enter(repl, "await mesh[0].call_one(A.debug, 41)")
    assert enter(repl, "x += 1") == ""
    assert enter(repl, "c") == "42\n"

    enter(repl, "def local():\n    breakpoint()\n    return 7\n\nlocal()")
    assert enter(repl, "c") == "7\n"
    repl.sendline("print('go' + 'ing'); await anyio.sleep_forever()")
    repl.expect("going")
    repl.sendintr()
    repl.expect("KeyboardInterrupt\r\n>>> ")


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGHUP])
def test_being_killed_at_the_prompt_leaves_nothing(repl, how):  # G1
    pids = [pid for pid, _ in marked_processes()]
    os.kill(repl.pid, how)
    assert len(pids) == 5 and all_exit_within(5, pids)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_piped_script_runs_as_people_write_one(ending):
    source = '''\ufeff# a comment

import dataclasses
@dataclasses.dataclass
class Point:
    x: int

class A(meshcore.Actor):

    @meshcore.endpoint
    async def double(self, point):
        """It has

        a blank line."""

        return Point(point.x * 2)
# more comment
mesh = await procs.spawn(A)
try:
    undefined

except NameError:
    print("caught")
undefined
values = [
    1,

    2]
for value in values:
    print(await mesh[0].call_one(A.double, Point(value)))'''
    said = command("repl", "--procs", " dp = 1, tp=1 ", input=source.replace("\n", ending))
    assert said.startswith("caught\nPoint(x=2)\nPoint(x=4)\nTraceback")
    assert said.count("Error") == 1


@pytest.mark.slow
def test_a_failure_that_ends_the_processes_brings_new_ones():
    source = """
class A(meshcore.Actor):
    @meshcore.endpoint
    async def tell(self, other): await other.cast(A.tell, other)
mesh = await procs.spawn(A)
await mesh[1].aclose()
await mesh[0].cast(A.tell, mesh[1]); await trio.sleep_forever()
print(len(await procs.spawn(A)), "again")
"""
    said = command("repl", input=source)
    assert said.startswith("2 again\n") and "was not handled" in said and "a new mesh" in said


@pytest.mark.slow
def test_long_results_are_cut_and_stay_text():
    source = """
class A(meshcore.Actor):
    @meshcore.endpoint
    async def get(self): return "[red]:smile:" + "x" * 500
await (await procs.spawn(A)).call(A.get)
"""
    lines = command("repl", "--procs", 20, input=source).splitlines()
    assert [line.split()[0] for line in lines[12:15]] == ["11", "...", "16"]
    assert lines[1].startswith("   0  '[red]:smile:xx") and max(map(len, lines)) < 130


SERVER = """
class Counter(Actor):
    @endpoint
    async def rank(self): return current_actor().rank

async def main():
    async with meshcore.open_procs(2, on_failure=meshcore.Restart()) as procs:
        await procs.options(name="counters").spawn(Counter)
        await procs[1].options(name="not a name").spawn(Counter)
        print(procs.node.address)
        await anyio.sleep_forever()
"""


@pytest.mark.slow
def test_it_attaches_to_a_job_and_leaves_it_running(tmp_path):
    source = "print(list(await counters.call('rank')), len(meshes['not a name']))\nps()\n"
    assert "no meshcore job" in command("repl", "--attach", input=source, code=1)
    with job(tmp_path, SERVER) as owner:
        for args in [[], [owner.said], [owner.pid]]:
            said = command("repl", "--attach", *args, input=source)
            assert said.startswith("[0, 1] 1\n") and "counters[1]" in said
        assert command("repl", "--attach", input="kill(0)\n") == ""
        assert "counters[0]" in owner.stderr.readline()
        with job(tmp_path, SERVER) as other:
            said = command("repl", "--attach", input=source, code=1)
            assert "say which" in said and owner.said in said and other.said in said


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["--procs", "dp=2,dp=2"], 2, "neither a number nor sizes"),
        (["--procs", "2x2"], 2, "neither a number nor sizes"),
        (["--procs", "0"], 1, "0"),
        (["--procs", "2000"], 1, "from 1 to 1024"),
        (["--procs", "2", "--attach"], 2, "not both"),
    ],
)
def test_bad_options_get_a_line_that_says_so(args, code, words):
    said = command("repl", *args, input="", code=code)
    assert words in said and "Traceback" not in said


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_exit_waits_for_what_has_been_sent_and_gives_its_code(backend):  # G2
    source = """
class A(meshcore.Actor):
    @meshcore.endpoint
    async def slow(self): await anyio.sleep(0.3); print("done")
await (await procs.spawn(A)).cast(A.slow); exit(3)
print("too far")
"""
    assert command("repl", "--procs", 1, "--backend", backend, input=source, code=3) == "[0] done\n"


@pytest.mark.slow
def test_the_manuals_session_gives_what_it_shows():
    start, *lines = blocks(DOCS / "repl.md", "console")[0].splitlines()
    typed = [line[4:] for line in lines if line.startswith((">>>", "..."))]
    said = command(*start.split()[2:], input="\n".join(typed))
    assert said.splitlines() == lines[len(typed) :]

"""The REPL's prompt, as it looks on the screen of a terminal."""

import contextlib
import re
import stat

import pexpect
import pyte
import pytest

from meshcore._cli.repl.statements import is_finished
from tests.cli.support import COMMAND, terminal

UP, SEARCH = "\x1b[A", "\x12"
BANNERS_END = "ps(), why() and kill(rank) are at hand, and await works. Ctrl-D leaves."
CLASS = """\
@dataclasses.dataclass
class A(meshcore.Actor):

    def one(self):
        return 1

    # a comment

    @meshcore.endpoint
    def two(self):
        return self.one() + 1
"""


class Screen:
    def __init__(self, child):
        self.child, self._screen = child, pyte.Screen(80, 40)
        self._stream = pyte.Stream(self._screen)

    @property
    def lines(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip().split("\n")

    def press(self, keys, *ending):
        """Then wait until those are the last lines."""
        self.child.send(keys)
        while self.lines[-len(ending) :] != list(ending):
            try:
                self._stream.feed(self.child.read_nonblocking(1 << 16))
            except (pexpect.TIMEOUT, pexpect.EOF):
                pytest.fail("\n".join(["the screen has:", *self.lines]))


@contextlib.contextmanager
def open_screen(tmp_path, *args):
    command = *COMMAND, "repl", "--procs", 1, *args
    with terminal(tmp_path, *command, kind="xterm", size=(40, 80)) as child:
        (screen := Screen(child)).press("", ">>>")
        yield screen


@pytest.mark.parametrize("brackets", [("\x1b[200~", "\x1b[201~"), ("", "")], ids=["marked", "bare"])
def test_a_pasted_class_may_have_blank_lines(tmp_path, brackets):
    with open_screen(tmp_path) as screen:
        screen.press(f"import dataclasses\n\n{CLASS}".replace("\n", "\r").join(brackets), "...")
        screen.press("\r", ">>>")
        screen.press("await (await procs.spawn(A)).call_one(A.two)\r", "2", ">>>")
        screen.press("    if True:\r        print('in')\r".join(brackets) + "\r", "in", ">>>")


def test_output_goes_above_the_line_that_is_being_typed(tmp_path):
    source = f"""\
class A(meshcore.Actor):
    @meshcore.endpoint
    async def tell(self):
        while not os.path.exists({str(tmp_path / "go")!r}):
            await anyio.sleep(0.01)
        print("news")

import os; await (await procs.spawn(A)).cast(A.tell); print("no end", end="")
"""
    with open_screen(tmp_path) as screen:
        screen.press(f"\x1b[200~{source}\x1b[201~\r", "no end", ">>>")
        screen.press("(20 +\r20", ">>> (20 +", "... 20")
        (tmp_path / "go").touch()
        screen.press("", "no end", "[0] news", ">>> (20 +", "... 20")
        screen.press(" + 2)\r", "42", ">>>")


def test_native_code_may_write_any_amount_at_a_prompt_while_it_holds_the_gil(tmp_path):
    source = f"""\
def shout():
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
    ctypes.PyDLL(None).write(1, b"\\r" * 100_000, 100_000)
    print("written")

import ctypes, os, threading, time; threading.Thread(target=shout).start()
"""
    with open_screen(tmp_path) as screen:
        screen.press(f"\x1b[200~{source}\x1b[201~\r", ">>>")
        screen.press("6 *", ">>> 6 *")
        (tmp_path / "go").touch()
        screen.press("", "written", ">>> 6 *")


@pytest.mark.slow
def test_a_flood_of_output_keeps_its_order_while_prompts_come_and_go(tmp_path):
    source = """\
class A(meshcore.Actor):
    @meshcore.endpoint
    def flood(self):
        print(*(f"<{n}>" for n in range(30_000)), sep="\\n")

await (await procs.spawn(A)).cast(A.flood)
"""
    with open_screen(tmp_path) as screen:
        screen.child.send(f"\x1b[200~{source}\x1b[201~\r")
        seen, screen.child.delaybeforesend = "", None
        while "<29999>" not in seen:
            screen.child.send("\r")
            seen += screen.child.read_nonblocking(4096)
    numbers = list(map(int, re.findall(r"<(\d+)>", seen)))
    assert numbers == sorted(numbers) and len(numbers) > 29_000  # a prompt may come inside a line


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_prompt_that_is_cancelled_comes_back_with_what_was_typed(tmp_path, backend):
    source = f"""\
class A(meshcore.Actor):
    @meshcore.endpoint
    async def tell(self, other):
        while not os.path.exists({str(tmp_path / "go")!r}):
            await anyio.sleep(0.01)
        await other.cast(A.tell, other)

import os; gone, a = [await procs.spawn(A) for _ in "12"]; await gone.aclose()
await a.cast(A.tell, gone)
"""
    with open_screen(tmp_path, "--backend", backend) as screen:
        screen.press(f"\x1b[200~{source}\x1b[201~\r", ">>>")
        screen.press("6 *", ">>> 6 *")
        (tmp_path / "go").touch()
        screen.press("", BANNERS_END, ">>> 6 *")
        screen.press(" 7\r", "42", ">>>")


def test_it_completes_and_remembers_whole_blocks_from_one_run_to_the_next(tmp_path):
    with open_screen(tmp_path) as screen:
        screen.press("len(procs.shap\t", ">>> len(procs.shape")
        screen.press(")\r", "1", ">>>")
        screen.press("if True:\r\tprint('é')\r\r", "é", ">>>")
        screen.child.sendeof()
        screen.child.expect(pexpect.EOF)
    assert stat.S_IMODE((tmp_path / "meshcore/history").stat().st_mode) == 0o600
    with open_screen(tmp_path, "--backend", "asyncio") as screen:
        screen.press(UP, ">>> if True:", "...     print('é')", "...")
        screen.press("\r", "é", ">>>")
        screen.press(f"{SEARCH}shape\r\r", "1", ">>>")
        screen.press("await asyncio.gather(asyncio.sleep(0, 7))\r", "[7]", ">>>")


@pytest.mark.one_case
@pytest.mark.parametrize("saved", ["6 * 7\n+1\n", "_HiStOrY_V2_\n6\\040*\\0407\n+1\n"])
def test_a_history_that_readline_wrote_opens_whole(tmp_path, saved):
    (path := tmp_path / "meshcore/history").parent.mkdir()
    path.write_text(saved)
    with open_screen(tmp_path) as screen:
        screen.press(UP, ">>> +1")
        screen.press(f"{UP}\r", "42", ">>>")
    assert path.read_text() == "6 * 7\n+1\n6 * 7\n"


@pytest.mark.parametrize(
    ("text", "ahead", "runs"),
    [
        ("", "", True),
        ("x = 1\nawait y", "    z", True),
        ("def", "", True),
        ("f(1,\n", "", False),
        ('"""a\n\n', "", False),
        ("@decorator", "", False),
        ("match x:\n    case 1: pass", "", False),
        ("for x in y: print(x)", "", False),
        ("for x in y: await x\n  ", "", True),
        ("if x:\n    y\n", "\r# why\relse:", False),
        ("if x:\n    y\n", "\rz\r    w", True),
        ("if x:\n    y\nz", "", True),
    ],
)
def test_enter_runs_what_is_whole_and_not_inside_a_block(text, ahead, runs):
    assert is_finished(text, ahead) == runs

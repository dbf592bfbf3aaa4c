"""An owner whose stdout or stderr nobody is reading."""

import contextlib
import fcntl
import gzip
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import tty

import pytest

from tests.support import all_exit_within, run_program

pytestmark = pytest.mark.one_case

PRELUDE = """
import itertools, logging, os, sys, time, anyio, meshcore
log = logging.getLogger("job")

class Talker(meshcore.Actor):
    said = 0
    @meshcore.endpoint
    def talk(self, how, count):
        for self.said in range(count):
            say(how, self.said)
    @meshcore.endpoint
    async def talk_on_the_loop(self, how, count):
        for number in range(count):
            say(how, number)
    @meshcore.endpoint(concurrent=True)
    async def count(self):
        return self.said

def say(how, number):
    (print if how == "print" else log.warning)(f"{number} " + "x" * 5000)

def report(word):
    os.write(int(sys.argv[1]), f"{word}\\n".encode())

async def until_it_waits(talker):
    before = 0
    while not before == (before := await talker.call_one(Talker.count)) != 0:
        await anyio.sleep(0.5)
    return before

class Mine(logging.Formatter): pass  # so its handler stays in the owner

def log_to(handler):
    handler.setFormatter(Mine("[0] %(message)s"))
    log.addHandler(handler)

class Tee:
    def write(self, text): return sys.__stdout__.write(text)
    def flush(self): sys.__stdout__.flush()

class OwnWay(logging.StreamHandler):
    def emit(self, record):
        self.stream.write(self.format(record)[:3000] + "\\n")
        self.flush()
"""
LINES = 5000  # 25 MB


def open_terminal():
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    return ours, theirs


def open_socket():
    return [each.detach() for each in socket.socketpair()]


@contextlib.contextmanager
def owner_of(source, make_pair=os.pipe):
    """Its stdout and stderr are one. `reports` is what it says on the side."""
    (ours, theirs), (reports, side) = make_pair(), os.pipe()
    command = [sys.executable, "-c", PRELUDE + source, str(side)]
    with (
        subprocess.Popen(command, stdout=theirs, stderr=theirs, pass_fds=[side]) as owner,
        open(ours, "rb", 0) as owner.output,
        open(theirs, "wb") as owner.shared,
        open(reports) as owner.reports,
    ):
        os.close(side)
        try:
            yield owner
        finally:
            owner.kill()


def read_all(owner):
    owner.shared.close()
    pieces = []
    with contextlib.suppress(OSError):  # a terminal's end
        while piece := owner.output.read(1 << 16):
            pieces.append(piece)
    assert owner.wait() == 0, b"".join(pieces)[-2000:]
    return b"".join(pieces).decode()


def numbers_in(output):
    return list(map(int, re.findall(r"(?m)^\[0\] (\d+) x{2000,}$", output)))


@pytest.mark.parametrize(
    ("make_pair", "backend", "how", "setup"),
    [
        (os.pipe, "trio", "print", ""),
        (open_terminal, "asyncio", "print", ""),
        (open_socket, "trio", "print", ""),
        (os.pipe, "asyncio", "print", "sys.stdout = Tee()"),
        (os.pipe, "asyncio", "log", "log_to(logging.StreamHandler())"),
        (os.pipe, "trio", "log", "log_to(OwnWay())"),
    ],
)
def test_the_worker_waits_the_owner_goes_on_and_nothing_is_lost(make_pair, backend, how, setup):
    source = f"""{setup}
async def main():
    async with meshcore.open_procs(1) as procs:
        talker = await procs.spawn(Talker)
        await talker.cast(Talker.talk, {how!r}, {LINES})
        said = await until_it_waits(talker)
        logging.getLogger("meshcore").warning("one of its own")
        report(said)
    print("the end")
anyio.run(main, backend={backend!r})
"""
    with owner_of(source, make_pair) as owner:
        assert int(owner.reports.readline()) < LINES * 0.8  # G7
        assert not fcntl.fcntl(owner.shared, fcntl.F_GETFL) & os.O_NONBLOCK
        output = read_all(owner)
    assert numbers_in(output) == list(range(LINES))
    assert "\none of its own\n" in output and output.endswith("x\nthe end\n")


def test_what_a_cancelled_block_was_holding_is_written_by_the_exit():
    source = """
async def main():
    with anyio.CancelScope() as scope:
        async with meshcore.open_procs(1) as procs:
            await (await procs.spawn(Talker)).call(Talker.talk, "print", 1000)
            scope.deadline = anyio.current_time() + 0.3  # as the block is being left
anyio.run(main)
report("left")
"""
    with owner_of(source) as owner:
        assert owner.reports.readline() == "left\n"
        assert numbers_in(read_all(owner)) == list(range(1000))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_ctrl_c_ends_the_program(backend):
    source = f"""
sys.excepthook = lambda *_: None  # a traceback is the program's own print
async def main():
    async with meshcore.open_procs(1, config=meshcore.Config(grace=0.2)) as procs:
        talker = await procs.spawn(Talker)
        await talker.cast(Talker.talk, "print", {LINES})
        report(await until_it_waits(talker))
anyio.run(main, backend={backend!r})
"""
    with owner_of(source) as owner:
        assert owner.reports.readline()
        owner.send_signal(signal.SIGINT)
        assert all_exit_within(20, [owner.pid]) and owner.wait() == -signal.SIGINT


@pytest.mark.slow
def test_meshcores_own_warnings_are_held_up_to_a_limit_and_then_counted():
    source = """
for number in range(30_000):
    logging.getLogger("meshcore").warning("warning %d", number)
report("done")
"""
    with owner_of(source) as owner:
        assert owner.reports.readline() == "done\n"
        *kept, note = read_all(owner).splitlines()
    assert kept == [f"warning {number}" for number in range(len(kept))]
    assert note == f"{30_000 - len(kept)} warnings were dropped while their stream was full"


@pytest.mark.slow
def test_a_busy_owners_file_gets_every_record_of_a_handler_that_never_yields(tmp_path):
    source = f"""{PRELUDE}
log_to(logging.FileHandler(sys.argv[1]))
async def main():
    async with meshcore.open_procs(1) as procs:
        await (await procs.spawn(Talker)).cast(Talker.talk_on_the_loop, "log", {LINES})
        time.sleep(1)
anyio.run(main)
"""
    assert run_program(tmp_path, source, tmp_path / "log") == ("", "")
    assert numbers_in((tmp_path / "log").read_text()) == list(range(LINES))


def test_a_stream_that_changes_what_is_written_is_not_bypassed():
    source = """
import gzip
async def main():
    async with meshcore.open_procs(1) as procs:
        await (await procs.spawn(Talker)).call(Talker.talk, "print", 3)
with gzip.open(sys.stdout.buffer, "wt") as sys.stdout:
    anyio.run(main)
sys.stdout = sys.__stdout__
"""
    with owner_of(source) as owner:
        owner.shared.close()
        assert numbers_in(gzip.decompress(owner.output.read()).decode()) == [0, 1, 2]


@pytest.mark.slow
def test_held_lines_never_run_into_the_owners_own(tmp_path):
    source = f"""{PRELUDE}
async def chatter():
    while True:
        print("mine", "all", "mine")
        await anyio.sleep(0)
async def main():
    async with meshcore.open_procs(1) as procs, anyio.create_task_group() as group:
        group.start_soon(chatter)
        await (await procs.spawn(Talker)).call(Talker.talk, "print", {LINES})
        group.cancel_scope.cancel()
anyio.run(main)
""".replace("* 5000", "* 2000")
    out, _ = run_program(tmp_path, source)
    assert numbers_in(out) == list(range(LINES))
    assert {line for line in out.splitlines() if not line.startswith("[0]")} == {"mine all mine"}

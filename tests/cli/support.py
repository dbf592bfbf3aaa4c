"""Running the `meshcore` command against real jobs."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time

import pexpect

from tests.support import ROOT, program

COMMAND = [sys.executable, "-m", "meshcore"]

PRELUDE = """
import ctypes, os, signal, sys, time
import anyio, meshcore
from meshcore import Actor, current_actor, endpoint
from meshcore.launch import Local
"""


def command(*args, input=None, code=0, env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, args)],
        input=input,
        capture_output=True,
        text=True,
        timeout=50,
        env={**os.environ, **(env or {})},
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout if input is None and code == 0 else done.stdout + done.stderr


def script(source, backend="trio"):
    return f"{PRELUDE}{textwrap.dedent(source)}\nanyio.run(main, backend={backend!r})\n"


@contextlib.contextmanager
def job(tmp_path, source, backend="trio"):
    """A program with a `main` that prints a line once it is ready. `line_of` finds a comment."""
    source = script(source, backend)
    with program(tmp_path, source, env={"PYTHONPATH": str(ROOT)}) as process:
        process.said = process.stdout.readline().strip()
        assert process.said, process.stderr.read()
        process.line_of = lambda mark: source[: source.index(f"# {mark}")].count("\n") + 1
        yield process


def eventually(look, is_there):
    """A job gets stuck a moment after it says that it is ready."""
    give_up = time.monotonic() + 20
    while not is_there(seen := look()):
        assert time.monotonic() < give_up, seen
    return seen


def why(*words, args=()):
    return eventually(lambda: command("why", *args), lambda out: all(w in out for w in words))


def processes(*args):
    """Those of the only job, by name."""

    def walk(hosts):
        for process in (process for host in hosts for process in host["processes"]):
            yield process["name"], process
            yield from ((f"{process['name']}/{name}", it) for name, it in walk(process["hosts"]))

    (only,) = json.loads(command("ps", "--json", *args))["jobs"]
    return {name.removeprefix("owner/"): process for name, process in walk(only["hosts"])}


@contextlib.contextmanager
def terminal(tmp_path, *args, kind="dumb", size=(50, 200)):
    env = {**os.environ, "TERM": kind, "XDG_STATE_HOME": str(tmp_path), "INPUTRC": os.devnull}
    env.pop("COLUMNS", None)
    words = list(map(str, args))
    child = pexpect.spawn(
        words[0], words[1:], env=env, encoding="utf-8", timeout=30, dimensions=size
    )
    try:
        yield child
    finally:
        child.close(force=True)

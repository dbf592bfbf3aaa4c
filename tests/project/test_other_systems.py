"""macOS and Windows, played by taking from Python what theirs lacks."""

import subprocess
import sys

import pytest

from tests.support import ROOT, run_program

pytestmark = pytest.mark.one_case

# Libraries go first, since each has its own ways on those systems.
PRETEND = """
import ctypes, errno, mmap, os, select, signal, socket, sys, _cffi_backend
import anyio, attrs, click, cloudpickle, msgspec, numpy, pytest, rich.console, trio, trio.testing
import asyncio, concurrent.futures.process, pdb, ssl, zipfile

lacking = "sched_getaffinity pipe2 memfd_create pidfd_open P_PIDFD O_PATH epoll eventfd SIGRTMIN "
lacking += "sigtimedwait AF_NETLINK SO_PEERCRED TCP_KEEPIDLE TCP_USER_TIMEOUT MADV_HUGEPAGE "
if sys.argv[1] == "win32":
    lacking += "fork register_at_fork sched_yield O_NONBLOCK O_CLOEXEC makedev sysconf environb "
    lacking += "poll PIPE_BUF SIGHUP SIGKILL SIGUSR1 SIGUSR2 SIGCHLD SIGCONT MAP_SHARED getuid"
    sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "readline", "tty"]))
epoll = select.epoll
for module in (mmap, os, select, signal, socket):
    for name in lacking.split():
        vars(module).pop(name, None)
ctypes.CDLL, sys.platform = None, sys.argv[1]
"""


@pytest.mark.parametrize(("platform", "name"), [("win32", "Windows"), ("darwin", "macOS")])
def test_everything_imports_and_each_way_in_gives_the_same_message(tmp_path, platform, name):
    source = """
from meshcore import *
from meshcore.graph import *
from meshcore.launch import *
from meshcore.shuffle import *
from meshcore.weights import *
from meshcore.store import *
from meshcore.sync import *
from meshcore.testing import *
import click.testing, meshcore._cli

select.epoll = epoll  # for trio

class Defined(Actor):
    @endpoint
    def method(self): pass

async def enter(block):
    async with block:
        pass

uses = [
    lambda: asyncio.run(enter(open_procs(1))),
    lambda: asyncio.run(enter(open_pool(1))),
    lambda: asyncio.run(enter(open_store("127.0.0.1:1"))),
    lambda: asyncio.run(enter(open_store_server())),
    lambda: asyncio.run(enter(join(rank=0, world_size=1))),
    lambda: open_procs(1).__enter__(),
    lambda: shared_empty(1),
    lambda: simulate(enter),
    Executor,
]
for use in uses:
    with pytest.raises(UsageError) as caught:
        use()
    print(caught.value)
doctor = click.testing.CliRunner().invoke(meshcore._cli.main, ["doctor"])
print(doctor.output.removeprefix("Error: "), end="")
"""
    out, _ = run_program(tmp_path, PRETEND + source, platform)
    (message,) = set(out.splitlines())
    assert f"only on Linux, and this is {name}" in message


@pytest.mark.slow
def test_the_plugin_leaves_an_unrelated_test_run_alone(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "def test_it(pytestconfig):\n    assert pytestconfig.pluginmanager.has_plugin('meshcore')"
    )
    run = "sys.exit(pytest.main(['-q', '-p', 'meshcore']))"
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": ROOT}
    command = [sys.executable, "-c", PRETEND + run, "darwin"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stderr

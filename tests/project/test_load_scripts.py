"""The load scripts, at their smallest."""

import json
import re
import subprocess
import sys

import pytest

from tests.support import ROOT


def run(script, *args):
    command = [sys.executable, ROOT / "tests/bench" / script, *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_the_soak_accounts_for_every_message_through_kills(backend):  # G2
    done = run("soak.py", "--minutes", "0.1", "--backend", backend)
    assert "every message is accounted for" in done.stdout, done.stderr
    assert re.search("kills|restarts", done.stdout)


@pytest.mark.one_case
@pytest.mark.parametrize("job", ["actors", "calls_in_flight", "senders", "opens"])
def test_each_load_runs(job):
    done = run("load.py", "--only", job, "--size", "3")
    assert (done.returncode, done.stderr) == (0, "") and json.loads(done.stdout)[0] > 0

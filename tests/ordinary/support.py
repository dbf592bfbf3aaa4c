"""Scripts that use a worker from their top level, as a notebook's cells would."""

import textwrap

from tests.support import run_program

PRELUDE = """
import meshcore

class Runner(meshcore.Actor):
    @meshcore.endpoint
    def run(self, fn, *args):
        return fn(*args)

portal = meshcore.Portal()

def open_procs(count=1, **options):
    return portal.enter(meshcore.open_procs(count, **options))

def spawn(procs, cls=Runner, *args):
    return portal.run(procs.spawn, cls, *args)

def call(mesh, method, *args):
    return list(portal.run(mesh.call, method, *args))

def there(fn, *args):
    global _runner
    if "_runner" not in globals():
        _runner = spawn(open_procs())
    return portal.run(_runner.call_one, Runner.run, fn, *args)

def error_of(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")
"""


def script(body, first=""):
    return f"{first}\n{PRELUDE}\n{textwrap.dedent(body)}\nportal.close()\n"


def run_script(tmp_path, body, *args, **options):
    """Its own `assert` statements are the test's."""
    return run_program(tmp_path, script(body), *args, **options)

"""The owner's script, as the `__main__` of each worker."""

import importlib.machinery
import linecache
import os
import re

from meshcore._agent.interpreter import Script, interpreter_flags, search_path
from meshcore._codec.script.scopes import main_scope, replicate_main

_GUARD = re.compile(r"""^if\s*\(?__name__\s*==\s*["']__main__["']""")


def describe_script() -> Script:
    scope = main_scope()
    file = scope.members.get("__file__")
    return Script(
        token=scope.token,
        file=os.fsencode(file) if file else None,
        package=scope.members.get("__package__"),
        is_guarded=bool(file) and any(map(_GUARD.match, linecache.getlines(str(file)))),
        flags=interpreter_flags(),
        path=list(map(os.fsencode, search_path())),
    )


def stand_in_for(script: Script) -> None:
    """The module starts empty, and gains what messages bring."""
    module = replicate_main(script.token)
    module.__package__ = script.package
    if script.file is not None:
        module.__file__ = os.fsdecode(script.file)
    if not script.is_guarded:  # or multiprocessing would run that file in the actor's children
        module.__spec__ = importlib.machinery.ModuleSpec("__main__", None)

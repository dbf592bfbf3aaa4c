"""Modules that the owner has reloaded, which a worker that has imported them must reload too."""

import contextlib
import importlib
import os
import sys
import time
import types

import msgspec

_AUTORELOAD = "IPython.extensions.autoreload"
_STARTED = time.time_ns()  # a file that is older was imported here as it is now


class Reloads(msgspec.Struct, frozen=True):
    written: dict[str, int] = {}  # when the file of each was last written, in the order to reload
    rebinds: bool = False  # autoreload also updates what `from module import name` gave

    @classmethod
    def here(cls) -> "Reloads":
        """Autoreload may patch a module with no trace, so under it any edit counts."""
        is_automatic = _AUTORELOAD in sys.modules
        written = {}
        for name, module in list(sys.modules.items()):
            if (is_automatic or _was_reloaded(module)) and (file := _users_file(name, module)):
                with contextlib.suppress(OSError):
                    written[name] = os.stat(file).st_mtime_ns
        return cls(written, is_automatic)

    def apply(self, before: "Reloads") -> None:
        for name, written in self.written.items():
            module = sys.modules.get(name)
            if module is None or written < _STARTED or written == before.written.get(name):
                continue
            old = dict(vars(module))
            try:
                importlib.reload(module)
            except ModuleNotFoundError as error:
                if error.name != name:  # or it was loaded by its path, and never reloaded
                    raise
            if self.rebinds:
                _rebind(old, module)


def _members(module: object) -> dict[str, object]:
    """Without waking a module that loads lazily."""
    is_module = issubclass(type(module), types.ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _was_reloaded(module: object) -> bool:
    """A reload gives it a new spec, without the flag that the first import leaves there."""
    spec = _members(module).get("__spec__")
    return spec is not None and not hasattr(spec, "_initializing")


def _users_file(name: str, module: object) -> str | None:
    file = _members(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or name.startswith("__"):
        return None
    package = name.partition(".")[0]
    if package == "meshcore" or package in sys.stdlib_module_names or "-packages/" in file:
        return None
    return file


def _rebind(old: dict[str, object], module: types.ModuleType) -> None:
    new = {
        id(value): vars(module)[name]
        for name, value in old.items()
        if isinstance(value, type | types.FunctionType) and name in vars(module)
    }
    for name, other in list(sys.modules.items()):
        if name == "__main__" or _users_file(name, other):
            members = _members(other)
            members.update({key: new[id(it)] for key, it in members.items() if id(it) in new})

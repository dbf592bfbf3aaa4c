"""The types of blocking handles, for annotations and `isinstance`.

Each has the name of its async form, and the same methods without `await`.
"""

import importlib

from meshcore._base.blocking import blocking_class

# Each is made when it is first asked for, since the libraries would slow every program's start.
_NAMES = {
    "meshcore": "ActorMesh ActorPool HostMesh Loan Node Pool ProcMesh ReceivePort Reply Results "
    "SendPort Spawner Stream",
    "meshcore.graph": "Runner",
    "meshcore.shuffle": "Shuffle",
    "meshcore.store": "Store",
    "meshcore.sync": "Barrier Batches Shard",
    "meshcore.weights": "Weights",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return blocking_class(getattr(importlib.import_module(_MODULES[name]), name))


def __dir__() -> list[str]:
    return __all__

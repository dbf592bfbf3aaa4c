"""Launchers, which start the agents of a mesh; and joining processes that are already running."""

import importlib
from typing import TYPE_CHECKING

from meshcore._procs.launcher import Local

if TYPE_CHECKING:
    from meshcore.launch._attach import Attach
    from meshcore.launch._command import Command
    from meshcore.launch._join import join
    from meshcore.launch._kubernetes import Kubernetes
    from meshcore.launch._ray import Ray
    from meshcore.launch._slurm import Slurm
    from meshcore.launch._ssh import SSH
    from meshcore.launch._torch_env import torch_env

__all__ = ["SSH", "Attach", "Command", "Kubernetes", "Local", "Ray", "Slurm", "join", "torch_env"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each is imported on first use, since every process of every job imports this."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._{name.lower()}"), name)

    def __dir__() -> list[str]:
        return __all__

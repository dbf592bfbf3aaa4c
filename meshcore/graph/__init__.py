"""Compiled graphs of actors' tasks, and an exact check of schedules for deadlock."""

from meshcore import DeadlockError
from meshcore.graph._check import check
from meshcore.graph._driver import Runner
from meshcore.graph._graph import Graph, Value
from meshcore.graph._plan import Plan
from meshcore.graph._schedule import Compute, Read, Schedule, Write

__all__ = [
    "Compute",
    "DeadlockError",
    "Graph",
    "Plan",
    "Read",
    "Runner",
    "Schedule",
    "Value",
    "Write",
    "check",
]

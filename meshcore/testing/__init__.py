"""A deterministic simulator: the real runtime, in one process, on a virtual clock and network."""

from meshcore.testing._faults import Fault, Faults
from meshcore.testing._runs import Run, simulate
from meshcore.testing._simulation import Simulation, current_simulation
from meshcore.testing._stuck import Stuck

__all__ = ["Fault", "Faults", "Run", "Simulation", "Stuck", "current_simulation", "simulate"]

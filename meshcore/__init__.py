"""Actor meshes for trio and asyncio, in which nothing hangs or is lost without saying why."""

import gc
import importlib
from typing import TYPE_CHECKING

# These imports make much that lasts and no garbage, and collecting would add a third to their time.
_was_collecting = gc.isenabled()
gc.disable()
try:
    from meshcore import blocking, launch
    from meshcore._actors.client.replies import Reply
    from meshcore._actors.client.streams import Stream
    from meshcore._actors.current import ActorContext, current_actor
    from meshcore._actors.endpoints import Actor, endpoint
    from meshcore._actors.grid import ValueMesh
    from meshcore._actors.handles.meshes import ActorMesh
    from meshcore._actors.handles.ports import PortPair, ReceivePort, SendPort
    from meshcore._actors.node import Node, NodeStatistics, open_node, open_port
    from meshcore._actors.policies import Restart
    from meshcore._actors.portals.actors import ActorPortal
    from meshcore._actors.portals.deadlines import blocking_deadline
    from meshcore._actors.portals.standalone import Portal
    from meshcore._actors.supervision.spawning import Spawner
    from meshcore._actors.telemetry.statistics import CallStatistics, ProcStatistics
    from meshcore._base.blocking import Block
    from meshcore._base.config import TLS, Config
    from meshcore._base.errors import (
        ActorDied,
        AuthenticationError,
        BarrierBroken,
        BarrierTimeout,
        CallError,
        ConnectTimeout,
        DeadlockError,
        Failure,
        MeshError,
        ProtocolError,
        RemoteError,
        SerializationError,
        SupervisionError,
        TransferError,
        Undeliverable,
        UsageError,
    )
    from meshcore._loans.loan import Loan, lend
    from meshcore._memory.shared import shared_empty
    from meshcore._procs.hosts import HostMesh, open_hosts
    from meshcore._procs.placement import Notice, Placement
    from meshcore._procs.procs import ProcMesh, open_procs
finally:
    if _was_collecting:
        gc.enable()

if TYPE_CHECKING:
    from meshcore._pools.actors import ActorPool
    from meshcore._pools.executor import Executor
    from meshcore._pools.pool import Pool, open_pool
    from meshcore._pools.results import Results

__all__ = [
    "TLS",
    "Actor",
    "ActorContext",
    "ActorDied",
    "ActorMesh",
    "ActorPool",
    "ActorPortal",
    "AuthenticationError",
    "BarrierBroken",
    "BarrierTimeout",
    "Block",
    "CallError",
    "CallStatistics",
    "Config",
    "ConnectTimeout",
    "DeadlockError",
    "Executor",
    "Failure",
    "HostMesh",
    "Loan",
    "MeshError",
    "Node",
    "NodeStatistics",
    "Notice",
    "Placement",
    "Pool",
    "PortPair",
    "Portal",
    "ProcMesh",
    "ProcStatistics",
    "ProtocolError",
    "ReceivePort",
    "RemoteError",
    "Reply",
    "Restart",
    "Results",
    "SendPort",
    "SerializationError",
    "Spawner",
    "Stream",
    "SupervisionError",
    "TransferError",
    "Undeliverable",
    "UsageError",
    "ValueMesh",
    "blocking",
    "blocking_deadline",
    "current_actor",
    "endpoint",
    "launch",
    "lend",
    "open_hosts",
    "open_node",
    "open_pool",
    "open_port",
    "open_procs",
    "shared_empty",
]

if not TYPE_CHECKING:
    _POOLS = {
        "ActorPool": "actors",
        "Executor": "executor",
        "Pool": "pool",
        "Results": "results",
        "open_pool": "pool",
    }

    def __getattr__(name: str) -> object:
        """Pools are imported on first use, since every process of every job imports this."""
        if name not in _POOLS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"meshcore._pools.{_POOLS[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

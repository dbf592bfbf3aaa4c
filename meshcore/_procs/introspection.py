"""Looking at a job from a node: what the `meshcore` command asks of the core."""

from collections.abc import Sequence
from typing import Any

from meshcore._actors.core import open_hidden_node
from meshcore._actors.handles.lookup import NO_NODE_HINT
from meshcore._actors.handles.meshes import ActorMesh
from meshcore._actors.node import Node, core_of
from meshcore._actors.portals.standalone import Portal
from meshcore._agent.introspection.examining import resident_memory
from meshcore._agent.introspection.reports import HostReport, ReportRequest
from meshcore._agent.introspection.stacks import add_all_sources
from meshcore._base.address import NodeRef, parse_address
from meshcore._base.config import Config
from meshcore._base.deadline import Deadline
from meshcore._procs.procs import ProcMesh, target_of


async def node_at(node: Node, address: str, timeout: float) -> NodeRef:
    remoting = core_of(node).remoting
    peer = await remoting.connect(parse_address(address), Deadline.after(timeout), NO_NODE_HINT)
    return peer.ref


async def collect_reports(node: Node, job: NodeRef, request: ReportRequest) -> list[HostReport]:
    return await core_of(node).collector.collect(job, request)


def collect_own_reports(node: Node, request: ReportRequest) -> list[HostReport]:
    """From a task on the node's loop, which this blocks, and which is left out."""
    remoting, inspector = core_of(node).remoting, core_of(node).inspector
    report = add_all_sources(next(filter(None, inspector.inspect(False, request.with_stacks))))
    report.memory = resident_memory(remoting.ref.pid)
    for actor in report.actors:
        actor.activities = [each for each in actor.activities if not each.blocks_loop]
    with Portal() as portal:
        hidden = portal.enter(open_hidden_node(remoting.keyring, Config()))
        portal.run(hidden.collector.complete, report, request)
    return [HostReport(remoting.ref.hostname, [report])]


def whereabouts(mesh: ActorMesh[Any] | ProcMesh, ranks: Sequence[int]) -> list[list[str]]:
    """The host, pid and state of some ranks, as far as this node has heard."""
    if (target := target_of(mesh)) is None:
        return [[] for _ in ranks]
    rows = []
    for route in (target.routes[target.ranks[rank]] for rank in ranks):
        member = route.member
        state = route.down_reason or ("alive" if route.association else "starting")
        rows.append(
            [member.ref.hostname, str(member.ref.pid), state] if member else ["", "", state]
        )
    return rows

"""Looking at a job from a node: what the `meshcore` command asks of the core."""

from collections.abc import Sequence
from typing import Any

from meshcore._actors.lookup import NO_NODE_HINT
from meshcore._actors.meshes import ActorMesh
from meshcore._actors.node import Node, open_bystander
from meshcore._actors.portals.standalone import Portal
from meshcore._agent.survey.examining import resident_memory
from meshcore._agent.survey.reports import HostReport, Wish
from meshcore._agent.survey.stacks import add_all_sources
from meshcore._base.address import NodeRef, parse_address
from meshcore._base.config import Config
from meshcore._procs.procs import ProcMesh
from meshcore._transport.dial import Deadline


async def node_at(node: Node, address: str, timeout: float) -> NodeRef:
    post = node._exchange.post
    return (await post.connect(parse_address(address), Deadline.after(timeout), NO_NODE_HINT)).ref


async def survey(node: Node, job: NodeRef, wish: Wish) -> list[HostReport]:
    return await node._surveyor.survey(job, wish)


def survey_own(node: Node, wish: Wish) -> list[HostReport]:
    """From a task on the node's loop, which this blocks, and which is left out."""
    post = node._exchange.post
    report = add_all_sources(next(filter(None, node._inspector.inspect(False, wish.with_stacks))))
    report.memory = resident_memory(post.ref.pid)
    for actor in report.actors:
        actor.activities = [each for each in actor.activities if not each.blocks_loop]
    with Portal() as portal:
        bystander = portal.enter(open_bystander(post.keyring, Config()))
        portal.run(bystander._surveyor.complete, report, wish)
    return [HostReport(post.ref.hostname, [report])]


def whereabouts(mesh: ActorMesh[Any] | ProcMesh, ranks: Sequence[int]) -> list[list[str]]:
    """The host, pid and state of some ranks, as far as this node has heard."""
    if isinstance(mesh, ActorMesh):
        routes = mesh._target.routes
    elif mesh._ownership is not None:
        routes = mesh._ownership.supervisor._crew.hosts
    else:
        return [[] for _ in ranks]
    rows = []
    for route in (routes[mesh._selection.ranks[rank]] for rank in ranks):
        member = routes.roster.members.get(route.proc)
        state = route.fate or ("alive" if route.contact else "starting")
        rows.append(
            [member.ref.hostname, str(member.ref.pid), state] if member else ["", "", state]
        )
    return rows

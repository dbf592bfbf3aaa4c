"""What a worker does: open a node, tell its agent, and serve until it is told to stop."""

import os
from collections.abc import Callable

import attrs

from meshcore._actors.core import NodeCore, NodePlan, run_node
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.running.settings import Settings
from meshcore._agent.messages import Boot, Counted, Hello, Message, Terminate, Watch, listen, tell
from meshcore._base.address import TcpAddress
from meshcore._base.loop import start_protected
from meshcore._delivery.peer import Peer
from meshcore._procs.forwarding import Forwarding
from meshcore._transport.platform import Platform

# A nested block that is left normally may use its grace twice, and must still end within ours.
_NESTED_SHARE = 0.4


async def run_worker(
    boot: Boot, platform: Platform, on_open: Callable[[NodeCore], object] = lambda node: None
) -> None:
    assert boot.agent is not None
    config = attrs.evolve(boot.config, grace=boot.config.grace * _NESTED_SHARE)
    address = None if boot.tcp_host is None else TcpAddress(boot.tcp_host, 0)
    plan = NodePlan(
        boot.ref(platform),
        boot.keyring,
        platform,
        config,
        address,
        boot.rank,
        config.grace,
        boot.owner,
    )
    async with run_node(plan) as node:
        payloads, agent = node.runtime.payloads, node.remoting.peer(boot.agent)
        payloads.sharing.owner = payloads.relays.owner = boot.owner.id
        payloads.relays.agent = agent
        if platform.is_real:
            node.service.follow = _follower(node.runtime, boot)
        _meet_agent(node, agent)
        on_open(node)
        await node.service.terminated.wait()


def _meet_agent(node: NodeCore, agent: Peer) -> None:
    def on_message(message: Message) -> None:
        if isinstance(message, Terminate):
            start_protected(node.remoting.group, node.service.terminate_early, message.reason)

    node.service.watch_for_hangs = lambda actor, seconds: tell(agent, Watch(actor, seconds))
    is_ending = node.service.terminated.is_set
    node.telemetry.reporter.send = lambda rows: tell(agent, Counted(dict(rows), is_ending()))
    listen(agent, on_message)
    tell(agent, Hello())


def _follower(runtime: Runtime, boot: Boot) -> Callable[[Settings], None]:
    latest = Settings(path=list(map(os.fsdecode, boot.script.path)))
    forward = Forwarding(runtime, boot).forward

    def follow(settings: Settings) -> None:
        nonlocal latest
        settings.apply(latest, forward)
        latest = settings

    return follow

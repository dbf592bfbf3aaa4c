"""What a worker does: open a node, tell its agent, and serve until it is dismissed."""

import os
from collections.abc import Callable

import attrs

from meshcore._actors.exchange import Exchange
from meshcore._actors.node import NodePlan, run_node
from meshcore._actors.settings import Settings
from meshcore._agent.messages import Boot, Hello, tell
from meshcore._base.address import TcpAddress
from meshcore._procs.forwarding import Forwarding
from meshcore._transport.seams import Seams

# A nested block that is left normally may use its grace twice, and must still end within ours.
_NESTED_SHARE = 0.4


async def run_worker(boot: Boot, seams: Seams) -> None:
    assert boot.agent is not None
    config = attrs.evolve(boot.config, grace=boot.config.grace * _NESTED_SHARE)
    listen = None if boot.tcp_host is None else TcpAddress(boot.tcp_host, 0)
    plan = NodePlan(
        boot.ref(seams), boot.keyring, seams, config, listen, boot.rank, config.grace, boot.owner
    )
    async with run_node(plan) as node:
        node._exchange.sharing.owner = boot.owner.id
        if seams.is_real:
            node._host.follow = _follower(node._exchange, boot)
        tell(node._exchange.post.peer(boot.agent), Hello())
        await node._host.dismissed.wait()


def _follower(exchange: Exchange, boot: Boot) -> Callable[[Settings], None]:
    latest = Settings(path=list(map(os.fsdecode, boot.script.path)))
    forward = Forwarding(exchange, boot).forward

    def follow(settings: Settings) -> None:
        nonlocal latest
        settings.apply(latest, forward)
        latest = settings

    return follow

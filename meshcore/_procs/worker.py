"""What a worker does: open a node, tell its agent, and serve until it is dismissed."""

import functools
import os
from collections.abc import Callable

import attrs

from meshcore._actors.exchange import Exchange
from meshcore._actors.messages import Logged
from meshcore._actors.node import NodePlan, run_node
from meshcore._actors.settings import Settings
from meshcore._agent.messages import Boot, Hello, tell
from meshcore._base.address import TcpAddress
from meshcore._transport.seams import Seams

# A nested block that is left normally may use its grace twice, and must still end within ours.
_NESTED_SHARE = 0.4
_MAX_LOG_BACKLOG = 16 << 20  # past this, records go to stderr, where a busy owner is waited for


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
    owner, pid = exchange.contact(boot.owner), os.getpid()

    def forward(handler: int, record: bytes) -> bool:
        """From any thread. It says whether the log record is on its way to the owner."""
        if os.getpid() != pid or exchange.closed or owner.peer.session.backlog > _MAX_LOG_BACKLOG:
            return False
        send = functools.partial(owner.send, Logged(handler), record)
        send() if exchange.is_on_its_loop() else exchange.call_soon(send)
        return True

    def follow(settings: Settings) -> None:
        nonlocal latest
        settings.apply(latest, forward)
        latest = settings

    return follow

"""Putting a request to several ranks on the wire: to each by itself, or once to all of them."""

from collections.abc import Sequence

from meshcore._actors.client.client import Target
from meshcore._actors.client.groups import GroupCall
from meshcore._actors.client.merging import Merged
from meshcore._actors.client.subcalls import SubCall
from meshcore._actors.model.messages import Request
from meshcore._actors.wire.payloads import is_bare
from meshcore._codec.values import Payload
from meshcore._delivery.bulk.transfers import OutboundTransfer
from meshcore._delivery.relays.node import Dispatch


def send_to_each(
    target: Target,
    subcalls: Sequence[SubCall],
    request: Request,
    payloads: Sequence[Payload],
    may_write: bool,
) -> Dispatch:
    """There is one payload for each of the target's ranks, or one for all."""
    send, bulk = target.client.payloads.send, target.routes.spec.bulk
    peers, transfers = [], list[OutboundTransfer]()
    for subcall in subcalls:
        to, payload = subcall.association, payloads[subcall.index % len(payloads)]
        assert to is not None
        peers.append(to.peer)
        transfers += send(to, request, payload, bulk, may_write)
    return Dispatch(peers, transfers)


def multicast(
    target: Target,
    subcalls: Sequence[SubCall],
    request: Request,
    payload: Payload,
    merged: Merged | None,
) -> Dispatch:
    """If `merged` is a `GroupCall`, its ranks are sent the request too."""
    to = {each.route.proc: each.association for each in subcalls if each.association}
    routes, others = target.routes, None
    if isinstance(merged, GroupCall):
        if is_bare(payload):
            others = merged.together
        else:
            to |= merged.associations()
    return target.client.payloads.multicast(
        routes.membership, to, request, payload, routes.spec.bulk, merged, others
    )

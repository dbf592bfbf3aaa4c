"""What goes down the tree, and what comes up."""

from collections.abc import Sequence

import msgspec

from meshcore._base.address import NodeRef
from meshcore._base.ranks import RankSet
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import ANSWERS, RELAY, Bytes
from meshcore._protocol.multicast import Run

DIRECT = -1  # as a `root`: no relay is involved
_CHAINED = 256 << 10  # from this size, a copy costs more time than a hop
_MOST_RUNS = 40_000  # they go in a head, which has to fit in one frame

Bounds = list[int]  # of a `RankSet`


class Leg(msgspec.Struct, frozen=True, array_like=True):
    agent: NodeRef
    root: int
    runs: list[Run]


class Envelope(msgspec.Struct, array_like=True):
    """One frame of `origin`'s, for the ranks in `runs`. The frame's body is the envelope's."""

    origin: NodeRef
    number: int
    protocol_id: int
    head: bytes
    is_question: bool
    questions: Bounds  # the numbers of at least all that are open
    runs: Sequence[Run] = ()
    root: int = DIRECT  # the host whose agent gives the answers to the origin
    chain: Sequence[Leg] = ()  # those to pass it on to, besides the receiver's children
    wants_receipt: bool = False  # from a worker, for which its agent could not vouch


class Answer(msgspec.Struct, frozen=True, array_like=True):
    number: int
    head: bytes
    body: bytes
    ranks: Bounds


class Report(msgspec.Struct, frozen=True, array_like=True):
    """Its tables are by the numbers of frames."""

    mesh: str  # the id of its leader
    origin: NodeRef
    root: int
    answers: list[Answer] = []
    received: dict[int, Bounds] = {}
    done: dict[int, Bounds] = {}  # the ranks that will say no more, so no relay need wait for them


encode = msgspec.msgpack.Encoder().encode
decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def is_chained(body: Bytes) -> bool:
    return len(body) >= _CHAINED


def pass_on(remoting: Remoting, envelope: Envelope, legs: Sequence[Leg], body: Bytes) -> list[Peer]:
    """A large frame goes only to the first, which passes it on. This gives the first hops."""
    chain: Sequence[Leg] = ()
    if is_chained(body) and sum(len(leg.runs) for leg in legs) <= _MOST_RUNS:
        legs, chain = legs[:1], legs[1:]
    agents = [remoting.peer(leg.agent) for leg in legs]
    for agent, leg in zip(agents, legs, strict=True):
        for at in range(0, len(leg.runs), _MOST_RUNS):
            runs = leg.runs[at : at + _MOST_RUNS]
            own = msgspec.structs.replace(envelope, runs=runs, root=leg.root, chain=chain)
            agent.send(RELAY, encode(own), body)
    return agents


def report(peer: Peer, news: Report) -> None:
    peer.send(ANSWERS, b"", encode(news))


def ranks_of(runs: Sequence[Run]) -> RankSet:
    ranks = RankSet()
    for run in runs:
        ranks |= RankSet((run.start, run.stop))
    return ranks

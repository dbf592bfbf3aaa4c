"""Light stand-ins for simulated workers, since a whole one takes 400 kB.

A leaf lives in its agent. It orders what it is sent, and answers, with the real code of the relays.
But it has no socket, node or actor, and gives a fixed answer to each kind of request. So nothing
can be sent to it directly.
"""

import collections
import pickle
import types

import msgspec

from meshcore._actors.model.messages import Mode, Request, Result, decode
from meshcore._actors.running.draining import Backlog
from meshcore._actors.wire.return_paths import ReturnPath
from meshcore._agent.workers import Workers, _Worker
from meshcore._delivery.membership import worker_id
from meshcore._delivery.peer import DownReason
from meshcore._delivery.relays.answers import Answers
from meshcore._delivery.relays.messages import decode_envelope
from meshcore._protocol.multicast import Interleaver

casts_handled = collections.Counter()  # by rank
_IDLE = types.SimpleNamespace(backlog=0, unacked=())
_NOTHING, _NO_BACKLOG = pickle.dumps(None), pickle.dumps(Backlog())


class Leaf:
    """It is its agent's peer for the worker, and the worker's peer for the owner."""

    session = _IDLE

    def __init__(self, workers, worker):
        self.ref, self._workers, self._worker = workers._boot.owner, workers, worker
        self._interleaver = Interleaver(0)
        node = types.SimpleNamespace(ref=worker.ref, reactor=workers._remoting.reactor)
        self._answers = Answers(node, self, workers, lambda: False)

    def send(self, protocol_id, head, body):
        self._workers._remoting.reactor.soon(
            lambda: self._answers.take(decode_envelope(head), body)
        )

    def receive_multicast(self, run, frame):
        self._interleaver.put_multicast(run, frame)
        while found := self._interleaver.pop():
            if isinstance(request := decode(found[0].head), Request):
                self._handle(request, ReturnPath(self._answers, found[0].number))

    def _handle(self, request, path):
        if request.mode is Mode.CAST:
            casts_handled[self._worker.rank] += 1
            return path.note_done(request.id, more_to_come=False)
        path.end(Result(request.id), _NO_BACKLOG if request.method == "settle" else _NOTHING)
        if request.method == "terminate_children":
            self._workers.end(self._worker)


class Leaves(Workers):
    def start(self, order):
        leader = self.registered.leader
        name = worker_id(leader, order.rank, order.incarnation)
        ref = msgspec.structs.replace(self._remoting.ref, id=name, leader=leader)
        worker = self._workers[order.rank] = _Worker(order.rank, order.incarnation, ref, "", None)
        worker.peer = Leaf(self, worker)
        self._report(worker)

    def end(self, worker):
        del self._workers[worker.rank]
        self._report(worker, DownReason("has exited", clean=True))

    def send(self, protocol_id, head, body):
        """From a leaf to its agent."""
        self._remoting.handlers[protocol_id](None, head, body)

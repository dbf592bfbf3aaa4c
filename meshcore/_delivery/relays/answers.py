"""A worker's part: taking in what one origin multicasts, and answering its questions."""

from collections.abc import Callable

from meshcore._base.ranks import RankSet
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays import messages
from meshcore._delivery.relays.messages import DIRECT, Answer, Envelope, Report
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.frames import ANSWERS, PING, Bytes, Frame

MAX_ANSWER = 16 << 10  # a larger one gains nothing from a bundle, and would be copied at each level
_HELD_AT_ONCE = 64


class Answers:
    def __init__(
        self, remoting: Remoting, origin: Peer, agent: Peer, is_multicast_to: Callable[[], object]
    ) -> None:
        assert remoting.ref.leader is not None
        self._mesh = remoting.ref.leader.id
        self.reactor = remoting.reactor
        self._origin = origin
        self._agent = agent
        self._is_multicast_to = is_multicast_to
        self._rank: list[int] = []  # as bounds
        self._root = DIRECT
        self._newest = 0  # these two are from the same envelope
        self._questions = RankSet()
        self._kept: dict[int, Answer] = {}  # the latest for each question, if only relays have it
        self._held: list[Answer] = []  # these two are yet to go to the agent
        self._done: list[int] = []
        self._is_due = False

    def take(self, envelope: Envelope, body: Bytes) -> None:
        (run,), number = envelope.runs, envelope.number
        self._rank, self._root = [run.start, run.stop], envelope.root
        if number > self._newest:
            self._newest, self._questions = number, RankSet(envelope.questions)
            if len(self._kept) > 2 * len(self._questions):  # not each time, in a burst of casts
                self._kept = {answer.number: answer for answer in self._open_answers()}
        if envelope.wants_receipt:
            receipt = {number: self._rank}
            self._tell(self._agent, [], receipt, {} if envelope.is_question else receipt)
        if envelope.protocol_id == PING:
            self._held = self._open_answers()
            self.flush()
        else:
            frame = Frame(envelope.protocol_id, number, envelope.head, body)
            self._origin.receive_multicast(run, frame)

    def send(self, number: int, head: bytes, body: bytes = b"") -> None:
        """`flush` must follow. The last answer to a question must say all that earlier ones did."""
        if number in self._questions:
            answer = Answer(number, head, body, self._rank)
            if self._may_use_relays():
                self._kept[number] = answer
                self._held.append(answer)
                self._origin.before_next_send = self.send_directly
            else:
                self._tell(self._origin, [answer], {}, {})

    def end(self, number: int) -> None:
        """No more is to be said about that question, by this way. `flush` must follow."""
        self._done.append(number)

    def flush(self, *, more_to_come: bool = False) -> None:
        """With `more_to_come`, it may wait for one turn of the loop."""
        if not more_to_come or len(self._done) >= _HELD_AT_ONCE:
            held, done, self._held, self._done = self._held, self._done, [], []
            if (held or done) and self._root != DIRECT:
                self._tell(self._agent, held, {}, dict.fromkeys(done, self._rank))
            elif held:
                self._origin.prepare_to_send()
        elif not self._is_due:
            self._is_due = True
            self.reactor.soon(self._flush_when_due)

    def has_any(self) -> bool:
        """Whether any that the origin may still want is with the relays."""
        return bool(self._open_answers())

    def send_directly(self, origin: Peer) -> None:
        """Whatever the relays have not been seen to deliver."""
        answers, self._kept, self._held = self._open_answers(), {}, []
        if answers:
            self._tell(origin, answers, {}, {})

    def _flush_when_due(self) -> None:
        self._is_due = False
        self.flush()

    def _open_answers(self) -> list[Answer]:
        return [answer for number, answer in self._kept.items() if number in self._questions]

    def _may_use_relays(self) -> bool:
        """Not if it could overtake something."""
        is_clear = all(frame.protocol_id == ANSWERS for frame in self._origin.session.unacked)
        return is_clear and self._root != DIRECT and not self._is_multicast_to()

    def _tell(
        self,
        peer: Peer,
        answers: list[Answer],
        received: dict[int, list[int]],
        done: dict[int, list[int]],
    ) -> None:
        news = Report(self._mesh, self._origin.ref, self._root, answers, received, done)
        messages.report(peer, news)

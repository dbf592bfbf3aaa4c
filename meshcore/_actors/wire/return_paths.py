"""The way back for what a rank has to say about a request that was multicast to it.

It goes by the relays, which merge it with what other ranks say. So it may arrive twice, and its
bytes should be the same on every rank wherever they can be.
"""

import functools

from meshcore._actors.model.messages import Acks, Message, encode
from meshcore._delivery.relays.answers import Answers
from meshcore._protocol.frames import Bytes


class ReturnPath:
    __slots__ = ("_answers", "_has_ended", "_number")

    def __init__(self, answers: Answers, number: int) -> None:
        self._answers = answers
        self._number = number
        self._has_ended = False

    def note_started(self, id: int) -> None:
        self._answers.reactor.soon(functools.partial(self._say_started, id))

    def note_done(self, id: int, *, more_to_come: bool) -> None:
        self.end(Acks([], [id], {}), more_to_come=more_to_come)

    def end(
        self, message: Message | None = None, body: Bytes = b"", *, more_to_come: bool = False
    ) -> None:
        """With no `message`, its last has gone directly."""
        self._has_ended = True
        if message is not None:
            self._answers.send(self._number, encode(message), bytes(body))
        self._answers.end(self._number)
        self._answers.flush(more_to_come=more_to_come)

    def _say_started(self, id: int) -> None:
        if not self._has_ended:  # which says as much
            self._answers.send(self._number, encode(Acks([id], [], {})))
            self._answers.flush()

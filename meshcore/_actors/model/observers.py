"""What the client and the server tell whoever watches them, such as the tracer.

- An observer is given a message's head and never its values, so it keeps no payload alive. It must
  not raise, wait or change what it is given.
- It hears only of its own node, and only of users' actors and endpoints.
- With no observer, a hook costs one test of an empty list.
"""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from meshcore._actors.model.messages import MeshSpec, Mode, Request
from meshcore._base.address import NodeRef


class SentEvent(msgspec.Struct, frozen=True):
    """A call, cast or stream that its caller is done with."""

    sender: int
    sender_name: str
    to: MeshSpec
    ranks: Sequence[int]
    mode: Mode
    method: str
    request: int  # 0 if it was withdrawn before it had been sent
    began: float  # by `time.monotonic`
    error: type[Exception] | None = None  # its first


class HandledEvent(msgspec.Struct, frozen=True):
    """A handler that has returned, raised or been cancelled."""

    request: Request
    sender: NodeRef
    mesh_name: str
    actor_name: str
    began: float


class Observer(Protocol):
    def sent(self, event: SentEvent) -> None: ...

    def handled(self, event: HandledEvent) -> None: ...

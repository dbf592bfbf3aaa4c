"""Sending a block by UCX. Only its bytes go that way; all that is said about them takes the link.

    receiver                           sender
    Hello (once a generation)   --->   makes its endpoint, and answers Hello
    Ready(id, tag)              --->
                                <===   chunks, tagged from `tag` up
                                <---   Sent(id, how many)

1. Nothing counts as received before `Sent`: a read of the sender's memory can succeed with bytes
   that were written after the sender gave up.
2. Cancelling stops the sender between chunks, and both ends see out those that were posted. So it
   needs no forced close, and disturbs no other transfer.
3. A failure closes the endpoint by force and ends the *generation*. The peer is told `Broken`, does
   likewise, and says so. Until then it may still write, so the receiver keeps its memory (G11).
   That also lets the news of a death, which says more, come first (G6).
4. No tag is used twice, and no timer is involved (G8).
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from meshcore._base.errors import TransferError
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery.bulk.messages import UCX, Broken, Hello, Ready, Sent, UcxMessage, tell
from meshcore._delivery.bulk.resources import BulkResources, HostReader
from meshcore._delivery.bulk.transfers import InboundTransfer, OutboundTransfer
from meshcore._delivery.peer import Peer
from meshcore._memory.pins import keep_until_exit
from meshcore._memory.regions import Region
from meshcore._memory.ucx_worker import Request, UcxWorker

_CHUNK = 2 << 20  # UCX may copy a whole one in a single call
_GPU_CHUNK = 32 << 20  # and it may map the memory anew for each
_POSTED = 2

_tags = itertools.count(0, 1 << 24)


class Generation:
    def __init__(self, number: int) -> None:
        self.number = number
        self.endpoint: Any = None
        self.has_said_hello = False
        self.failure = ""
        self.is_buried = False  # the peer has closed its endpoint too, or is dead
        self.sent: dict[int, Sent] = {}


class UcxConnection:
    """All that one node has going on with one peer over one of its UCX workers."""

    def __init__(self, resources: BulkResources, ucx_worker: UcxWorker, peer: Peer) -> None:
        self.on_gpu = ucx_worker.with_cuda
        self.chunk = _GPU_CHUNK if self.on_gpu else _CHUNK
        self._resources = resources
        self._ucx_worker = ucx_worker
        ucx_worker.on_jam.append(self.fail)
        self._peer = peer
        self._now = Generation(0)
        self._unburied: dict[int, Generation] = {}
        self.changed = Notifier()

    def on_message(self, message: UcxMessage, transfers: dict[int, OutboundTransfer]) -> None:
        now = self._now
        is_current = message.generation == now.number
        match message:
            case Broken(_, number, reason):
                self._break(now if is_current else None, f"at the other end, {reason}")
                self._unburied.pop(number).is_buried = True
            case Ready(id=id) if transfer := transfers.get(id):
                if is_current:
                    start_protected(
                        self._resources.remoting.group,
                        self._send,
                        now,
                        transfer,
                        transfer.block_ref.region,
                        message,
                    )
                else:
                    transfer.end()
            case Ready(id=id) if is_current:
                tell(self._peer, Sent(self.on_gpu, now.number, id, 0, ""))
            case Hello() if is_current:
                self._connect(message)
            case Sent() if is_current:
                now.sent[message.id] = message
        self.changed.notify()

    def connect(self) -> Generation:
        """The current one, which will have an endpoint or a failure."""
        self._say_hello()
        return self._now

    def fail(self, reason: str) -> None:
        self._break(self._now, reason)

    def close(self) -> None:
        """The peer is dead."""
        if self._peer.ref.shares_machine(self._resources.host):
            self._ucx_worker.note_death()
        self._ucx_worker.on_jam.remove(self.fail)
        self.fail("the peer has died")
        while self._unburied:
            self._unburied.popitem()[1].is_buried = True

    def receive(self, inbound: InboundTransfer, region: Region) -> None:
        """If `inbound` is given up meanwhile, this still sees out what the sender has posted."""
        tag = next(_tags)
        self._say_hello()
        tell(self._peer, Ready(self.on_gpu, self._now.number, inbound.offer.id, tag))
        start_protected(
            self._resources.remoting.group, self._receive, self._now, inbound, region, tag
        )

    async def _receive(
        self, now: Generation, inbound: InboundTransfer, region: Region, tag: int
    ) -> None:
        id, posted = inbound.offer.id, deque[Request]()
        total, done = -(-region.size // self.chunk), 0
        try:
            with self.breaking(now):
                while not now.failure and (id not in now.sent or done < now.sent[id].chunks):
                    if len(posted) < 2 * _POSTED and (index := done + len(posted)) < total:
                        chunk = region.part(index * self.chunk, self.chunk)
                        posted.append(self._ucx_worker.receive(chunk, tag + index, self.changed))
                    elif posted and posted[0].handle is None:
                        self._count(posted.popleft(), "ucp_tag_recv_nbx")
                        done += 1
                    else:
                        await self.changed.wait()
            for request in posted:
                self._ucx_worker.cancel(request)
            while now.failure and not now.is_buried:
                await self.changed.wait()
        finally:
            if self._peer.down_reason is not None and self._peer.ref.shares_machine(
                self._resources.host
            ):
                await keep_until_exit(self._peer.ref.pid, region)  # only its node may have ended
        if self._peer.down_reason is not None:
            return
        if failure := now.failure or now.sent.pop(id).failure:
            inbound.fail(f"its ucp_tag_recv_nbx did not finish: {failure}")
        elif done == total and not inbound.is_over:
            inbound.region = region
            inbound.add(region.size)

    async def _send(
        self, now: Generation, transfer: OutboundTransfer, region: Region, ready: Ready
    ) -> None:
        posted = deque[Request]()
        reader = HostReader(self._resources, region)
        total, count, failure = -(-region.size // self.chunk), 0, ""
        with self.breaking(now):
            while not now.failure:
                wants_more = count < total and not transfer.is_over and not failure
                if wants_more and len(posted) < _POSTED and now.endpoint is not None:
                    try:
                        chunk = await self._read(reader, region, count * self.chunk)
                    except TransferError as error:
                        failure = str(error)
                    if not (failure or now.failure):
                        tagged = ready.tag + count
                        posted.append(
                            self._ucx_worker.send(now.endpoint, chunk, tagged, self.changed)
                        )
                        count += 1
                elif posted and posted[0].handle is None:
                    self._count(posted.popleft(), "ucp_tag_send_nbx")
                elif posted or wants_more:
                    await self.changed.wait()
                else:
                    tell(self._peer, Sent(self.on_gpu, now.number, transfer.id, count, failure))
                    break
        await self._peer.wait_written()
        transfer.end()

    async def _read(self, reader: HostReader, region: Region, start: int) -> Region:
        if not self.on_gpu:
            return await reader.read(start, self.chunk)
        if region.written is not None and not start:
            await self._resources.copier.poll(region.written.is_done)
        return region.part(start, self.chunk)

    def _count(self, request: Request, function: str) -> None:
        if request.failure:
            raise TransferError(f"{function} ended with {request.failure}")
        assert request.region is not None
        self._resources.bytes_by_path[UCX] += request.region.size

    def _say_hello(self) -> None:
        if not self._now.has_said_hello:
            self._now.has_said_hello = True
            worker = self._ucx_worker.native
            tell(self._peer, Hello(self.on_gpu, self._now.number, worker.version, worker.address))

    def _connect(self, hello: Hello) -> None:
        now, version = self._now, self._ucx_worker.native.version
        with self.breaking(now):
            if hello.version != version:
                raise TransferError(f"one end has UCX {version} and the other {hello.version}")
            self._say_hello()
            now.endpoint = self._ucx_worker.connect(
                hello.address, lambda why: self._break(now, why)
            )

    @contextlib.contextmanager
    def breaking(self, now: Generation) -> Iterator[None]:
        try:
            yield
        except TransferError as error:
            self._break(now, str(error))

    def _break(self, now: Generation | None, reason: str) -> None:
        if now is not self._now:
            return
        now.failure = reason
        self._unburied[now.number] = now
        self._now = Generation(now.number + 1)
        if now.endpoint is not None:
            self._ucx_worker.disconnect(now.endpoint)
        tell(self._peer, Broken(self.on_gpu, now.number, reason))
        self.changed.notify()

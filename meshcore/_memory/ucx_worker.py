"""UCX, driven by a task. There is no progress thread, so each failure has someone to go to (G9)."""

import contextlib
import ipaddress
import math
import os
import time
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeAlias

import anyio

from meshcore._base.errors import TransferError, UsageError
from meshcore._base.loop import Notifier, logger, native
from meshcore._memory.pins import pin
from meshcore._memory.regions import Region
from meshcore._native.ucx import Worker
from meshcore._native.ucx_library import rdma_ports
from meshcore._transport.interfaces import own_addresses

Reach: TypeAlias = Literal["host", "network"]

_TURN = 0.001
_LONGEST_NAP = 0.02
_JAM_SECONDS = 1.0


class Request:
    """One operation. The worker holds it, and so its memory, for as long as UCX may use that."""

    __slots__ = ("changed", "failure", "handle", "region", "rkey")

    def __init__(self, handle: Any, region: Region | None, changed: Notifier) -> None:
        self.handle = handle  # None once it has ended
        self.region = region
        self.changed = changed
        self.failure = ""
        self.rkey: Any = None  # of a get or a put


class UcxWorker:
    def __init__(self, tcp_host: str | None, *, in_clear: bool, with_cuda: bool) -> None:
        """UCX has no encryption, and its listener asks for no key (G10).

        So it has no network at all unless that may be used `in_clear`. Then it keeps to the
        interface that has `tcp_host` and to RDMA cards, or else to loopback.
        """
        self.reach: Reach = "network" if in_clear else "host"
        self._devices = _devices_for(tcp_host) if in_clear else None
        self.with_cuda = with_cuda
        self.native = Worker(self._devices, with_cuda=with_cuda)
        self.on_jam: list[Callable[[str], object]] = []  # these must disconnect every endpoint
        self._may_jam_at = math.inf
        self._has_moved = False
        self._pending: dict[Request, None] = {}
        self._on_failure: dict[Any, Callable[[str], object]] = {}  # by endpoint
        self._asleep = False

    def connect(self, address: bytes, on_failure: Callable[[str], object]) -> Any:
        endpoint = self.native.connect(address)
        self._on_failure[endpoint] = on_failure
        self._wake()
        return endpoint

    def disconnect(self, endpoint: Any) -> None:
        del self._on_failure[endpoint]
        self.native.failures[:] = [each for each in self.native.failures if each[0] != endpoint]
        with contextlib.suppress(TransferError):  # it was broken already
            self._track(self.native.disconnect(endpoint), None, Notifier())

    def send(self, endpoint: Any, region: Region, tag: int, changed: Notifier) -> Request:
        handle = self.native.send(endpoint, region.address, region.size, bool(region.device), tag)
        return self._track(handle, region, changed)

    def receive(self, region: Region, tag: int, changed: Notifier) -> Request:
        handle = self.native.receive(region.address, region.size, bool(region.device), tag)
        return self._track(handle, region, changed)

    def get(
        self, endpoint: Any, region: Region, address: int, key: bytes, changed: Notifier
    ) -> Request:
        return self._access("ucp_get_nbx", endpoint, region, address, key, changed)

    def put(
        self, endpoint: Any, region: Region, address: int, key: bytes, changed: Notifier
    ) -> Request:
        return self._access("ucp_put_nbx", endpoint, region, address, key, changed)

    def flush(self, endpoint: Any, changed: Notifier) -> Request:
        return self._track(self.native.flush(endpoint), None, changed)

    def drain(self) -> None:
        """Deal with all that has arrived."""
        self._progress()
        self._wake()  # since it is no longer armed

    def cancel(self, request: Request) -> None:
        if request.handle is not None:
            self.native.cancel(request.handle)
            self._wake()

    def note_death(self) -> None:
        """A peer on this machine has died, perhaps halfway through a write to our queue."""
        self._may_jam_at = anyio.current_time() + _JAM_SECONDS
        self._wake()

    def move_to(self, tcp_host: str | None) -> None:
        """The node has begun to listen there. Transfers that are under way fail."""
        if self.reach == "host":
            return
        before, self._devices = self._devices, _devices_for(tcp_host)
        self._has_moved |= before != self._devices
        self._wake()

    async def run(self) -> NoReturn:
        checkpoint, nap = native().checkpoint, 0.0
        while True:
            if self._has_moved:
                self._has_moved = False
                self._replace_worker(f"UCX has moved to {self._devices}, to reach other hosts")
            elif self._progress():
                nap = 0.0
                await checkpoint()
            elif self.native.arm():
                self._asleep, self._may_jam_at = True, math.inf
                await anyio.wait_readable(self.native.fd)
                self._asleep = False
            elif nap == _LONGEST_NAP and anyio.current_time() > self._may_jam_at:
                self._replace_worker("UCX's shared-memory queue was jammed by a process that died")
            else:  # over shared memory, it cannot be woken when a slow peer makes room
                await anyio.sleep(nap if nap > 1e-3 else 0)
                nap = min(nap * 1.1 + 1e-6, _LONGEST_NAP)

    def close(self) -> None:
        """After `run` has ended."""
        for request in self._close_worker():
            pin(request.region)  # a live peer may still write to it

    def _replace_worker(self, why: str) -> None:
        """Everything that uses it fails (G6)."""
        if self.on_jam:
            logger.warning("%s, so its transfers fail", why)
        for fail in list(self.on_jam):
            fail(why)
        for request in self._close_worker():
            request.handle, request.failure = None, why
        self.native = Worker(self._devices, with_cuda=self.with_cuda)
        self._may_jam_at = math.inf

    def _close_worker(self) -> list[Request]:
        """The requests that it never ended."""
        for endpoint in list(self._on_failure):
            self.disconnect(endpoint)
        for request in list(self._pending):
            self.cancel(request)
        while self._progress():
            pass
        left, self._pending = list(self._pending), {}
        for request in left:
            self.native.free(request.handle)
            self.native.destroy_rkey(request.rkey)
        self.native.close()
        return left

    def _progress(self) -> bool:
        worker, pending = self.native, self._pending
        until, busy = time.perf_counter() + _TURN, False
        while worker.progress():
            busy = True
            if time.perf_counter() > until:
                break
        for request in list(pending):
            if (outcome := worker.outcome(request.handle)) is not None:
                del pending[request]
                worker.destroy_rkey(request.rkey)
                request.handle, request.failure = None, outcome
                request.changed.notify()
        while worker.failures:
            endpoint, why = worker.failures.pop()
            if on_failure := self._on_failure.get(endpoint):
                on_failure(f"the endpoint failed with {why}")
        return busy

    def _access(
        self,
        function: str,
        endpoint: Any,
        region: Region,
        address: int,
        key: bytes,
        changed: Notifier,
    ) -> Request:
        local = region.address, region.size, bool(region.device)
        handle, rkey = self.native.access(function, endpoint, *local, address, key)
        request = self._track(handle, region, changed)
        request.rkey = rkey
        return request

    def _track(self, handle: Any, region: Region | None, changed: Notifier) -> Request:
        request = Request(handle, region, changed)
        if handle is not None:
            self._pending[request] = None
        self._wake()
        return request

    def _wake(self) -> None:
        if self._asleep:
            self._asleep = False
            self.native.signal()


def _devices_for(host: str | None) -> str:
    ip = ipaddress.ip_address(host or "127.0.0.1")
    if chosen := os.environ.get("UCX_NET_DEVICES"):
        return chosen
    if ip.is_loopback or ip.is_unspecified:
        return "lo" if ip.is_loopback else "all"
    if interface := own_addresses().get(str(ip)):
        return ",".join([interface, *rdma_ports()])
    raise UsageError(f"no interface has the address {ip}; set UCX_NET_DEVICES")

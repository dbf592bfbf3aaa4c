"""A message whose large parts may be yet to come."""

import functools
from collections.abc import Callable
from typing import Any

import anyio

from meshcore._base.errors import TransferError
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery.bulk.messages import CUDA_IPC, LINK, SHM, UCX, Manifest
from meshcore._delivery.bulk.receiver import BulkReceiver
from meshcore._delivery.bulk.resources import BulkResources
from meshcore._delivery.bulk.transfers import InboundTransfer
from meshcore._delivery.bulk.ucx_connection import UcxConnection
from meshcore._memory.copier import BLOCKING, SLICE, finish
from meshcore._memory.ipc import IpcName
from meshcore._memory.parts import HostForm
from meshcore._memory.regions import Region
from meshcore._memory.streams import Contexts
from meshcore._memory.unloading import Unloading
from meshcore._native.cuda import Device


class InboundBuffers:
    """It becomes ready once, and calls `on_ready` then, unless it was ready from the start.

    If the sender dies while it `needs_sender` it never does, and whoever holds it must `cancel` it.
    """

    is_ready = True
    on_ready: Callable[[], object] | None = None
    _failure: str | None = None  # not the error, whose frames would hold memory

    def __init__(self, body: bytes, buffers: list[Any]) -> None:
        self.body = body
        self._buffers = buffers

    @property
    def needs_sender(self) -> bool:
        return False

    @property
    def path(self) -> str:
        """By which its last block has come."""
        return SHM

    def take(self) -> list[Any]:
        """The buffers, once it is ready. Raises `TransferError`."""
        buffers, self._buffers = self._buffers, []
        if self._failure is not None:
            raise TransferError(self._failure) from None
        return buffers

    def cancel(self) -> None:
        self.on_ready = None
        self._buffers = []


def map_at_once(receiver: BulkReceiver, manifest: Manifest) -> InboundBuffers | None:
    """For the commonest message, whose parts are all views of one segment."""
    if len(manifest.offers) != 1:
        return None
    for place in manifest.places:
        if place.form is not HostForm.VIEW:
            return None
    (offer,) = manifest.offers
    if offer.path(is_near=receiver.is_near) != SHM or not (region := receiver.map_segment(offer)):
        return None
    block = region.view()
    views = [block[place.start : place.start + place.size] for place in manifest.places]
    return InboundBuffers(manifest.body, views)


class ArrivingBuffers(InboundBuffers):
    """Those that may have to be sent, copied or put on a GPU."""

    def __init__(
        self,
        resources: BulkResources,
        receiver: BulkReceiver,
        ucx_connection: Callable[[bool], UcxConnection | None] | None,
        manifest: Manifest,
        contexts: Contexts,
    ) -> None:
        """`ucx_connection` gives the one for host memory, or with `True` for GPU memory."""
        super().__init__(manifest.body, [])
        self.is_ready = False
        self._resources = resources
        self._receiver = receiver
        self._ucx_connection = ucx_connection
        self._places = manifest.places
        self._changed = Notifier()
        self._inbounds = [InboundTransfer(offer, self._changed) for offer in manifest.offers]
        self._scope: anyio.CancelScope | None = None
        forms = [place.form for place in self._places]
        needs_gpu = not all(isinstance(form, HostForm) for form in forms)
        self._later = [each for each in self._inbounds if not self._begin(each, needs_gpu)]
        to_copy = sum(place.size for place in self._places if place.form is not HostForm.VIEW)
        if not needs_gpu and to_copy <= SLICE and all(each.is_over for each in self._inbounds):
            finish(self._unload(lambda: Unloading(forms, BLOCKING, contexts)))
        else:
            self._scope = anyio.CancelScope()
            make = functools.partial(Unloading, forms, resources.copier, contexts)
            start_protected(resources.remoting.group, self._run, self._scope, make)

    @property
    def needs_sender(self) -> bool:
        """GPU memory that is mapped is sound only while its owner lives."""
        return not self.is_ready and not all(
            inbound.is_over and not isinstance(inbound.offer.name, IpcName)
            for inbound in self._inbounds
        )

    @property
    def path(self) -> str:
        last = self._inbounds[-1]
        return LINK if last.is_by_link else last.offer.path(is_near=self._receiver.is_near)

    def cancel(self) -> None:
        if self._scope is not None:
            self._scope.cancel()
        super().cancel()
        self._let_go()

    def _begin(self, inbound: InboundTransfer, needs_gpu: bool) -> bool:
        """False if that has to wait until it is known which GPU the block is for."""
        offer = inbound.offer
        path = offer.path(is_near=self._receiver.is_near)
        if path == LINK:
            self._receiver.expect(inbound)
        elif path == UCX and not needs_gpu:
            self._receive_by_ucx(inbound, None)
        elif path != SHM:
            if path == CUDA_IPC:
                self._receiver.await_gpu_memory(inbound)
            return False
        elif region := self._receiver.map_segment(offer):
            inbound.complete(region)
        else:
            self._receiver.ask_for(inbound)
        return True

    def _receive_by_ucx(self, inbound: InboundTransfer, into: Region | None) -> None:
        # UCX opens a listener, so only this node's own Config starts it.
        if not (connection := self._ucx_connection and self._ucx_connection(into is not None)):
            return self._receiver.ask_for(inbound)
        try:
            into = into or self._resources.pool.private(inbound.offer.size).region
            connection.receive(inbound, into)
        except TransferError as error:
            self._receiver.give_up(inbound, str(error))

    async def _begin_for_gpu(self, inbound: InboundTransfer, device: Device | None) -> None:
        offer = inbound.offer
        if not offer.by_ucx:
            return await self._receiver.map_gpu_memory(inbound, device)
        block_ref = None
        if device and offer.from_gpu and self._ucx_connection and self._ucx_connection(True):
            block_ref = await self._resources.pool.on_device(device, offer.size)
        if not inbound.is_over:
            self._receive_by_ucx(inbound, block_ref.region if block_ref else None)

    async def _run(self, scope: anyio.CancelScope, make: Callable[[], Unloading]) -> None:
        try:
            with scope:
                await anyio.lowlevel.checkpoint_if_cancelled()
                await self._unload(make)
        finally:
            if not self.is_ready:  # a task outside the node's block may be waiting (G6)
                self.is_ready, self._failure = True, "this node has closed"
            if self.on_ready is not None:
                on_ready, self.on_ready = self.on_ready, None
                on_ready()

    async def _unload(self, make: Callable[[], Unloading]) -> None:
        inbounds, places = self._inbounds, self._places
        try:
            await (unloading := make()).allocate()
            while self._later:
                inbound = self._later.pop()
                mine = [at for at, place in enumerate(places) if inbounds[place.offer] is inbound]
                await self._begin_for_gpu(inbound, unloading.device_of(mine))
            blocks = [await self._wait_for(inbound) for inbound in inbounds]
            regions = [blocks[place.offer].part(place.start, place.size) for place in places]
            buffers = await unloading.finish(regions)
            if self._scope is None or not self._scope.cancel_called:
                self._buffers = buffers
        except TransferError as error:
            self._failure = str(error)
        self._let_go()
        self.is_ready = True

    async def _wait_for(self, inbound: InboundTransfer) -> Region:
        while not inbound.is_over:
            await self._changed.wait()
        if inbound.region is None:
            raise TransferError(inbound.failure)
        return inbound.region

    def _let_go(self) -> None:
        for inbound in self._inbounds:
            self._receiver.give_up(inbound, "it was cancelled")
            inbound.region = None

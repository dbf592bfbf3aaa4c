"""The process group and the CUDA stream that two actors' torch edges have to themselves.

NCCL pairs operations by their order in a communicator, and runs them behind the current stream. On
the default group, a transfer could be paired with a send of the user's, and would hold up compute.

`new_group` will not do: either every rank has to call it, or the group's name depends on how many
each has made. So a backend is made directly, as `new_group` would, under a name of the graph's.
"""

import contextlib
import datetime
import os
import sys
import threading
from typing import Any

from meshcore._base.environment import overriding
from meshcore._memory.gpu import RelaxedCapture

_TAG = 0x6D657368  # any other backend has only this to keep our sends from the user's
_PATIENCE = datetime.timedelta(days=1)  # a busy peer is waited for (G8), and a death is heard of
_TO_CONNECT = datetime.timedelta(minutes=5)  # once both ends have begun to


def backends() -> dict[str, str]:
    """By type of device: those of the default group that can send from it."""
    config = sys.modules["torch.distributed"].get_backend_config()
    pairs = [pair.split(":") for pair in config.split(",")]
    return {device: name for device, name in pairs if name != "gloo" or device == "cpu"}


def world_id() -> bytes:
    """The same in every rank of one default group, and in no other. It blocks."""
    if {"gloo", "nccl"}.isdisjoint(backends().values()):
        return b""  # it may have no store
    return bytes(_default_store().compare_set("meshcore/world", "", os.urandom(12).hex()))


def _default_store() -> Any:
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


class PairGroup:
    """Its backends are made by the first transfer that needs each, when both ends are in that."""

    def __init__(self, name: str, rank: int, peer: int) -> None:
        """The ranks are those in the default group."""
        self._name = f"meshcore/{name}/{min(rank, peer)}-{max(rank, peer)}"
        self._rank = int(rank > peer)
        self._peer = peer
        self._backends: dict[str, Any] = {}
        self._streams: dict[Any, Any] = {}
        self._is_closed = threading.Event()

    def move(self, tensors: list[Any], *, sends: bool) -> None:
        """It blocks, on any thread. The tensors are then ready on every stream."""
        import torch

        works = []
        with contextlib.ExitStack() as stack:
            if device := next((each.device for each in tensors if each.is_cuda), None):
                if device not in self._streams:
                    self._streams[device] = torch.cuda.Stream(device, priority=-1)
                stack.enter_context(RelaxedCapture())
                torch.cuda.set_stream(self._streams[device])  # the thread is this transfer's own
            for tensor in tensors:  # as bytes, since no backend takes every dtype
                items = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
                works.append(self._transfer(items, sends=sends))
            if device:
                self._streams[device].synchronize()
            for work in filter(None, works):
                work.wait(_PATIENCE)  # which raises if it was aborted, and so has moved nothing

    def close(self) -> None:
        """It blocks, and ends any transfer that is under way. On gloo, the other end does that."""
        self._is_closed.set()
        if nccl := self._backends.pop("nccl", None):
            nccl.abort()  # unlike `shutdown`, it does not wait for the other end
        self._backends.clear()

    def _transfer(self, items: Any, *, sends: bool) -> Any:
        """It gives NCCL's work, which is only queued. Any other is over."""
        dist = sys.modules["torch.distributed"]
        if (name := backends()[items.device.type]) not in ("gloo", "nccl"):
            (dist.send if sends else dist.recv)(items, self._peer, tag=_TAG)
            return None
        if (backend := self._backends.get(name)) is None:
            backend = self._backends[name] = self._connect(name)
        work = (backend.send if sends else backend.recv)([items], 1 - self._rank, 0)
        if name == "gloo":
            work.wait(_PATIENCE)
            return None
        work.wait()  # this puts the current stream behind it
        return work

    def _connect(self, name: str) -> Any:
        dist = sys.modules["torch.distributed"]
        store = dist.PrefixStore(f"{self._name}/{name}", _default_store())
        # A wait in the store could not be ended, and would keep the user's code out of that.
        store.set(f"here/{self._rank}", "yes")
        while not store.check([f"here/{1 - self._rank}"]):
            if self._is_closed.wait(0.002):
                raise ConnectionAbortedError
        if name == "gloo":
            return dist.ProcessGroupGloo(store, self._rank, 2, _TO_CONNECT)
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options._timeout = _PATIENCE
        # By default its watchdog ends the process on an error (G9). This has it abort the work.
        with overriding({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
            return dist.ProcessGroupNCCL(store, self._rank, 2, options)

"""What the sending and the receiving side of one node share."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable

from meshcore._base import cgroups
from meshcore._base.errors import TransferError
from meshcore._base.loop import start_protected
from meshcore._delivery.bulk.messages import CUDA_IPC, LINK, SHM, UCX
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._memory.copier import LoopCopier
from meshcore._memory.gpu import GpuJob
from meshcore._memory.pool import Pool
from meshcore._memory.regions import Region
from meshcore._memory.ucx_worker import UcxWorker

_WINDOW = 32 << 20  # each takes a thread


def no_bytes() -> Counter[str]:
    """A count for each path."""
    return Counter(dict.fromkeys([SHM, CUDA_IPC, UCX, LINK], 0))


class ByteCounts(dict[str, int]):
    on_change: Callable[[], object] | None = None

    def __setitem__(self, path: str, count: int) -> None:
        super().__setitem__(path, count)
        if self.on_change is not None:
            self.on_change()


class BulkResources:
    def __init__(
        self, remoting: Remoting, call_soon: Callable[[Callable[[], object]], None]
    ) -> None:
        self.remoting = remoting
        self.reactor = remoting.reactor
        self.call_soon = call_soon
        self.copier = LoopCopier(remoting.platform.threads)
        left = cgroups.memory_left if remoting.platform.is_real else lambda: math.inf
        self.pool = Pool(self.copier, remoting.config.pool_bytes, call_soon, left)
        self.copier.on_reclaim = self.pool.reclaim
        self.ucx_worker: UcxWorker | None = None
        self._gpu_ucx_worker: UcxWorker | None = None
        self._has_tried_cuda = False
        self.bytes_by_path = ByteCounts(no_bytes())

    @property
    def host(self) -> str:
        return self.remoting.ref.host

    @property
    def ucx_workers(self) -> list[UcxWorker]:
        return [each for each in (self.ucx_worker, self._gpu_ucx_worker) if each]

    def is_near(self, peer: Peer) -> bool:
        return peer.ref.host == self.host

    def start_ucx(self) -> None:
        if self.ucx_worker is None:
            self.ucx_worker = self._run(self._new_ucx_worker(with_cuda=False))

    def gpu_ucx_worker(self) -> UcxWorker | None:
        """A second one, which takes GPU memory, if UCX is on and can.

        Making it starts CUDA, after which a fork could not. So ask only with a GPU array in hand.
        """
        if self.ucx_worker is not None and not self._has_tried_cuda:
            self._has_tried_cuda = True
            with contextlib.suppress(TransferError):
                if (worker := self._new_ucx_worker(with_cuda=True)).native.takes_gpu_memory:
                    self._gpu_ucx_worker = self._run(worker)
                else:
                    worker.close()
        return self._gpu_ucx_worker

    def _new_ucx_worker(self, *, with_cuda: bool) -> UcxWorker:
        remoting = self.remoting
        return UcxWorker(
            remoting.tcp_host, in_clear=not remoting.config.encrypt, with_cuda=with_cuda
        )

    def _run(self, worker: UcxWorker) -> UcxWorker:
        start_protected(self.remoting.group, worker.run)
        return worker


class HostReader:
    """Reads a block from front to back, by way of host memory if it is on a GPU."""

    def __init__(self, resources: BulkResources, region: Region) -> None:
        self._resources = resources
        self._region = region
        self._start, self._window = 0, Region(0, 0, None) if region.device else region

    async def read(self, start: int, size: int) -> Region:
        """Up to `size` bytes. Raises `TransferError`."""
        if min(start + size, self._region.size) > self._start + self._window.size:
            source = self._region.part(start, max(size, _WINDOW))
            window = self._resources.pool.private(source.size).region
            await GpuJob(self._resources.copier, {}).copy([(window, source)])
            self._start, self._window = start, window
        return self._window.part(start - self._start, size)

"""What the sending and the receiving side of one node share."""

from collections import Counter
from collections.abc import Callable

from meshcore._delivery.bulk.messages import CUDA_IPC, LINK, SHM, UCX
from meshcore._delivery.peer import Peer
from meshcore._delivery.remoting import Remoting
from meshcore._memory.copier import LoopCopier
from meshcore._memory.gpu import GpuJob
from meshcore._memory.pool import Pool
from meshcore._memory.regions import Region
from meshcore._memory.ucx_worker import UcxWorker


class BulkResources:
    def __init__(
        self, remoting: Remoting, call_soon: Callable[[Callable[[], object]], None]
    ) -> None:
        self.remoting = remoting
        self.reactor = remoting.reactor
        self.call_soon = call_soon
        self.copier = LoopCopier(remoting.platform.threads)
        self.pool = Pool(self.copier, remoting.config.pool_bytes, call_soon)
        self.ucx_worker: UcxWorker | None = None
        self.bytes_by_path = Counter(dict.fromkeys([SHM, CUDA_IPC, UCX, LINK], 0))

    @property
    def host(self) -> str:
        return self.remoting.ref.host

    @property
    def ucx_has_cuda(self) -> bool:
        return self.ucx_worker is not None and self.ucx_worker.native.takes_gpu_memory

    def is_near(self, peer: Peer) -> bool:
        return peer.ref.host == self.host

    async def on_host(self, region: Region) -> Region:
        """`region` itself, or a copy if it is on a GPU. Raises `TransferError`."""
        if region.device is None:
            return region
        copy = self.pool.private(region.size).region
        await GpuJob(self.copier, {}).copy([(copy, region)])
        return copy

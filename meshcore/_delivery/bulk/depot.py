"""What the sending and the receiving side of one node share."""

from collections import Counter
from collections.abc import Callable

from meshcore._delivery.bulk.messages import CUDA_IPC, LINK, SHM, UCX
from meshcore._delivery.peer import Peer
from meshcore._delivery.post import Post
from meshcore._memory.fabric import Fabric
from meshcore._memory.gpu import GpuJob
from meshcore._memory.mover import LoopMover
from meshcore._memory.pool import Pool
from meshcore._memory.regions import Region


class Depot:
    def __init__(self, post: Post, call_soon: Callable[[Callable[[], object]], None]) -> None:
        self.post = post
        self.call_soon = call_soon
        self.mover = LoopMover(post.seams.threads)
        self.pool = Pool(self.mover, post.config.pool_bytes, call_soon)
        self.fabric: Fabric | None = None
        self.bytes_by_path = Counter(dict.fromkeys([SHM, CUDA_IPC, UCX, LINK], 0))

    @property
    def ucx_has_cuda(self) -> bool:
        return self.fabric is not None and self.fabric.worker.takes_gpu_memory

    def is_near(self, peer: Peer) -> bool:
        return peer.ref.host == self.post.ref.host

    async def on_host(self, region: Region) -> Region:
        """`region` itself, or a copy if it is on a GPU. Raises `TransferError`."""
        if region.device is None:
            return region
        copy = self.pool.private(region.size).region
        await GpuJob(self.mover, {}).copy([(copy, region)])
        return copy

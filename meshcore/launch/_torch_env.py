"""The environment that `torch.distributed` needs."""

from collections.abc import Callable, Iterable

from meshcore import Placement
from meshcore._base.address import parse_tcp_address
from meshcore._base.config import as_whole
from meshcore._base.errors import InvalidType, InvalidValue


def torch_env(
    gpus: Iterable[int | str] | str | None = None,
) -> Callable[[Placement], dict[str, str]]:
    """An `env=` after which `torch.distributed.init_process_group()` needs no address or rank.

    MASTER_PORT is free, and new at each restart of the whole mesh.

    Args:
        gpus: Those of each host, as CUDA_VISIBLE_DEVICES would name them. Local rank i then sees
            only `gpus[i]`, as its device 0. Without this, it sees all that its host does.
            In a pool, they go by `Placement.slot`, so no two replicas share one.
            Leave it out for a block that has `gpus=`. There each process sees only its own, so
            LOCAL_RANK, by which scripts choose their device, is 0.
    """
    if isinstance(gpus, Placement):
        raise InvalidType("write env=torch_env(), with the brackets")
    if not isinstance(gpus, Iterable | None):
        raise InvalidType(f"gpus must be a list, such as range({gpus!r}), not {gpus!r}")
    given = gpus.replace(",", " ").split() if isinstance(gpus, str) else gpus or ()
    names = [each if isinstance(each, str) else str(as_whole("a GPU", each, 0)) for each in given]

    def env(placement: Placement) -> dict[str, str]:
        master = parse_tcp_address(placement.rendezvous)
        variables = {
            "RANK": str(placement.rank),
            "WORLD_SIZE": str(placement.size),
            "LOCAL_RANK": str(0 if placement.gpus else placement.local_rank),
            "LOCAL_WORLD_SIZE": str(placement.local_size),
            "MASTER_ADDR": master.host,
            "MASTER_PORT": str(master.port),
        }
        if gpus is not None:
            slot = placement.local_rank if placement.slot is None else placement.slot
            if len(names) < (count := max(placement.local_size, slot + 1)):
                raise InvalidValue(
                    f"{placement.host} has {count} processes, and torch_env was "
                    f"given {len(names)} GPU(s)"
                )
            variables["CUDA_VISIBLE_DEVICES"] = names[slot]
        return variables

    return env

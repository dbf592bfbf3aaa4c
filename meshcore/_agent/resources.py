"""What a host has, and who holds each of its GPUs.

A process gets the lowest GPUs that have room. Where it asks for a fraction, those that its own
block uses least come first, so two blocks of halves have rank i on the same one. A rank that comes
from another host gets those in the same positions, so what fitted there fits here in any order.
"""

import contextlib
import math
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import msgspec

from meshcore._base import cgroups
from meshcore._base.errors import InvalidValue, TransferError

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_ROUNDING = 1e-9  # so that ten tenths fit


class Resources(msgspec.Struct, frozen=True):
    cpus: int
    memory: int
    gpus: tuple[str, ...]


def survey(*, may_ask_driver: bool) -> Resources:
    """Starting the driver can take seconds, and rules out a later fork."""
    if (visible := os.environ.get(VISIBLE_DEVICES)) is not None:
        gpus = parse_visible_devices(visible)
    else:
        gpus = tuple(map(str, range(_count_gpus() if may_ask_driver else 0)))
    return Resources(cgroups.cores(), cgroups.memory(), gpus)


def parse_visible_devices(text: str) -> tuple[str, ...]:
    """As for CUDA, the list ends at the first entry that is no GPU, such as -1."""
    names = []
    for name in (each.strip() for each in text.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            break
        names.append(name)
    return tuple(dict.fromkeys(names))


def _count_gpus() -> int:
    from meshcore._native import cuda  # few agents need it

    with contextlib.suppress(TransferError):  # there is no driver, or it has no GPU
        return len(cuda.devices())
    return 0


class _Holding(msgspec.Struct, frozen=True):
    holder: str
    gpus: tuple[str, ...]
    share: float  # of each


class GpuLedger:
    """A holding is known by its block's agent and its rank."""

    def __init__(self, hostname: str) -> None:
        self.gpus: Sequence[str] = ()
        self._hostname = hostname
        self._holdings: defaultdict[str, dict[int, _Holding]] = defaultdict(dict)

    def claim(
        self, agent: str, ranks: Mapping[int, Sequence[int]], amount: float, holder: str
    ) -> list[dict[int, str]]:
        """For all of the ranks or for none."""
        held, new = self._holdings[agent], dict[int, _Holding]()
        count, share, free = math.ceil(amount), min(amount, 1), self._free()
        uses = Counter(gpu for each in held.values() for gpu in each.gpus)
        for rank in (wanting := [rank for rank in ranks if rank not in held]):
            choices = sorted(
                (at not in ranks[rank], uses[gpu], at)
                for at, gpu in enumerate(self.gpus)
                if free[gpu] + _ROUNDING >= share
            )
            if len(choices) < count:
                raise InvalidValue(self._describe_shortage(agent, len(wanting), amount, holder))
            gpus = tuple(self.gpus[at] for *_, at in choices[:count])
            new[rank] = _Holding(holder, gpus, share)
            uses.update(gpus)
            free |= {gpu: free[gpu] - share for gpu in gpus}
        held |= new
        return [{self.gpus.index(gpu): gpu for gpu in held[rank].gpus} for rank in ranks]

    def room(self, amount: float) -> int:
        shares = sum(int((free + _ROUNDING) / min(amount, 1)) for free in self._free().values())
        return shares // math.ceil(amount)

    def release(self, agent: str, rank: int) -> None:
        self._holdings[agent].pop(rank, None)

    def release_all(self, agent: str) -> None:
        self._holdings.pop(agent, None)

    def _free(self) -> dict[str, float]:
        free = dict.fromkeys(self.gpus, 1.0)
        for held in self._holdings.values():
            for holding in held.values():
                for gpu in holding.gpus:
                    free[gpu] -= holding.share
        return free

    def _describe_shortage(self, agent: str, processes: int, amount: float, holder: str) -> str:
        wish = f"{holder} needs {amount:g} GPU(s) for each of {processes} process(es)"
        if not self.gpus:
            return f"{wish} on {self._hostname}, which has none"
        lines = []
        for owner, held in self._holdings.items():
            shares = defaultdict[str, float](float)
            for holding in held.values():
                for gpu in holding.gpus:
                    shares[gpu] += holding.share
            parts = (
                f"GPU {gpu}" if shares[gpu] + _ROUNDING >= 1 else f"{shares[gpu]:g} of GPU {gpu}"
                for gpu in self.gpus
                if gpu in shares
            )
            if held:
                who = "it already" if owner == agent else holding.holder
                lines.append(f"{who} holds {', '.join(parts)}")
        holders = "; ".join(lines) or "nobody holds any"
        return f"{wish} on {self._hostname}, which has {len(self.gpus)}: {holders}"

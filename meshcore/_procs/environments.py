"""What each process of one mesh is told at its start: its GPUs, a rendezvous, and `env=`.

- All that are running have been told the same rendezvous, so there is a new one only when none is.
- A rank keeps its GPUs through restarts, for as long as it stays on its host.
"""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Collection

from meshcore._agent import messages
from meshcore._agent.resources import VISIBLE_DEVICES
from meshcore._base.address import TcpAddress
from meshcore._base.errors import InvalidValue
from meshcore._base.shape import Selection
from meshcore._procs.agents import Agents
from meshcore._procs.placement import Placement, encode_variables
from meshcore._procs.plans import Plan
from meshcore._procs.rank_variables import TORCH_GROUP
from meshcore._procs.remote_agent import AgentGone, RemoteAgent

_TORCH = {name.encode() for name in TORCH_GROUP}


class Environments:
    def __init__(self, agents: Agents, plan: Plan, procs: Selection, replica: int | None) -> None:
        self._agents = agents
        self._plan = plan
        self._procs = procs
        self._replica = replica
        self._rendezvous = "127.0.0.1:0"  # in case rank 0's host is lost at once

    async def work_out(
        self, procs: Collection[int], *, is_whole: bool
    ) -> dict[int, dict[bytes, bytes]]:
        """It raises `UsageError` if there are too few GPUs, and whatever `env=` does."""
        gpus = await self._claim_gpus(procs) if self._plan.gpus else {}
        if is_whole and callable(self._plan.env):
            first = self._agents.at(self._procs.ranks[0])
            with contextlib.suppress(AgentGone):
                self._rendezvous = str(await first.ask(messages.FindPort(), TcpAddress))
        found = {proc: self._variables(proc, gpus.get(proc, ())) for proc in procs}
        self._agents.has_collectives |= any(each.keys() >= _TORCH for each in found.values())
        return found

    async def _claim_gpus(self, procs: Collection[int]) -> dict[int, tuple[str, ...]]:
        assert self._plan.gpus is not None
        by_host = defaultdict[RemoteAgent, dict[int, list[int]]](dict)
        for proc in sorted(procs):
            agent = self._agents.at(proc)
            before, positions = self._agents.gpus_had.get(proc, (agent, []))
            by_host[agent][proc] = [] if before is agent else positions
        kind = "a pool" if self._replica is not None else f"a block of shape {self._procs.shape!r}"
        holder = repr(self._plan.name) if self._plan.name else kind
        claims: dict[RemoteAgent, messages.Question] = {
            agent: messages.Claim(some, self._plan.gpus, holder) for agent, some in by_host.items()
        }
        names = {}
        for agent, answer in (await self._agents.ask(claims, list[dict[int, str]])).items():
            for proc, gpus in zip(by_host[agent], answer, strict=True):
                self._agents.gpus_had[proc] = agent, list(gpus)
                names[proc] = tuple(gpus.values())
        return names

    def _variables(self, proc: int, gpus: tuple[str, ...]) -> dict[bytes, bytes]:
        env = self._plan.env or {}
        variables = encode_variables(env(self._placement(proc, gpus)) if callable(env) else env)
        if self._plan.gpus is not None:
            ours = ",".join(gpus).encode()
            if variables.setdefault(VISIBLE_DEVICES.encode(), ours) != ours:
                raise InvalidValue(f"gpus= sets {VISIBLE_DEVICES}, so env= must leave it out")
        return variables

    def _placement(self, proc: int, gpus: tuple[str, ...]) -> Placement:
        layout, (shape, procs) = self._agents.layout, (self._procs.shape, self._procs.ranks)
        slots, rank = layout.ranks_of(layout.host_of(proc)), procs.index(proc)
        first, end = (bisect.bisect_left(procs, at) for at in (slots.start, slots.stop))
        return Placement(
            rank=rank,
            coords=shape.coords(rank),
            size=shape.size,
            host=self._agents.at(proc).peer.ref.hostname,
            local_rank=rank - first,
            local_size=end - first,
            rendezvous=self._rendezvous,
            replica=self._replica,
            slot=None if self._replica is None else slots.index(proc),
            gpus=gpus,
        )

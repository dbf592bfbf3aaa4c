"""The coordinator's rules: which versions there are, who has them and who reads them. No I/O.

    draft --every rank has committed--> kept --newer ones, or a death--> retired --no lease--> gone

1. A version is known by its identity, not by its number, which a restarted trainer may use again.
2. A snapshot is reused only once its version is gone. So a lease that has lasted to the end of a
   pull proves that all of it was of one version.
3. A rank has at most `keep` + 1 snapshots. To make room, the oldest version that nobody reads goes
   early. If there is none, the rank waits.
4. When a publisher ends, the drafts lose its parts, and those of whoever made the last version with
   it. They may all go back to a checkpoint, and must not be joined with what came before.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator

from meshcore import Loan
from meshcore._base.errors import InvalidValue
from meshcore._base.waits import name_ranks
from meshcore.weights._chains import Chains, Pull
from meshcore.weights._layouts import Layout, find_flaw
from meshcore.weights._messages import Address, Retain, Source


class Part:
    """One rank's snapshot. It has no loan until it has been committed."""

    def __init__(self, id: int, address: Address, author: Hashable, layout: Layout) -> None:
        self.id = id
        self.address = address
        self.author: Hashable = author
        self.layout = layout
        self.loan: Loan | None = None


class Version:
    def __init__(self, number: int) -> None:
        self.number = number
        self.parts: dict[int, Part] = {}
        self.leases: dict[tuple[str, int], Pull] = {}  # by node and id
        self.chains = Chains()
        self.flaw: str | None = None
        self.is_lost = False


class Catalog:
    def __init__(self, size: int, keep: int, tell: Callable[[str, Retain], object]) -> None:
        """`tell` has a node free what it will not be reusing."""
        self.size = size
        self.drafts: dict[int, Version] = {}
        self.kept: list[Version] = []  # the newest last
        self.trouble = ""  # what has gone wrong since a version was last completed
        self._keep = keep
        self._tell = tell
        self._retired: list[Version] = []
        self._homes: dict[int, str] = {}  # the node from which each rank last published
        self._authors: set[Hashable] = set()  # of the last version that was completed
        self._outgoing: int | None = None  # the newest, if it has gone to make room for a draft
        self._last_id = 0
        self._checked: list[bytes] = []  # the layouts that were last found to be whole

    @property
    def latest(self) -> int | None:
        if self._outgoing is not None and self.drafts:
            return self._outgoing
        return self.kept[-1].number if self.kept else None

    # Publishing

    def prepare(self, rank: int, number: int, author: Hashable) -> int | None:
        """Give up the drafts which this shows will never be whole.

        If `author` has given its part of that very version, this is the id of its snapshot.
        """
        if self.kept and (part := self.kept[-1].parts[rank]).author == author:
            if number == (newest := self.kept[-1].number):
                return part.id
            if number < newest:
                raise InvalidValue(
                    f"version {number} is below {newest}, which rank {rank} has published; if "
                    "your steps can go back, count the versions apart from them"
                )
        ahead = {rank, *(self.drafts[number].parts if number in self.drafts else ())}
        for draft in list(self.drafts.values()):
            if draft.number >= number:
                self.withdraw(draft, rank)
            elif skipped := ahead - draft.parts.keys():
                self._give_up(draft, f"{name_ranks(skipped)} skipped version {draft.number}")
        return None

    def make_room(self, rank: int, node: str) -> bool:
        """Whether there is now room for one more snapshot."""
        held = self.held(rank, node)
        if len(held) <= self._keep:
            return True
        is_ahead = any(version in held for version in self.drafts.values())
        for version in self.kept[:-1] if is_ahead else self.kept:
            if version in held and not version.leases:
                if version.number == self.latest:
                    self._outgoing = version.number
                self._retire(version)
                return True
        return False

    def begin(
        self, rank: int, number: int, address: Address, author: Hashable, layout: Layout
    ) -> tuple[Version, Retain]:
        """The last rank to do so shows whether the version is whole."""
        home, self._homes[rank] = self._homes.get(rank), address.node
        if home is not None and home != address.node:
            self._tell(home, self._retain(rank, home))
        self._last_id += 1
        retain = self._retain(rank, address.node)
        draft = self.drafts.setdefault(number, Version(number))
        draft.parts[rank] = Part(self._last_id, address, author, layout)
        if len(draft.parts) == self.size and (flaw := self._find_flaw(draft)):
            draft.flaw = f"version {number} was refused: {flaw}"
            self._give_up(draft, draft.flaw)
        return draft, retain

    def commit(self, draft: Version, rank: int, loan: Loan) -> None:
        if self.drafts.get(draft.number) is not draft or rank not in draft.parts:
            return
        draft.parts[rank].loan = loan
        if not self.missing(draft):
            del self.drafts[draft.number]
            earlier = [version for version in self.kept if version.number < draft.number]
            staying = [*earlier, draft][-self._keep :]
            for version in [version for version in self.kept if version not in staying]:
                self._retire(version)
            self.kept, self._outgoing, self.trouble = staying, None, ""
            self._authors = {part.author for part in draft.parts.values()}

    def withdraw(self, draft: Version, rank: int) -> None:
        if self.drafts.get(draft.number) is not draft or rank not in draft.parts:
            return
        node = draft.parts.pop(rank).address.node
        if not draft.parts:
            del self.drafts[draft.number]
            self._outgoing = self._outgoing if self.drafts else None
        if self._homes[rank] != node:
            self._tell(node, self._retain(rank, node))

    def missing(self, draft: Version) -> list[int]:
        done = {rank for rank, part in draft.parts.items() if part.loan is not None}
        return [] if len(done) == self.size else [at for at in range(self.size) if at not in done]

    def held(self, rank: int, node: str) -> list[Version]:
        found = ((version, version.parts.get(rank)) for version in self._versions())
        return [version for version, part in found if part and part.address.node == node]

    # Pulling

    def find(self, number: int | None) -> Version | None:
        wanted = self.latest if number is None else number
        return next((version for version in self.kept if version.number == wanted), None)

    def has_passed(self, number: int) -> bool:
        """Whether it is not kept, and will not come."""
        if self.latest is None or number in self.drafts:
            return False
        return number <= self.latest and self.find(number) is None

    def lease(self, version: Version, pull: Pull) -> tuple[list[Source], list[Layout], bool]:
        """Its sources, the best first; their layouts; and whether it will be a relay itself."""
        node, host = pull.address.node, pull.address.host
        for other in self.kept:  # that was probably into the same arrays
            other.chains.drop(node, lambda it: it.layout.digest == pull.layout.digest)
        is_relay = any(part.address.host != host for part in version.parts.values())
        relays = version.chains.join(pull) if is_relay else []
        # Each starts at a different rank, to spread the reads of what several ranks have.
        ranks = sorted(version.parts, key=lambda rank: (rank - len(version.leases)) % self.size)
        parts = [(rank, version.parts[rank]) for rank in ranks]
        sources = [Source(it.address, it.id, it.layout.digest) for it in relays]
        sources += [
            Source(it.address, it.id, it.layout.digest, rank, it.loan) for rank, it in parts
        ]
        near = [it for it in sources if it.address.host == host]
        near.sort(key=lambda it: it.rank is None)  # a publisher here comes before any relay
        sources = near + [it for it in sources if it.address.host != host]
        version.leases[node, pull.id] = pull
        return sources, [it.layout for it in relays] + [it.layout for _, it in parts], is_relay

    def confirm(self, node: str, id: int, silent: list[str]) -> bool:
        """End the lease of a pull that has finished, and say whether it had lasted."""
        for version in self._versions():
            if pull := version.leases.get((node, id)):
                for other in silent:
                    version.chains.drop(other)
                self._end_lease(version, pull)
                return True
        return False

    def abandon(self, version: Version, pull: Pull) -> None:
        """Unless it has been confirmed."""
        if (pull.address.node, pull.id) in version.leases:
            version.chains.drop(pull.address.node, lambda it: it is pull)
            self._end_lease(version, pull)

    # Deaths

    def lose_author(self, author: Hashable, how: str) -> None:
        """It has ended, or been replaced. The versions that are whole stay, with its process."""
        stale: set[Hashable] = {author}
        if author in self._authors:
            stale, self._authors = self._authors, set()
        for version in list(self._versions()):
            for rank, part in list(version.parts.items()):
                if part.author in stale and self.drafts.get(version.number) is version:
                    self.trouble = f"version {version.number} was given up, since {author} {how}"
                    self.withdraw(version, rank)
                elif part.author == author:
                    part.author = None

    def lose_node(self, node: str, how: str) -> None:
        for version in list(self._versions()):
            version.chains.drop(node)
            for rank, part in list(version.parts.items()):
                if part.address.node != node:
                    continue
                self.trouble = f"rank {rank} {part.address.place} {how}"
                self.withdraw(version, rank)
                if version in self.kept or version in self._retired:
                    version.is_lost = True
        if lost := [version for version in self.kept if version.is_lost]:
            for version in lost:
                self._retire(version)
            self._outgoing = None

    # In words

    def describe_wait(self, number: int | None) -> str:
        """Why there is no such version yet."""
        draft = self.drafts.get(max(self.drafts, default=-1) if number is None else number)
        if draft is not None:
            state = f"version {draft.number} lacks {name_ranks(self.missing(draft))}"
        elif self.latest is None:
            state = "no rank is publishing any"
        else:
            state = f"the newest is {self.latest}"
        return f"{state}; {self.trouble}" if self.trouble else state

    def describe_room(self, rank: int, node: str) -> str:
        reasons = []
        for version in sorted(self.held(rank, node), key=lambda it: it.number):
            if version.leases:
                reader = next(iter(version.leases.values())).author
                reasons.append(f"version {version.number} is being pulled by {reader}")
            elif missing := self.missing(version):
                reasons.append(f"version {version.number} lacks {name_ranks(missing)}")
        return "; ".join(reasons)

    def _versions(self) -> Iterator[Version]:
        return itertools.chain(self.drafts.values(), self.kept, self._retired)

    def _give_up(self, draft: Version, why: str) -> None:
        self.trouble = why
        for rank in list(draft.parts):
            self.withdraw(draft, rank)

    def _find_flaw(self, draft: Version) -> str | None:
        digests = [draft.parts[rank].layout.digest for rank in range(self.size)]
        if digests != self._checked:
            if flaw := find_flaw({rank: part.layout for rank, part in draft.parts.items()}):
                return flaw
            self._checked = digests
        return None

    def _end_lease(self, version: Version, pull: Pull) -> None:
        del version.leases[pull.address.node, pull.id]
        version.chains.finish(pull)
        self._sweep()

    def _retire(self, version: Version) -> None:
        self.kept.remove(version)
        self._retired.append(version)
        self._sweep()

    def _sweep(self) -> None:
        for version in [version for version in self._retired if not version.leases]:
            self._retired.remove(version)
            for rank, part in version.parts.items():
                if version.is_lost or self._homes[rank] != part.address.node:
                    self._tell(part.address.node, self._retain(rank, part.address.node))

    def _retain(self, rank: int, node: str) -> Retain:
        ids = frozenset(version.parts[rank].id for version in self.held(rank, node))
        return Retain(rank, self._last_id, ids)

"""One publish: waiting for room, taking the snapshot, and committing it."""

from meshcore._base.errors import InvalidValue
from meshcore.weights._copying import Copying
from meshcore.weights._member import Member
from meshcore.weights._messages import Repeat
from meshcore.weights._snapshots import Packing


async def publish(
    member: Member, packing: Packing, rank: int, version: int, seconds: float
) -> None:
    coordinator, copying = member.coordinator, Copying(member.node.copier, member.node.contexts)
    asked = member.node.ref.id, rank, version, packing.layout, seconds
    async with coordinator.stream_one("reserve", *asked) as turn:
        if isinstance(answer := await anext(turn), Repeat):
            if not await member.snapshot(answer.id).matches(packing, copying):
                raise InvalidValue(f"rank {rank} has published other values as version {version}")
            return
        async with member.claim(answer, packing) as snapshot:
            await snapshot.fill(packing, copying)
            await coordinator.call_one("commit", rank, snapshot.id, snapshot.loan)

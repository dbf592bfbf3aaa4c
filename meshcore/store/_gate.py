"""What an encrypted store has that torch's lacks: TLS, and the proof of a key."""

from typing import TypeAlias

from meshcore import Config
from meshcore._lowlevel import Gate, Seams, Service, current_keyring, sleep_awake
from meshcore.abc import Connection

Errors: TypeAlias = tuple[type[Exception], ...]

# A TLS record whose length was altered never ends. It gets as long as a silent machine does.
STALL = 60.0


def gate_for(config: Config, seams: Seams, warn_of: Errors = ()) -> Gate | None:
    if not config.encrypt:
        return None
    me = seams.new_ref()
    return Gate(lambda: me, current_keyring(seams), Service.STORE, warn_of)


async def has_stalled(connection: Connection) -> bool:
    """Wait, and say whether the record that is unfinished now still is."""
    record = connection.unfinished_record
    await sleep_awake(STALL, steps=5)
    return record == connection.unfinished_record

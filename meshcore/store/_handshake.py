"""What an encrypted store has that torch's lacks: TLS, and the proof of a key."""

from typing import TypeAlias

from meshcore import Config
from meshcore._base.loop import sleep_awake
from meshcore._lowlevel import current_keyring
from meshcore._protocol.handshake import Service
from meshcore._transport.handshaker import Handshaker
from meshcore._transport.platform import Platform
from meshcore.abc import Connection

Errors: TypeAlias = tuple[type[Exception], ...]

# A TLS record whose length was altered never ends. It gets as long as a silent machine does.
STALL = 60.0


def handshaker_for(config: Config, platform: Platform, warn_of: Errors = ()) -> Handshaker | None:
    if not config.encrypt:
        return None
    me = platform.new_ref()
    return Handshaker(lambda: me, current_keyring(platform), Service.STORE, warn_of)


async def has_stalled(connection: Connection) -> bool:
    """Wait, and say whether the record that is unfinished now still is."""
    record = connection.unfinished_record
    await sleep_awake(STALL, steps=5)
    return record == connection.unfinished_record

"""Listening on an address that a user gave."""

import contextlib
from collections.abc import Iterator

from meshcore._base.address import Address, TcpAddress
from meshcore._base.errors import MeshError
from meshcore.abc import Listener, Network


async def resolve(network: Network, address: Address) -> Address:
    """A name stands for the first of its addresses."""
    if isinstance(address, TcpAddress) and address.ip is None:
        with _explaining(address):
            return (await network.resolve(address))[0]
    return address


def listen(network: Network, address: Address) -> Listener:
    with _explaining(address):
        return network.listen(address)


@contextlib.contextmanager
def _explaining(address: Address) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MeshError(f"cannot listen on {address}: {error.strerror}") from error

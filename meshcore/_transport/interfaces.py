"""This machine's own addresses, as the kernel lists them. Nothing is sent to find them out."""

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterator

from meshcore._base.errors import InvalidValue

_MESSAGE, _ADDRESS, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("BBBBI"), struct.Struct("HH")
_NEW_ADDRESS, _GET_ADDRESSES, _DUMP = 20, 22, 0x301
_PEER, _LOCAL = 1, 2  # the first is ours too, unless there is a second


def own_addresses(interface: str | None = None) -> dict[str, str]:
    """The interface of each address that another machine might use; loopback's first.

    `interface` is as in `Config`: a name, or a network.
    """
    found = {
        ip: name for name, ip in _list_addresses() if not (ip.is_link_local and ip.version == 6)
    }
    chosen = sorted(found, key=lambda ip: (not ip.is_loopback, ip.version))
    if interface is not None:
        network = None
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(interface, strict=False)
        chosen = [ip for ip in chosen if (ip in network if network else found[ip] == interface)]
        if not chosen:
            have = ", ".join(f"{name} {ip}" for ip, name in found.items())
            raise InvalidValue(
                f"Config.interface is {interface!r}, and {socket.gethostname()} has only: {have}"
            )
    return {str(ip): found[ip] for ip in chosen}


def _list_addresses() -> Iterator[tuple[str, ipaddress.IPv4Address | ipaddress.IPv6Address]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
        size = _MESSAGE.size + _ADDRESS.size
        kernel.send(_MESSAGE.pack(size, _GET_ADDRESSES, _DUMP, 0, 0) + bytes(_ADDRESS.size))
        while True:
            for kind, body in _split(kernel.recv(1 << 16), _MESSAGE):
                if kind != _NEW_ADDRESS:
                    return
                fields = dict(_split(body[_ADDRESS.size :], _ATTRIBUTE))
                name = socket.if_indextoname(_ADDRESS.unpack_from(body)[4])
                yield name, ipaddress.ip_address(fields.get(_LOCAL) or fields[_PEER])


def _split(data: bytes, head: struct.Struct) -> Iterator[tuple[int, bytes]]:
    while data:
        size, kind, *_ = head.unpack_from(data)
        yield kind, data[head.size : size]
        data = data[size + -size % 4 :]

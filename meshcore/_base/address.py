"""Where a node is."""

import ipaddress
import re
from typing import TypeAlias

import msgspec

from meshcore._base.errors import InvalidType, InvalidValue


class TcpAddress(msgspec.Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as a number, or `None` if it is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None


class UnixAddress(msgspec.Struct, frozen=True):
    """A name in Linux's abstract namespace, which leaves no file behind (G1)."""

    name: str

    def __str__(self) -> str:
        return f"unix:@{self.name}"


Address: TypeAlias = TcpAddress | UnixAddress

_UNIX = re.compile(r"(?i:unix):@([!-~]{1,100})")
_TCP = re.compile(
    r"(?:tcp://)?(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))"
    r":(?P<port>[0-9]{1,5})/?",
    re.ASCII | re.IGNORECASE,
)


def parse_address(text: str) -> Address:
    """Read "host:port", "[ipv6]:port" or "unix:@name"."""
    if not isinstance(text, str):
        raise InvalidType(f'an address is a string such as "127.0.0.1:29500", not {text!r}')
    if match := _UNIX.fullmatch(text.strip()):
        return UnixAddress(match[1])
    if len(text) < 1000 and (match := _TCP.fullmatch(text.strip())):
        address = TcpAddress(match["ipv6"] or match["host"].lower(), int(match["port"]))
        if address.port > 65535:
            raise InvalidValue(f"the port in {text!r} is past 65535")
        if match["host"] or address.ip:
            return address
    raise InvalidValue(
        f'{text[:100]!r} is not an address; write "host:port", or "[::1]:port" for IPv6'
    )


def parse_tcp_address(text: str) -> TcpAddress:
    if isinstance(address := parse_address(text), UnixAddress):
        raise InvalidValue(f'{text!r} is not a TCP address; write "host:port"')
    return address


class NodeRef(msgspec.Struct, frozen=True, array_like=True):
    """All that it takes to reach one incarnation of a node, and to hear of its death."""

    id: str
    host: str  # "machine", or "machine/n" where one machine plays several hosts
    hostname: str
    pid: int
    tcp: TcpAddress | None = None
    leader: "NodeRef | None" = None  # the agent that answers for its liveness

    @property
    def unix(self) -> UnixAddress:
        return UnixAddress(f"meshcore-{self.id}")

    def address_from(self, host: str) -> Address | None:
        """What a node on `host` should dial, if anything."""
        if self.tcp is not None and self.host != host:
            return self.tcp
        return self.unix if self.shares_machine(host) else None

    def shares_machine(self, host: str) -> bool:
        return self.host.partition("/")[0] == host.partition("/")[0]

    @property
    def place(self) -> str:
        return f"on {self.hostname} (pid {self.pid})"

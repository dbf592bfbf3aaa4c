"""Settings."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, get_args

import attrs

from meshcore._base.errors import InvalidType, InvalidValue
from meshcore._base.paths import absolute
from meshcore._base.stored import Stored

MAX_MESSAGE_SIZE = 1 << 40

Bulk: TypeAlias = Literal["auto", "ucx", "link"]


def check_number(
    name: str, value: object, least: float, most: float = math.inf, *, whole: bool = False
) -> None:
    """Raise a `UsageError` unless `value` is a number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, int if whole else (int, float)):
        raise InvalidType(f"{name} must be a {'whole ' if whole else ''}number, not {value!r}")
    if not least <= value <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InvalidValue(f"{name} must be {bounds}, not {value!r}")


def as_whole(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """As `check_number`, for something that may well be one of NumPy's integers."""
    if isinstance(value, numbers.Integral) and not isinstance(value, int):
        value = int(value)
    check_number(name, value, least, most, whole=True)
    return int(value)


def _number(least: float, most: float = math.inf, *, whole: bool = False) -> Callable[..., None]:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        check_number(f"Config.{field.name}", value, least, most, whole=whole)

    return validate


def _check_bulk(_: object, field: object, value: object) -> None:
    if not isinstance(value, str) or value not in get_args(Bulk):
        raise InvalidValue(f'Config.bulk must be "auto", "ucx" or "link", not {value!r}')


def _check_encrypt(config: "Config", field: object, value: object) -> None:
    if not isinstance(value, bool):
        raise InvalidType(f"Config.encrypt must be True or False, not {value!r:.80}")
    if config.tls is not None and not value:
        raise InvalidValue("Config has both tls= and encrypt=False; leave one out")


def _path(value: "str | os.PathLike[str]") -> str:
    if not isinstance(value, str | os.PathLike):
        raise InvalidType(f"TLS takes the paths of PEM files, not {type(value).__name__}")
    if "\n" in (path := os.fsdecode(value)) or "\0" in path:
        raise InvalidValue("TLS takes the paths of PEM files, not what is in them")
    return absolute(path)


@attrs.frozen(kw_only=True)
class TLS:
    """PEM files for mutual TLS. Each host reads its own, at the same paths.

    Attributes:
        cert: This host's certificate, which serves for both ends of a connection.
        key: Its private key, unless that is in the same file.
        ca: The authority whose certificates are accepted.
    """

    cert: str = attrs.field(converter=_path)
    key: str | None = attrs.field(default=None, converter=attrs.converters.optional(_path))
    ca: str = attrs.field(converter=_path)


def _trace_path(value: "str | os.PathLike[str] | None") -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise InvalidType(f"Config.trace must be the path of a file, not {value!r:.80}")
    if not (path := os.fsdecode(value)).isprintable() or not path.strip():
        raise InvalidValue(f"Config.trace must be the path of a file, not {path!r:.80}")
    return absolute(path)


def _optional(kind: type) -> Callable[..., None]:
    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, kind | None):
            raise InvalidType(f"Config.{field.name} must be a {kind.__name__}, not {value!r:.80}")

    return validate


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Config(Stored):
    """Settings for a node or a mesh of processes. Times are in seconds.

    Attributes:
        grace: How long actors get to finish when their block ends, before they are killed.
        host_timeout: How long another machine may be out of reach before it counts as dead.
            A program with no agent gets 1.5 times as long.
        notice: How long a host goes on after a SIGTERM, before it stops in good order.
        window: How many messages one sender may have queued for one actor (G7).
        window_bytes: The same limit in bytes. An empty window admits a message of any size.
        fanout: How many agents a sender or a relay passes a message on to.
        max_message_size: The largest message, arrays included, that this node will send.
        poll: How long to keep polling after traffic before going to sleep. 0 turns it off.
        bulk: How large data travels. "auto" is shared memory or CUDA IPC within a host, and the
            link between hosts. "link" uses the link for everything. "ucx" uses UCX within a host,
            and between hosts too if `encrypt` is off.
        pool_bytes: How much idle memory a node keeps, to reuse for large data.
        interface: The one for traffic between hosts: its name, such as "ib0", or its network,
            such as "10.1.0.0/16". The default is the first by which every host reaches the owner.
        encrypt: Whether TCP links are under TLS. Turn it off, at both ends, only on a network
            where nobody else can read or write. Only then does UCX go between hosts.
        tls: Has both ends of each TCP link show a certificate from your own authority too.
        trace: A file to write every process's calls, casts and handlers to, for Perfetto.
    """

    grace: float = attrs.field(default=5.0, validator=_number(0))
    host_timeout: float = attrs.field(default=30.0, validator=_number(0.1, 86_400))
    notice: float = attrs.field(default=30.0, validator=_number(0))
    window: int = attrs.field(default=256, validator=_number(1, 1 << 20, whole=True))
    window_bytes: int = attrs.field(
        default=16 << 20, validator=_number(1, MAX_MESSAGE_SIZE, whole=True)
    )
    fanout: int = attrs.field(default=8, validator=_number(1, 1 << 16, whole=True))
    max_message_size: int = attrs.field(
        default=64 << 30, validator=_number(1 << 16, MAX_MESSAGE_SIZE, whole=True)
    )
    poll: float = attrs.field(default=200e-6, validator=_number(0, 1))
    bulk: Bulk = attrs.field(default="auto", validator=_check_bulk)
    pool_bytes: int = attrs.field(
        default=4 << 30, validator=_number(0, MAX_MESSAGE_SIZE, whole=True)
    )
    interface: str | None = attrs.field(default=None, validator=_optional(str))
    encrypt: bool = attrs.field(default=True, validator=_check_encrypt)
    tls: TLS | None = attrs.field(default=None, validator=_optional(TLS))
    trace: str | None = attrs.field(default=None, converter=_trace_path)


def check_same_links(config: Config, of_node: Config) -> None:
    for name in ("encrypt", "tls"):
        if getattr(config, name) != getattr(of_node, name):
            raise InvalidValue(
                f"Config.{name} must be the same for these processes as for their node"
            )


def config_or(config: Config | None, default: Config) -> Config:
    if config is not None and not isinstance(config, Config):
        raise InvalidType(f"config must be a meshcore.Config, not {config!r}")
    return config or default

"""Reading hosts from a list, or from a hostfile as Open MPI, MPICH and PBS have them."""

import contextlib
import ipaddress
import os
import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from meshcore._base.address import TcpAddress
from meshcore._base.errors import InvalidValue
from meshcore._base.paths import absolute
from meshcore._procs.launcher import MAX_HOSTS
from meshcore.launch._hostlist import expand_hostlist
from meshcore.launch._remote import words

_MAX_FILE = 16 << 20
_MOST_SLOTS = 1024
_MOST_REPEATS = 1 << 20  # PBS has a line for each core
_LOGIN = re.compile(
    r"(?:(?P<user>\w[\w.@$\\-]*)@)?"
    r"(?:\[(?P<bracketed>[\w:.%]+)\]|(?P<ipv6>[\w.%]*:[\w.%]*:[\w:.%]*)|(?P<name>\w[\w.+-]*))"
    r"(?::(?P<number>[0-9]{1,5}))?"
)
_SETTING = re.compile(r"(?:max[_-]?slots|slots(?:[_-]max)?|cpus?|count)=[0-9]+", re.IGNORECASE)


@attrs.frozen
class Login:
    user: str | None
    host: str
    port: int | None

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        return f"{user}{TcpAddress(self.host, self.port) if self.port else self.host}"

    @property
    def arguments(self) -> list[str]:
        """For ssh."""
        user = ["-l", self.user] if self.user else []
        port = ["-p", str(self.port)] if self.port else []
        return [*user, *port, "--", self.host]


def parse_hosts(hosts: object) -> list[Login]:
    """Each host once, in the order first named. A string is a file's path if it could be one."""
    if isinstance(hosts, os.PathLike) or (
        isinstance(hosts, str) and ("/" in hosts or os.path.isfile(hosts))
    ):
        logins = _read(Path(absolute(hosts)))
    else:
        entries = [hosts] if isinstance(hosts, str) else words("hosts", hosts)
        logins = (login for entry in entries for login in _parse_list(entry, "hosts"))
    unique: dict[Login, Login] = {}
    for count, login in enumerate(logins):
        unique.setdefault(attrs.evolve(login, host=login.host.lower()), login)
        if len(unique) > MAX_HOSTS or count > _MOST_REPEATS:
            raise InvalidValue(f"{str(hosts)[:80]!r} is past the limit of {MAX_HOSTS} hosts")
    if not unique:
        raise InvalidValue(f"there is no host in {str(hosts)!r}")
    return list(unique.values())


def _read(path: Path) -> Iterator[Login]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE + 1)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or "it is not UTF-8 text"
        raise InvalidValue(f"cannot read the hostfile {str(path)!r}: {why}") from None
    if len(text) > _MAX_FILE:
        raise InvalidValue(f"the hostfile {str(path)!r} is past the limit of 16 MiB")
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{str(path)!r}, line {number}"
        host, *settings = "=".join(map(str.strip, line.partition("#")[0].split("="))).split() or [
            ""
        ]
        for setting in settings:
            if not _SETTING.fullmatch(setting):
                raise InvalidValue(
                    f"{where}: {setting[:80]!r} is not understood; a line has one host, and "
                    "perhaps slots=N. Put ports and users in ssh's config"
                )
        for login in _parse_list(host, where):
            if (login.port or 0) > _MOST_SLOTS:
                raise InvalidValue(
                    f"{where}: in a hostfile {host!r} means {login.port} slots, not a port; "
                    "put that in ssh's config"
                )
            yield attrs.evolve(login, port=None)


def _parse_list(text: str, where: str) -> Iterator[Login]:
    try:
        yield from map(_parse, expand_hostlist(text))
    except InvalidValue as error:
        raise InvalidValue(f"{where}: {error}") from None


def _parse(text: str) -> Login:
    if len(text) < 400 and (found := _LOGIN.fullmatch(text)):
        port, ip = found["number"] and int(found["number"]), found["bracketed"] or found["ipv6"]
        with contextlib.suppress(ValueError):
            if (port or 0) < 1 << 16:
                return Login(
                    found["user"],
                    str(ipaddress.ip_address(ip)) if ip else found["name"],
                    port or None,
                )
    raise InvalidValue(f"{text[:80]!r} is not a host; write [user@]host[:number]")

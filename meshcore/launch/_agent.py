"""`meshcore agent`, as a launcher starts it: it greets its owner, and becomes the template."""

import contextlib
import functools
import os
import selectors
import shutil
import socket
import sys
import tempfile
import time
from typing import BinaryIO

import msgspec

from meshcore import MeshError
from meshcore._lowlevel.hosting import (
    Keyring,
    decode_boot,
    host_identity,
    own_addresses,
    run_template,
)
from meshcore.launch._code import unpack_code
from meshcore.launch._greeting import REPLY, VERSIONS, Go, Hello, Versioned, line

_STRAGGLERS = 0.3  # once one address has answered, how long the others get


def serve_one_job() -> None:
    """It must be called with no loop and no thread. Like `os.fork`, it returns in each child."""
    stdin = sys.stdin.buffer
    hello = _read_hello(stdin)
    os.write(1, b"\n" + REPLY + line(_try_addresses(hello)))
    if not (said := stdin.readline()):
        return  # another host has failed
    go = msgspec.json.decode(said, type=Go)
    boot = decode_boot(stdin.read(go.boot_size))
    boot.host, boot.hostname, boot.tcp_host = f"{host_identity()}/{boot.id}", go.name, go.ip
    if not go.keeps_key:
        boot.keyring = Keyring.generate()
    with contextlib.suppress(OSError):
        os.chdir(go.cwd)
    # Otherwise gloo goes by the host's name, which may well resolve to loopback.
    if interface := own_addresses().get(go.ip):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    folder = tempfile.mkdtemp(prefix="meshcore-") if go.code_size else None
    clean_up = functools.partial(_remove, folder)
    try:
        shipped = unpack_code(stdin.read(go.code_size), folder) if folder else []
    except BaseException:
        clean_up()
        raise
    sys.path[:0] = [*shipped, *filter(os.path.exists, map(os.fsdecode, go.path))]
    run_template(boot, go.backend, lifeline=os.dup(0), on_exit=clean_up)


def _remove(folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _read_hello(stdin: BinaryIO) -> Hello:
    if stdin.isatty():  # which would echo the key
        raise MeshError(
            "a launcher must start this command without a terminal, so with no -t or --pty. To "
            "wait for jobs, give it --listen"
        )
    said = stdin.readline(1 << 20)
    try:
        theirs = msgspec.json.decode(said, type=Versioned).versions
    except msgspec.DecodeError:
        raise MeshError(
            "this command is for a launcher to start, and stdin must be passed on to it (as by "
            "kubectl exec -i). To wait for jobs, give it --listen"
        ) from None
    if theirs != VERSIONS:
        raise MeshError(f"this host has {VERSIONS}, and the owner {theirs}; use the same on both")
    return msgspec.json.decode(said, type=Hello)


def _try_addresses(hello: Hello) -> dict[str, str]:
    """All at once. The token shows that it is the owner, and not a bridge with the same address."""
    mine, reached = own_addresses(hello.interface), dict[str, str]()
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
        for address in hello.addresses:
            with contextlib.suppress(OSError):
                is_v6 = ":" in address.host
                sock = stack.enter_context(
                    socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET)
                )
                sock.setblocking(False)
                if hello.interface is not None:
                    if not (sources := [ip for ip in mine if (":" in ip) == is_v6]):
                        continue
                    sock.bind((sources[0], 0))
                sock.connect_ex((address.host, address.port))
                selector.register(sock, selectors.EVENT_READ, (sock, address.host))
        until = time.monotonic() + hello.patience
        while waiting := [key.data[0] for key in selector.get_map().values()]:
            if not (events := selector.select(until - time.monotonic())):
                if reached or not any(map(_is_connected, waiting)):
                    break
                until += hello.patience  # the owner is busy (G8)
            for sock, host in (key.data for key, _ in events):
                selector.unregister(sock)
                with contextlib.suppress(OSError):
                    if sock.recv(100) == hello.token.encode():
                        reached[host] = sock.getsockname()[0]
                        until = min(until, time.monotonic() + _STRAGGLERS)
    return reached


def _is_connected(sock: socket.socket) -> bool:
    with contextlib.suppress(OSError):
        return bool(sock.getpeername())
    return False

"""`meshcore agent`, as a launcher starts it: it greets its owner, and becomes the template."""

import contextlib
import functools
import os
import shutil
import socket
import sys
from typing import BinaryIO

import anyio
import msgspec

from meshcore import MeshError
from meshcore._agent.messages import decode_boot
from meshcore._base.address import TcpAddress
from meshcore._base.system import require_linux
from meshcore._procs.main import run_template
from meshcore._transport.certificates import Certificates
from meshcore._transport.interfaces import own_addresses
from meshcore._transport.keys import Keyring
from meshcore._transport.sockets import host_identity
from meshcore._transport.tls import TlsConnection
from meshcore.launch._code import unpack_code
from meshcore.launch._code_folder import make_code_folder, remove_abandoned_code
from meshcore.launch._handshake import (
    REPLY,
    SIZE,
    VERSIONS,
    Go,
    Hello,
    Reply,
    Versioned,
    line,
    proof,
)
from meshcore.launch._sealing import Recipient

_STRAGGLERS = 0.3  # once one address has answered, how long the others get
_ATTEMPTS = 3  # for an address that answers wrongly


def serve_one_job() -> None:
    """It must be called with no loop and no thread. Like `os.fork`, it returns in each child."""
    require_linux()
    stdin = sys.stdin.buffer
    hello = _read_hello(stdin)
    me, reached = Recipient(), anyio.run(_try_addresses, hello, backend=hello.backend)
    os.write(1, b"\n" + REPLY + line(Reply(reached, me.public)))
    if len(size := stdin.read(SIZE.size)) < SIZE.size:
        return  # another host has failed
    go = msgspec.msgpack.decode(me.unseal(stdin.read(*SIZE.unpack(size))), type=Go)
    os.environb.update(go.env)
    boot = decode_boot(go.boot)
    boot.host, boot.hostname, boot.tcp_host = f"{host_identity()}/{boot.id}", go.name, go.ip
    if not go.keeps_key:
        boot.keyring = Keyring.generate()
    with contextlib.suppress(OSError):
        os.chdir(go.cwd)
    # Otherwise gloo goes by the host's name, which may well resolve to loopback.
    if interface := own_addresses().get(go.ip):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    remove_abandoned_code()
    folder = make_code_folder() if go.code_size else None
    clean_up = functools.partial(_remove, folder)
    try:
        unseal = Recipient(go.code_key).unseal
        shipped = unpack_code(unseal(stdin.read(go.code_size)), folder) if folder else []
    except BaseException:
        clean_up()
        raise
    sys.path[:0] = [*shipped, *filter(os.path.exists, map(os.fsdecode, go.path))]
    run_template(boot, hello.backend, lifeline=os.dup(0), on_exit=clean_up)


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


async def _try_addresses(hello: Hello) -> dict[str, str]:
    """All at once. Only connecting has a timer, since the owner may be busy (G8)."""
    mine, reached = own_addresses(hello.interface), dict[str, str]()

    async def try_one(address: TcpAddress) -> None:
        is_v6 = ":" in address.host
        sources = [ip for ip in mine if (":" in ip) == is_v6] if hello.interface else [""]
        for _ in range(_ATTEMPTS if sources else 0):
            with (
                contextlib.suppress(OSError, MeshError),
                socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET) as sock,
            ):
                sock.setblocking(False)
                sock.bind((sources[0], 0))
                sock.connect_ex((address.host, address.port))
                with anyio.move_on_after(hello.patience) as scope:
                    await anyio.wait_writable(sock)
                if scope.cancelled_caught:
                    return
                if await _is_the_owner(sock, hello.token):
                    reached[address.host] = sock.getsockname()[0]
                    until = anyio.current_time() + _STRAGGLERS
                    group.cancel_scope.deadline = min(group.cancel_scope.deadline, until)
                    return

    async with anyio.create_task_group() as group:
        for address in hello.addresses:
            group.start_soon(try_one, address)
    return reached


async def _is_the_owner(sock: socket.socket, token: str) -> bool:
    connection = TlsConnection(sock, Certificates(None))
    binding = await connection.secure(dialler=True)
    return await connection.receive() == proof(token, binding)

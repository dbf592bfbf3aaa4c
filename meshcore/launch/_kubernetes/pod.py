"""A pod's first process: it connects to its owner, and runs `meshcore agent` for it.

Its exit code is for the Job's controller, which replaces a pod unless that is 0. So it is 0 only if
there is no owner. Then the Job completes, and Kubernetes deletes it (G1).
"""

import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Sequence

import anyio

from meshcore import AuthenticationError, MeshError
from meshcore._agent.signals import NOTICES
from meshcore._base.address import TcpAddress
from meshcore._base.errors import summarize
from meshcore._transport.sockets import SocketNetwork
from meshcore.abc import Readable
from meshcore.launch._kubernetes.tunnel import KEY, POD_NAME, Closed, Kind, Tunnel
from meshcore.launch._shells import Subprocess, ending

_SILENCE = 60.0  # after which the kernel gives up on a connection
_REFUSALS = 10.0  # for so long they may come of a network policy or a sidecar that is not ready
_REDIAL = 0.5
_LOOKS = 4  # a process that is dying may still be listening
_LAST_WORDS = 2.0


async def run_pod(addresses: Sequence[TcpAddress], patience: float) -> int:
    """It gives the exit code. `patience` is for addresses that do not refuse it."""

    async def pass_on(notices: AsyncIterator[int]) -> None:
        async for number in notices:
            if pod.agent is not None:
                pod.agent.send_signal(number)
            elif number == signal.SIGTERM:
                group.cancel_scope.cancel()

    pod, code = _Pod(os.environ.pop(KEY), os.environ.pop(POD_NAME)), 128 + signal.SIGTERM
    with anyio.open_signal_receiver(*NOTICES) as notices:
        async with anyio.create_task_group() as group:
            group.start_soon(pass_on, notices)
            code = await pod.run(addresses, patience)
            group.cancel_scope.cancel()
    return code


class _Pod:
    def __init__(self, key: str, name: str) -> None:
        self.agent: Subprocess | None = None
        self._key = key
        self._name = name
        self._network = SocketNetwork(_SILENCE)
        self._is_orphan = False
        self._errors: dict[TcpAddress, str] = {}

    async def run(self, addresses: Sequence[TcpAddress], patience: float) -> int:
        if not (found := await self._find_owner(addresses, patience)):
            _leave_word("; ".join(f"{address}: {why}" for address, why in self._errors.items()))
            return 0
        address, tunnel = found
        with contextlib.closing(tunnel):
            code = await self._serve(tunnel, address)
        return 0 if self._is_orphan else code or 1

    async def _find_owner(
        self, addresses: Sequence[TcpAddress], patience: float
    ) -> tuple[TcpAddress, Tunnel] | None:
        async def try_one(address: TcpAddress) -> None:
            while True:
                try:
                    found.append((address, await self._dial(address, began + patience)))
                    return group.cancel_scope.cancel()
                except (OSError, MeshError) as error:
                    self._errors[address] = summarize(error)
                    # Any other may come of a route that a new node has yet to get.
                    is_no = isinstance(error, ConnectionRefusedError | AuthenticationError)
                if anyio.current_time() - began >= (_REFUSALS if is_no else patience):
                    return
                await anyio.sleep(_REDIAL)

        found, began = list[tuple[TcpAddress, Tunnel]](), anyio.current_time()
        async with anyio.create_task_group() as group:
            for address in addresses:
                group.start_soon(try_one, address)
        for _, spare in found[1:]:
            spare.close()
        return found[0] if found else None

    async def _dial(self, address: TcpAddress, deadline: float) -> Tunnel:
        """Only connecting has a timer, since the owner may be busy (G8)."""
        with anyio.fail_after(deadline - anyio.current_time()):
            tunnel = Tunnel(await self._network.connect(address))
        try:
            await tunnel.prove(self._key, is_pod=True)
        except BaseException:
            tunnel.close()
            raise
        return tunnel

    async def _look_for_owner(self, address: TcpAddress) -> None:
        """After the tunnel was closed: by the owner's end, or by a proxy that found it idle."""
        try:
            for _ in range(_LOOKS):
                with anyio.fail_after(_LAST_WORDS):
                    (await self._network.connect(address)).close()
                await anyio.sleep(_REDIAL)
        except OSError:
            self._is_orphan = True

    async def _serve(self, tunnel: Tunnel, address: TcpAddress) -> int:
        async def tell(kind: Kind, data: bytes) -> None:
            with contextlib.suppress(OSError):
                await tunnel.send(kind, data)

        async def forward(kind: Kind, pipe: Readable) -> None:
            while data := await pipe.receive():
                if kind is Kind.STDERR:
                    os.write(2, data)  # for `kubectl logs`
                await tell(kind, data)

        async def feed() -> None:
            is_registered = False
            try:
                while True:
                    kind, data = await tunnel.receive()
                    if kind == Kind.REGISTERED:
                        is_registered = True
                    elif data:
                        await agent.send(data)
                    else:
                        agent.kill()
            except OSError as error:
                if isinstance(error, Closed):
                    with anyio.CancelScope(shield=True):
                        await self._look_for_owner(address)
                if self._is_orphan or not is_registered:
                    agent.kill()

        self.agent = agent = Subprocess([sys.executable, "-m", "meshcore", "agent"])
        async with ending([agent]), anyio.create_task_group() as feeding:
            await tell(Kind.NAME, self._name.encode())
            feeding.start_soon(feed)
            async with anyio.create_task_group() as group:
                group.start_soon(forward, Kind.STDOUT, agent.stdout)
                group.start_soon(forward, Kind.STDERR, agent.stderr)
                code = await agent.wait()
                group.cancel_scope.deadline = anyio.current_time() + 1
            # An owner that is ending stops listening, and then closes this.
            feeding.cancel_scope.deadline = anyio.current_time() + _LAST_WORDS
            feeding.start_soon(tell, Kind.EXIT, b"%d" % code)
        return code if code >= 0 else 128 - code


def _leave_word(errors: str) -> None:
    print(words := f"this pod cannot reach its owner ({errors})", file=sys.stderr)
    with contextlib.suppress(OSError), open("/dev/termination-log", "r+") as status:
        status.write(words)

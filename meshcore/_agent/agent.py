"""The agent: it starts one host's workers, forwards their output, reports them and relays."""

import functools
import os
from collections.abc import Callable

import anyio
import attrs
import msgspec

from meshcore._agent import messages
from meshcore._agent.interpreter import thread_limits
from meshcore._agent.introspection.collector import ReportCollector, gather
from meshcore._agent.introspection.examining import examine
from meshcore._agent.introspection.reports import (
    HostReport,
    ProcessReport,
    ProcessState,
    ReportRequest,
)
from meshcore._agent.liveness import Liveness
from meshcore._agent.messages import Boot, tell
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery import relay
from meshcore._delivery.membership import Member, Memberships, Update, publish
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting, open_remoting
from meshcore._protocol.frames import AGENT, RELAY, Bytes
from meshcore._transport.platform import Platform
from meshcore.abc import Process

ANNOUNCEMENT = b"meshcore agent at "


async def run_agent(boot: Boot, platform: Platform, announce: Callable[[bytes], object]) -> None:
    """Serve until the owner, or its agent, is gone. `announce` gets the line for the launcher."""
    config = attrs.evolve(boot.config, poll=0)  # the cores are for the workers
    async with open_remoting(boot.ref(platform), boot.keyring, platform, config) as remoting:
        if boot.tcp_host is not None:
            remoting.listen(TcpAddress(boot.tcp_host, 0))
        agent = _Agent(remoting, boot)
        announce(ANNOUNCEMENT + msgspec.json.encode(remoting.ref) + b"\n")
        await agent.dismissed.wait()


class _Worker(msgspec.Struct, eq=False):
    rank: int
    incarnation: int
    ref: NodeRef
    label: str
    process: Process | None = None
    peer: Peer | None = None
    doomed: bool = False


class _Agent:
    _registered: messages.Register

    def __init__(self, remoting: Remoting, boot: Boot) -> None:
        self.dismissed = anyio.Event()
        self._remoting = remoting
        self._platform = remoting.platform
        self._boot = boot
        self._memberships = Memberships(remoting)
        self._liveness = Liveness(remoting, self._memberships, self.dismissed.set)
        self._owner = remoting.peer(boot.owner)
        self._owner.on_death.append(self._on_owners_death)
        self._workers: dict[int, _Worker] = {}
        self._dead: dict[int, ProcessReport] = {}  # the latest at each rank
        self._unprinted = [0, 0]  # the cost of the stdout and the stderr that the owner has
        self._printed = Notifier()
        self._collector = ReportCollector(remoting)
        self._collector.answer = self._collect
        remoting.handlers[AGENT] = self._on_message

    def _on_owners_death(self, owner: Peer) -> None:
        """The agents on other machines would otherwise wait out `host_timeout` (G1)."""
        self._liveness.say_goodbye()
        self.dismissed.set()

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        match message := messages.decode(body):
            case messages.Register():
                self._registered = message
                self._remoting.handlers[RELAY] = self._forward
                self._liveness.start(message)
            case messages.Start():
                self._start(message)
            case messages.Kill(rank) if worker := self._workers.get(rank):
                worker.doomed = True
                if worker.process is not None:
                    worker.process.kill()
            case messages.Release(rank):
                self._dead.pop(rank, None)
            case messages.Hello():
                self._greet(peer)
            case messages.FindPort():
                tell(peer, messages.FoundPort(self._find_port()))
            case messages.Flush():
                tell(peer, message)
            case messages.Printed(is_stderr, cost):
                self._unprinted[is_stderr] -= cost
                self._printed.notify()
            case messages.Heartbeat():
                self._liveness.heard_from(peer)

    def _start(self, order: messages.Start) -> None:
        leader = self._registered.leader
        name = messages.worker_id(leader, order.rank, order.incarnation)
        ref = msgspec.structs.replace(self._remoting.ref, id=name, pid=0, tcp=None, leader=leader)
        worker = self._workers[order.rank] = _Worker(
            order.rank, order.incarnation, ref, f"worker{order.label}"
        )
        env = {os.fsdecode(key): os.fsdecode(value) for key, value in order.env.items()}
        env |= thread_limits(env, order.neighbours)
        start_protected(self._remoting.group, self._keep, worker, env)

    def _greet(self, peer: Peer) -> None:
        for worker in self._workers.values():
            if worker.ref.id == peer.ref.id:
                peer.watched = True  # by us, so a broken link is no verdict
                worker.ref, worker.peer = peer.ref, peer
                self._report(worker)

    async def _keep(self, worker: _Worker, env: dict[str, str]) -> None:
        boot = msgspec.structs.replace(
            self._boot,
            id=worker.ref.id,
            rank=worker.rank,
            agent=self._remoting.ref,
            leader=worker.ref.leader,
        )
        try:
            process = await self._platform.starter.start(messages.encode(boot), env)
        except OSError as error:
            down_reason = DownReason(f"could not be started: {error.strerror}")
        else:
            try:
                down_reason = await self._watch(worker, process)
            finally:
                process.close()
        del self._workers[worker.rank]
        self._dead[worker.rank] = ProcessReport(
            worker.ref, ProcessState.DEAD, worker.label, down_reason.reason
        )
        self._remoting.mark_down(worker.ref.id, down_reason)
        self._report(worker, down_reason)

    async def _watch(self, worker: _Worker, process: Process) -> DownReason:
        worker.process = process
        worker.ref = msgspec.structs.replace(worker.ref, pid=process.pid)
        if worker.doomed:
            process.kill()
        stdout, stderr = (
            LineReader(
                pipe,
                functools.partial(self._output, worker.rank, is_stderr),
                shows_redraws=True,
                wait_for_room=functools.partial(self._wait_for_room, is_stderr),
            )
            for pipe, is_stderr in ((process.stdout, False), (process.stderr, True))
        )
        on_stop = functools.partial(tell, self._owner, messages.Suspended(worker.rank))
        code = await watch(process, stdout, stderr, on_stop)
        return DownReason(describe_exit(code, stderr.tail), clean=code == 0)

    def _report(self, worker: _Worker, down_reason: DownReason | None = None) -> None:
        member = Member(worker.rank, worker.incarnation, worker.ref, down_reason)
        publish(self._remoting.peer(self._registered.leader), Update([member]))

    async def _collect(self, request: ReportRequest) -> list[HostReport]:
        """A leader answers for every host, and any other agent for its own."""
        me, registered = self._remoting.ref, self._registered

        async def collect_host(agent: NodeRef) -> list[HostReport]:
            if agent.id == me.id:
                return [await self._collect_workers(request)]
            return await self._collector.ask(agent, request)

        agents = registered.layout.agents if registered.leader.id == me.id else [me]
        return [host for hosts in await gather(collect_host, agents) for host in hosts]

    async def _collect_workers(self, request: ReportRequest) -> HostReport:
        async def collect(ref: NodeRef) -> ProcessReport:
            report = await examine(self._platform.network, ref, request)
            return await self._collector.complete(report, request)

        workers = dict(self._workers)
        reports = self._dead | {
            rank: ProcessReport(it.ref, ProcessState.STARTING) for rank, it in workers.items()
        }
        refs = {rank: worker.ref for rank, worker in workers.items() if worker.peer}
        reports |= zip(refs, await gather(collect, list(refs.values())), strict=True)
        for rank, worker in workers.items():
            reports[rank].label = worker.label
        return HostReport(self._remoting.ref.hostname, [reports[rank] for rank in sorted(reports)])

    def _output(self, rank: int, is_stderr: bool, lines: bytes) -> None:
        output = messages.Output(rank, is_stderr, lines)
        self._unprinted[is_stderr] += output.cost
        tell(self._owner, output)

    async def _wait_for_room(self, is_stderr: bool) -> None:
        window = messages.output_window(len(self._registered.layout.agents))
        while self._unprinted[is_stderr] > window:
            await self._printed.wait()

    def _find_port(self) -> TcpAddress:
        listener = self._platform.network.listen(TcpAddress(self._boot.tcp_host or "127.0.0.1", 0))
        listener.close()
        assert isinstance(listener.address, TcpAddress)
        public = self._remoting.ref.tcp or listener.address
        return TcpAddress(public.host, listener.address.port)

    def _forward(self, sender: Peer, head: bytes, body: Bytes) -> None:
        assert self._registered.host is not None
        layout, host = self._registered.layout, self._registered.host
        relay.forward(self._remoting, layout, host, self._worker_at, head, body)

    def _worker_at(self, rank: int, incarnation: int) -> Peer | None:
        worker = self._workers.get(rank)
        return worker.peer if worker and worker.incarnation == incarnation else None

"""One agent's workers: starting them, forwarding their output, and reporting how they end.

- A SIGTERM for a worker is for it alone, unless its host has one at about the same time.
- Once they are all being stopped, no death is reported. The host's loss stands for them, so that
  nothing is restarted here.
"""

import functools
from collections.abc import Callable, Iterator

import anyio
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
from meshcore._agent.messages import Boot, tell
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._agent.watchdog import Watchdog
from meshcore._base.address import NodeRef
from meshcore._base.config import Config
from meshcore._base.loop import Notifier, start_protected
from meshcore._delivery.membership import Member, Update, publish, worker_id
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._protocol.multicast import ANY_INCARNATION
from meshcore.abc import Process

_SAME_SWEEP = 0.5  # how long a scheduler may take to get from a worker to its agent
_TO_EXIT = 2.0


def time_to_stop(config: Config) -> float:
    """A worker gets a grace for its handlers, one for `__aexit__`, and time to exit."""
    return 2 * config.grace + _TO_EXIT


class _Worker(msgspec.Struct, eq=False):
    rank: int
    incarnation: int
    ref: NodeRef
    label: str
    watchdog: Watchdog
    process: Process | None = None
    peer: Peer | None = None
    doomed: bool = False
    verdict: str = ""  # why its agent has ended it

    def kill(self) -> None:
        self.doomed = True
        if self.process is not None:
            self.process.kill()


class Workers:
    registered: messages.Register

    def __init__(self, remoting: Remoting, boot: Boot) -> None:
        self.starter = remoting.platform.starter
        self.host_has_had_sigterm = False
        self.outputs = 0  # how many it has sent
        self.on_death: Callable[[], object] = lambda: None
        self._remoting = remoting
        self._boot = boot
        self._patience = time_to_stop(boot.config)
        self._owner = remoting.peer(boot.owner)
        self._workers: dict[int, _Worker] = {}
        self._dead: dict[int, ProcessReport] = {}  # the latest at each rank
        self._unprinted = [0, 0]  # the cost of the stdout and the stderr that the owner has
        self._printed = Notifier()
        self._ended = Notifier()
        self._is_stopping = False

    def start(self, order: messages.NewWorker) -> None:
        if self._is_stopping:
            return
        leader = self.registered.leader
        name = worker_id(leader, order.rank, order.incarnation)
        ref = msgspec.structs.replace(self._remoting.ref, id=name, pid=0, tcp=None, leader=leader)
        watchdog = Watchdog(self._remoting.platform, order.hung_after)
        worker = _Worker(order.rank, order.incarnation, ref, order.label, watchdog)
        self._workers[order.rank] = worker
        env = messages.decode_env(order.env)
        env |= thread_limits(env, order.neighbours)
        start_protected(self._remoting.group, self._keep, worker, env)

    def kill(self, rank: int) -> None:
        if worker := self._workers.get(rank):
            worker.kill()

    def release(self, rank: int) -> None:
        self._dead.pop(rank, None)

    def greet(self, peer: Peer) -> None:
        for worker in self._at(peer):
            peer.watched = True  # by us, so a broken link is no verdict
            worker.ref, worker.peer = peer.ref, peer
            self._report(worker)

    def watch_actor(self, peer: Peer, order: messages.Watch) -> None:
        for worker in self._at(peer):
            worker.watchdog.add(order.actor, order.seconds)

    def note_printed(self, is_stderr: bool, cost: int) -> None:
        self._unprinted[is_stderr] -= cost
        self._printed.notify()

    def peer_at(self, rank: int, incarnation: int) -> Peer | None:
        worker = self._workers.get(rank)
        is_meant = worker and incarnation in (worker.incarnation, ANY_INCARNATION)
        return worker.peer if worker and is_meant else None

    async def stop_all(self, reason: str) -> None:
        """In good order, as far as there is time."""
        self._is_stopping = True
        for worker in self._workers.values():
            self._terminate(worker, reason)
        with anyio.move_on_after(self._patience):
            await self._wait_until_gone()
        await self.kill_all()

    async def kill_all(self) -> None:
        self._is_stopping = True
        for worker in self._workers.values():
            worker.kill()
        await self._wait_until_gone()

    async def describe(self, collector: ReportCollector, request: ReportRequest) -> HostReport:
        async def collect(ref: NodeRef) -> ProcessReport:
            report = await examine(self._remoting.platform.network, ref, request)
            return await collector.complete(report, request)

        workers = dict(self._workers)
        reports = self._dead | {
            rank: ProcessReport(it.ref, ProcessState.STARTING) for rank, it in workers.items()
        }
        refs = {rank: worker.ref for rank, worker in workers.items() if worker.peer}
        reports |= zip(refs, await gather(collect, list(refs.values())), strict=True)
        for rank, worker in workers.items():
            reports[rank].label = worker.label
        return HostReport(self._remoting.ref.hostname, [reports[rank] for rank in sorted(reports)])

    def _at(self, peer: Peer) -> Iterator[_Worker]:
        return (worker for worker in self._workers.values() if worker.ref.id == peer.ref.id)

    def _terminate(self, worker: _Worker, reason: str) -> None:
        if worker.peer is None:
            worker.kill()
        else:
            tell(worker.peer, messages.Terminate(reason))

    async def _wait_until_gone(self) -> None:
        while self._workers:
            await self._ended.wait()

    async def _keep(self, worker: _Worker, env: dict[str, str]) -> None:
        boot = msgspec.structs.replace(
            self._boot,
            id=worker.ref.id,
            rank=worker.rank,
            agent=self._remoting.ref,
            leader=worker.ref.leader,
        )
        try:
            process = await self.starter.start(messages.encode(boot), env)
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
        if worker.peer is not None:
            worker.peer.catch_up()
        self._remoting.mark_down(worker.ref.id, down_reason)
        self.on_death()
        self._report(worker, down_reason)
        self._ended.notify()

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
        async with anyio.create_task_group() as group:
            start_protected(group, self._stop_at_sigterm, worker, process)
            start_protected(group, self._kill_if_hung, worker, process)
            code = await watch(process, stdout, stderr, on_stop)
            group.cancel_scope.cancel()
        if worker.verdict:
            return DownReason(worker.verdict)
        return DownReason(describe_exit(process, code, stderr.tail), clean=code == 0)

    async def _stop_at_sigterm(self, worker: _Worker, process: Process) -> None:
        await process.wait_for_sigterm()
        await anyio.sleep(_SAME_SWEEP)
        if not self.host_has_had_sigterm:
            worker.verdict = "was stopped by SIGTERM"
            self._terminate(worker, worker.verdict)
            await anyio.sleep(self._patience)
            worker.verdict = f"was killed, as it had not stopped {self._patience:g} s after SIGTERM"
            worker.kill()

    async def _kill_if_hung(self, worker: _Worker, process: Process) -> None:
        worker.verdict = await worker.watchdog.wait_until_hung(process, worker.ref)
        self._output(worker.rank, True, f"this process {worker.verdict}\n".encode())
        worker.verdict += "\nIf it was only waiting for another rank, see that one's output"
        worker.kill()

    def _report(self, worker: _Worker, down_reason: DownReason | None = None) -> None:
        if not self._is_stopping:
            me = self._remoting.ref.id
            member = Member(worker.rank, worker.incarnation, worker.ref, down_reason, me)
            publish(self._remoting.peer(self.registered.leader), Update([member]))

    def _output(self, rank: int, is_stderr: bool, lines: bytes) -> None:
        output = messages.Output(rank, is_stderr, lines)
        self._unprinted[is_stderr] += output.cost
        self.outputs += 1
        tell(self._owner, output)

    async def _wait_for_room(self, is_stderr: bool) -> None:
        window = messages.output_window(self.registered.hosts)
        while self._unprinted[is_stderr] > window:
            await self._printed.wait()

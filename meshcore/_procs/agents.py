"""A block's agents, as its owner sees them: started, registered, heard from and ended."""

import functools
import signal
from collections.abc import Callable

import anyio
import msgspec
from anyio.abc import TaskGroup

from meshcore._agent import messages
from meshcore._agent.agent import ANNOUNCEMENT
from meshcore._agent.interpreter import Script
from meshcore._agent.liveness import host_lost
from meshcore._agent.messages import Boot, tell
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.config import Config
from meshcore._base.errors import ConnectTimeout, MeshError
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._delivery.membership import Update, publish
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._procs.outlets import Feed
from meshcore._procs.printing import Printer
from meshcore._procs.records import Records
from meshcore._procs.script import describe_script
from meshcore._protocol.castplan import Layout
from meshcore._protocol.frames import AGENT, Bytes
from meshcore.abc import Hosts, Process

ENDED = DownReason("has ended with its block", clean=True)
_EXIT_PATIENCE = 30.0  # a killed process can take a while to give back a GPU or a large heap
_LAST_OUTPUT = 0.1  # what an aborted block gives a slow reader, so that the traceback comes last
_SILENCE = 1.0  # after which an agent is no longer waited for to flush
_PRINTED_AT_ONCE = 64 << 10


class _Agent(msgspec.Struct, eq=False):
    host: int | None  # None for a leader that runs no workers
    process: Process | None = None
    peer: Peer | None = None
    exited: bool = False
    flushes: int = 0  # that it has been sent
    flushed: int = 0
    ports: list[TcpAddress] = msgspec.field(default_factory=list)
    printed: list[int] = msgspec.field(default_factory=lambda: [0, 0])  # which it has yet to hear


class Agents:
    """The leader is an agent of the owner's, which for `Local(1)` runs the workers too."""

    leader: Peer
    layout: Layout

    def __init__(
        self,
        remoting: Remoting,
        hosts: Hosts,
        count: int,
        size: int,
        config: Config,
        group: TaskGroup,
        fail: Callable[[BaseException], None],
    ) -> None:
        """`size` is how many ranks there are, whether or not each is to have a worker."""
        self.labels: dict[int, str] = {}  # of the ranks that are in use
        self.labels_output = True
        self._remoting = remoting
        self._source = hosts
        self._size = size
        self._config = config
        self._group = group
        self._fail = fail
        self._hosts = [_Agent(host) for host in range(count)]
        is_alone = count == 1 and hosts.address is None
        self._all = self._hosts if is_alone else [_Agent(None), *self._hosts]
        self._script = describe_script() if remoting.platform.is_real else Script()
        self._printers = Printer("stdout"), Printer("stderr")
        self._feed = Feed(remoting.platform, fail)
        self._changed = Notifier()
        self._registered = False
        self._is_widened = False
        self._ending = False

    async def start(self) -> None:
        remoting = self._remoting
        if len(self._all) > 1 and remoting.tcp_host is None:
            remoting.listen(TcpAddress("127.0.0.1", 0))
        start_protected(self._group, self._feed.serve)
        for agent in self._all:
            start_protected(self._group, self._keep, agent)
        with anyio.CancelScope(deadline=self._source.deadline):
            for agent in self._all:
                while agent.peer is None:
                    await self._changed.wait()
        peers = [agent.peer for agent in self._all if agent.peer]
        if len(peers) < len(self._all):
            late = [self._name(agent) for agent in self._all if not agent.peer]
            raise ConnectTimeout(f"not running at the launcher's timeout: {', '.join(late[:16])}")
        self.leader = peers[0]
        start_protected(self._group, Records(remoting, self._feed).serve, self.leader.ref)
        refs = tuple(peer.ref for peer in peers[-len(self._hosts) :])
        self.layout = Layout(refs, self._size, self._config.fanout)
        publish(self.leader, Update(layout=self.layout))  # before we subscribe, so we get it first
        for agent, peer in zip(self._all, peers, strict=True):
            peer.watched = True  # by the leader, and by us, since we hold its process
            tell(peer, messages.Register(self.leader.ref, self.layout, agent.host))
        self._registered = True
        self._source.on_registered()

    def tell_host_of(self, rank: int, message: messages.Message) -> None:
        peer = self._hosts[self.layout.host_of(rank)].peer
        assert peer is not None
        tell(peer, message)

    def release(self, rank: int) -> None:
        del self.labels[rank]
        self.tell_host_of(rank, messages.Release(rank))
        self._changed.notify()

    async def wait_until_unused(self) -> None:
        while self.labels:
            await self._changed.wait()

    def neighbours(self, rank: int) -> int:
        """How many workers its machine has."""
        if self._source.address is None:
            return len(self.labels)
        return sum(each in self.labels for each in self.layout.ranks_of(self.layout.host_of(rank)))

    async def find_port(self, rank: int) -> TcpAddress | None:
        """A free address on its host, unless that is lost."""
        agent = self._hosts[self.layout.host_of(rank)]
        assert agent.peer is not None
        tell(agent.peer, messages.FindPort())
        while not agent.ports and agent.peer.down_reason is None:
            await self._changed.wait()
        return agent.ports.pop() if agent.ports else None

    async def wait_until_published(self) -> None:
        """Until the leader has passed on all that this node has announced."""
        number = self._ask_to_flush(leader := self._all[0])
        while leader.flushed < number and self.leader.down_reason is None:
            await self._changed.wait()

    async def flush(self) -> None:
        """Wait for the output that is on its way, for as long as some keeps coming."""
        live = [(agent, agent.peer) for agent in self._hosts if agent.peer and self._registered]
        numbers = {agent: self._ask_to_flush(agent) for agent, _ in live}
        while any(it.flushed < numbers[it] and peer.down_reason is None for it, peer in live):
            with anyio.move_on_after(_SILENCE, shield=True) as silence:
                await self._changed.wait()
            if silence.cancelled_caught:
                return

    def widen_output(self) -> None:
        """Take one more window, so that no actor's grace runs out while it waits to print."""
        if self._is_widened:
            return
        self._is_widened, window = True, messages.output_window(len(self._hosts))
        for peer in (agent.peer for agent in self._hosts if agent.peer):
            for is_stderr in (False, True):
                tell(peer, messages.Printed(is_stderr, window))

    async def wait_printed(self) -> None:
        await self._feed.wait_written()

    def disown(self) -> None:
        """From now on this node counts the whole mesh as dead."""
        self._ending = True
        for agent in self._all:
            if agent.peer is not None:
                agent.peer.mark_down(ENDED)

    async def end(self) -> None:
        """Each takes along everything that is left on its host (G1)."""
        self.disown()
        for agent in self._all:
            if agent.process is not None and not agent.exited:
                agent.process.kill()
        with anyio.move_on_after(_EXIT_PATIENCE):
            for agent in self._all:
                while agent.process is not None and not agent.exited:
                    await self._changed.wait()
        with anyio.move_on_after(_LAST_OUTPUT):
            await self.wait_printed()

    def _ask_to_flush(self, agent: _Agent) -> int:
        assert agent.peer is not None
        tell(agent.peer, messages.Flush())
        agent.flushes += 1
        return agent.flushes

    def _name(self, agent: _Agent) -> str:
        if len(self._all) == 1 or agent.host is None:
            return "the agent"
        return f"the agent on {self._source.name(agent.host)}"

    async def _keep(self, agent: _Agent) -> None:
        name = self._name(agent)
        try:
            process = agent.process = await self._launch(agent)
        except OSError as error:
            return self._fail(MeshError(f"{name} could not be started: {error}"))
        try:
            if self._ending:
                process.kill()
            stdout = LineReader(process.stdout, functools.partial(self._on_stdout, agent))
            stderr = LineReader(process.stderr, functools.partial(self._print, "[agent]", True))
            code = await watch(process, stdout, stderr)
            # The template passes on a signal that ended it or the agent as a shell would.
            how = describe_exit(128 - code if 0 < code - 128 < signal.NSIG else code, stderr.tail)
        finally:
            process.close()
            agent.exited = True
            self._changed.notify()
        if not self._registered and not self._ending:
            self._fail(MeshError(f"{name} could not be started: it {how}"))
        if agent.peer is not None:
            agent.peer.mark_down(DownReason(how))

    async def _launch(self, agent: _Agent) -> Process:
        remoting, several = self._remoting, len(self._all) > 1
        boot = Boot(
            id=f"{remoting.platform.new_id():x}",
            keyring=remoting.keyring,
            config=self._config,
            owner=remoting.ref,
            tcp_host=self._source.address or remoting.tcp_host,
            host=remoting.ref.host,
            hostname=remoting.ref.hostname,
            script=self._script,
        )
        if several and agent.host is not None:
            boot.host += f"/{boot.id}"
            boot.hostname += f"/{agent.host}"
        if agent.host is None:
            return await remoting.platform.starter.start(messages.encode(boot), {})
        return await self._source.start_agent(
            agent.host, messages.encode(boot), remoting.platform.starter
        )

    def _on_stdout(self, agent: _Agent, lines: bytes) -> None:
        for line in lines.splitlines(keepends=True):
            _, found, ref = line.partition(ANNOUNCEMENT)
            if not found:
                self._print("[agent]", False, line)
            elif not self._ending:
                peer = agent.peer = self._remoting.peer(msgspec.json.decode(ref, type=NodeRef))
                peer.handlers = {**peer.handlers, AGENT: functools.partial(self._on_message, agent)}
                peer.on_death.append(functools.partial(self._on_death, agent))
                self._changed.notify()

    def _on_death(self, agent: _Agent, peer: Peer) -> None:
        assert peer.down_reason is not None
        self._changed.notify()
        if self._registered and not self._ending and agent.host is not None:
            publish(self.leader, host_lost(agent.host, peer.ref.hostname, peer.down_reason.reason))

    def _on_message(self, agent: _Agent, peer: Peer, head: bytes, body: Bytes) -> None:
        match message := messages.decode(body):
            case messages.Output(rank, is_stderr, lines):
                printed = functools.partial(self._on_printed, agent, is_stderr, message.cost)
                label = self.labels.get(rank, "") if self.labels_output else ""
                self._print(label, is_stderr, lines, printed)
            case messages.Suspended(rank):
                logger.warning(
                    "worker%s on %s was stopped by a signal; messages to it wait until it goes on",
                    self.labels.get(rank, ""),
                    peer.ref.hostname,
                )
            case messages.FoundPort(address):
                agent.ports.append(address)
            case messages.Flush():
                agent.flushed += 1
        self._changed.notify()

    def _print(
        self, prefix: str, is_stderr: bool, lines: bytes, then: Callable[[], None] = lambda: None
    ) -> None:
        self._feed.put(self._printers[is_stderr].render(prefix, lines), then)

    def _on_printed(self, agent: _Agent, is_stderr: bool, cost: int) -> None:
        agent.printed[is_stderr] += cost
        if agent.peer and agent.printed[is_stderr] >= _PRINTED_AT_ONCE:
            tell(agent.peer, messages.Printed(is_stderr, agent.printed[is_stderr]))
            agent.printed[is_stderr] = 0

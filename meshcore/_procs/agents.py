"""A block's agents: started, registered, heard from, replaced and ended.

A host is a number, which stands for the same ranks whichever machine has them.
- A new agent is used only once this node's membership has it, and so has the old one's loss.
"""

import contextlib
import functools
import signal
from collections.abc import Callable, Sequence
from typing import Any

import anyio
from anyio.abc import TaskGroup

from meshcore._actors.model.counts import Rows
from meshcore._agent import messages
from meshcore._agent.interpreter import Script
from meshcore._agent.messages import Boot, tell
from meshcore._base.address import TcpAddress
from meshcore._base.config import Config
from meshcore._base.errors import ConnectTimeout, MeshError, UsageError
from meshcore._base.loop import Notifier, logger, start_protected
from meshcore._delivery.membership import Memberships, Update, publish
from meshcore._delivery.peer import DownReason, Peer
from meshcore._delivery.remoting import Remoting
from meshcore._procs.flushing import Flushes
from meshcore._procs.output import Output, OutputWindow
from meshcore._procs.placement import encode_variables
from meshcore._procs.plans import Plan
from meshcore._procs.records import Records
from meshcore._procs.remote_agent import AgentGone, RemoteAgent
from meshcore._procs.script import describe_script
from meshcore._protocol.castplan import Layout
from meshcore.abc import Hosts, Process

ENDED = DownReason("has ended with its block", clean=True)
_LEFT = DownReason("was left for another, after its notice")
_EXIT_PATIENCE = 30.0  # a killed process can take a while to give back a GPU or a large heap
_LAST_OUTPUT = 0.1  # what an aborted block gives a slow reader, so that the traceback comes last
_ATTEMPTS = 3  # to replace a host, whose successor may turn out to be lost too


class Agents:
    """The leader is an agent of the owner's, which for `Local(1)` runs the workers too."""

    leader: Peer
    layout: Layout

    def __init__(
        self,
        remoting: Remoting,
        source: Hosts,
        plan: Plan,
        size: int,
        config: Config,
        group: TaskGroup,
        fail: Callable[[BaseException], None],
    ) -> None:
        """`size` is how many ranks there are, whether or not each is to have a worker."""
        self.labels: dict[int, str] = {}  # of the ranks that are in use
        self.output = Output(remoting.platform, plan.name, plan.log_dir, fail)
        self.hosts = [RemoteAgent(remoting, host) for host in range(plan.launcher.hosts)]
        self.source = source
        self.on_notice: Callable[[int, int], object] = lambda host, number: None
        self.on_loss: Callable[[int], object] = lambda host: None
        self.on_counts: Callable[[Rows], object] = lambda rows: None
        self.has_collectives = False  # its workers have been told where torch's ranks meet
        self.incarnations: dict[int, int] = {}  # the latest at each rank, whichever replica had it
        self.gpus_had: dict[int, tuple[RemoteAgent, list[int]]] = {}  # by rank: where, and which
        self._remoting = remoting
        self._plan = plan
        self._size = size
        self._config = config
        self._group = group
        self._fail = fail
        self.leading = self.hosts[0] if source.is_alone else RemoteAgent(remoting, None)
        self._running = dict.fromkeys([self.leading, *self.hosts])
        self._script = describe_script() if remoting.platform.is_real else Script()
        self._replacing: dict[RemoteAgent, anyio.Event] = {}
        self._registering: dict[int, RemoteAgent] = {}
        self._refusals: dict[RemoteAgent, str] = {}  # why a lost host has no successor
        self._flushes = Flushes()
        self._released = Notifier()
        self._registered = self._is_widened = self._ending = self._has_had_sigterm = False

    async def start(self, memberships: Memberships) -> None:
        remoting, everyone = self._remoting, list(self._running)
        if len(everyone) > 1 and remoting.tcp_host is None:
            remoting.listen(TcpAddress("127.0.0.1", 0))
        start_protected(self._group, self.output.feed.serve)
        for agent in everyone:
            start_protected(self._group, self._keep, agent)
        await self._wait_until_running(everyone)
        self.leader = self.leading.peer
        start_protected(self._group, Records(remoting, self.output.feed).serve, self.leader.ref)
        self._register(self.hosts, everyone)
        self._registered = True
        memberships.follow(self.leader.ref)  # or we would not hear of an agent that falls silent
        await self._preload(self.hosts)

    def at(self, rank: int) -> RemoteAgent:
        return self.hosts[self.layout.host_of(rank)]

    def tell_host_of(self, rank: int, message: messages.Message) -> None:
        tell(self.at(rank).peer, message)

    async def ask(
        self, questions: dict[RemoteAgent, messages.Question], answer: Any
    ) -> dict[RemoteAgent, Any]:
        """All at once. One that is lost has no answer, and the first host's refusal is raised."""
        found: dict[RemoteAgent, Any] = {}

        async def ask(agent: RemoteAgent) -> None:
            try:
                with contextlib.suppress(AgentGone):
                    found[agent] = await agent.ask(questions[agent], answer)
            except UsageError as error:
                found[agent] = error

        async with anyio.create_task_group() as group:
            for agent in questions:
                start_protected(group, ask, agent)
        for agent in questions:
            if isinstance(error := found.get(agent), UsageError):
                raise error
        return found

    def release(self, rank: int) -> None:
        del self.labels[rank]
        self.output.remove_rank(rank)
        self.tell_host_of(rank, messages.Release(rank))
        self._released.notify()

    async def wait_until_unused(self) -> None:
        while self.labels:
            await self._released.wait()

    def neighbours(self, rank: int) -> int:
        """How many workers its machine has."""
        if self.source.address is None:
            return len(self.labels)
        return sum(each in self.labels for each in self.layout.ranks_of(self.layout.host_of(rank)))

    async def replace(self, host: int) -> bool:
        """Put another host in place of one that is lost or has had notice, if one can be had.

        Once begun, that goes on if this is cancelled.
        """
        if (old := self.hosts[host]) not in self._replacing and self._can_replace:
            self._replacing[old] = anyio.Event()
            self._refusals.pop(old, None)
            start_protected(self._group, self._replace, host, old)
        if over := self._replacing.get(old):
            await over.wait()
        return self.hosts[host] is not old

    def may_replace(self, agent: RemoteAgent) -> bool:
        """Whether, if it is lost, a successor is to be hoped for."""
        return self._can_replace and agent not in self._refusals

    def is_stranded(self, agent: RemoteAgent) -> bool:
        return not (agent.is_up or self.may_replace(agent))

    def refusal_for(self, agent: RemoteAgent) -> str:
        return self._refusals.get(agent, "")

    def why_stranded(self, agent: RemoteAgent) -> str:
        """To follow the reason for a death."""
        refusal = self.refusal_for(agent)
        return f"; no other host can take its place, as {refusal}" if refusal else ""

    def pass_on_notice(self, number: int, age: float) -> None:
        """One that the owner's own process had that many seconds ago."""
        self._has_had_sigterm |= number == signal.SIGTERM
        for agent in self.hosts:
            tell(agent.peer, messages.Signalled(number, age))

    async def wait_until_published(self) -> None:
        """Until the leader has passed on all that this node has announced."""
        number = self.leading.ask_to_flush()
        while self.leading.flushed < number and self.leading.is_up:
            await self.leading.changed.wait()

    async def flush(self) -> None:
        """Wait for the output that is on its way, for as long as some keeps coming."""
        if self._registered:
            await self._flushes.run(list(self.hosts), self.layout)

    def widen_output(self) -> None:
        """Take one more window, so that no actor's grace runs out while it waits to print."""
        if self._is_widened:
            return
        self._is_widened = True
        for agent in self.hosts:
            for window in agent.windows.values():
                window.widen()

    def disown(self) -> None:
        """From now on this node counts the whole mesh as dead."""
        self._ending = True
        for agent in list(self._running):
            agent.disown(ENDED)

    async def end(self) -> None:
        self.disown()
        everyone = list(self._running)
        for agent in everyone:
            agent.kill(ENDED)
        with anyio.move_on_after(_EXIT_PATIENCE):
            for agent in everyone:
                await agent.wait_until_ended()
        self.output.close()
        with anyio.move_on_after(_LAST_OUTPUT):
            await self.output.feed.wait_written()

    @property
    def _can_replace(self) -> bool:
        is_over = self._ending or self._has_had_sigterm or not self.leading.is_up
        return self.source.can_replace and not is_over

    def _name(self, agent: RemoteAgent) -> str:
        if self.source.is_alone or agent.host is None:
            return "the agent"
        return f"the agent on {self.source.name(agent.host)}"

    async def _wait_until_running(self, agents: Sequence[RemoteAgent]) -> None:
        with anyio.CancelScope(deadline=self.source.deadline):
            for agent in agents:
                await agent.wait_until_announced()
                if agent.end and not self._registered:
                    await anyio.sleep_forever()  # `_keep` has failed the block
                if agent.end:
                    raise self._failure_to_start(agent)
        if late := [self._name(agent) for agent in agents if not agent.is_announced]:
            raise ConnectTimeout(f"not running at the launcher's timeout: {', '.join(late[:16])}")

    def _register(self, hosts: Sequence[RemoteAgent], new: Sequence[RemoteAgent]) -> None:
        refs = tuple(agent.peer.ref for agent in hosts)
        self.layout = Layout(refs, self._size, self._config.fanout)
        publish(self.leader, Update(layout=self.layout))  # before we subscribe, so we get it first
        for agent in dict.fromkeys([self.leading, *(hosts[at] for at in self._hosts_around(new))]):
            position = None if agent.host is None else self.layout.position_of(agent.host)
            layout = self.layout if agent is self.leading else None
            tell(agent.peer, messages.Register(self.leader.ref, len(hosts), position, layout))
        for agent in new:
            if agent.host is not None:
                self.source.on_registered(agent.host)
            agent.peer.watched = True  # by the leader, and by us, since we hold its process
            agent.peer.on_death.append(functools.partial(self._on_death, agent))
            if not agent.is_up:
                self._on_death(agent, agent.peer)

    def _hosts_around(self, agents: Sequence[RemoteAgent]) -> list[int]:
        """Their hosts, and those just above and below them in the tree."""
        hosts = {agent.host for agent in agents if agent.host is not None}
        for host in list(hosts) if len(hosts) < len(self.hosts) else ():
            path = self.layout.path_to(host)
            hosts |= {it.start for it in (*path[-2:], *self.layout.branches(path[-1][1:]))}
        return sorted(hosts)

    async def _preload(self, agents: Sequence[RemoteAgent]) -> None:
        if self._plan.preload:
            env = {} if callable(self._plan.env) else encode_variables(self._plan.env or {})
            await self.ask(dict.fromkeys(agents, messages.Preload(env)), None)

    async def _replace(self, host: int, old: RemoteAgent) -> None:
        try:
            for _ in range(_ATTEMPTS):
                await self.source.replace(host, is_lost=not old.is_up)
                old.kill(_LEFT)
                try:
                    return await self._start_successor(host)
                except MeshError as error:
                    refusal = str(error)
            self._refusals[old] = refusal
        except MeshError as error:
            if not old.is_up:
                self._refusals[old] = str(error)
        finally:
            self._replacing.pop(old).set()

    async def _start_successor(self, host: int) -> None:
        self._running[new := RemoteAgent(self._remoting, host)] = None
        start_protected(self._group, self._keep, new)
        try:
            await self._wait_until_running([new])
            await self._preload([new])
        except MeshError:
            new.kill(ENDED)
            raise
        self._registering[host] = new
        self._register([self._registering.get(at, it) for at, it in enumerate(self.hosts)], [new])
        await self.wait_until_published()
        self.hosts[host] = self._registering.pop(host)
        for number in new.notices:
            self.on_notice(host, number)

    async def _keep(self, agent: RemoteAgent) -> None:
        try:
            process = await self._launch(agent)
        except (OSError, MeshError) as error:
            agent.note_end(str(error))
        else:
            if self._ending:
                agent.disown(ENDED)
            on_message = functools.partial(self._on_message, agent)
            await agent.run(process, self.output.from_agent, on_message)
        del self._running[agent]
        if not self._registered and not self._ending:
            self._fail(self._failure_to_start(agent))

    def _failure_to_start(self, agent: RemoteAgent) -> MeshError:
        how = f"it {agent.end}" if agent.process else agent.end
        return MeshError(f"{self._name(agent)} could not be started: {how}")

    async def _launch(self, agent: RemoteAgent) -> Process:
        remoting = self._remoting
        boot = Boot(
            id=f"{remoting.platform.new_id():x}",
            keyring=remoting.keyring,
            config=self._config,
            owner=remoting.ref,
            tcp_host=self.source.address or remoting.tcp_host,
            host=remoting.ref.host,
            hostname=remoting.ref.hostname,
            script=self._script,
            preload=self._plan.preload,
        )
        starter = remoting.platform.starter
        if agent.host is None:
            return await self.source.start_leader(messages.encode(boot), starter)
        if not self.source.is_alone:
            boot.host += f"/{boot.id}"
            boot.hostname += f"/{agent.host}"
        return await self.source.start_agent(agent.host, messages.encode(boot), starter)

    def _on_death(self, agent: RemoteAgent, peer: Peer) -> None:
        assert peer.down_reason is not None
        if not self._ending and agent.host is not None:
            publish(self.leader, Update(lost_hosts=[(peer.ref, peer.down_reason.reason)]))
            agent.kill(peer.down_reason)  # or one that was only silent would keep its place
            if agent is self.hosts[agent.host]:
                self.on_loss(agent.host)

    def _on_message(self, agent: RemoteAgent, message: messages.Message) -> None:
        match message:
            case messages.Output():
                self._on_output(agent, message)
            case messages.Flushed():
                self._flushes.on_answer(message)
            case messages.Counted(rows):
                self.on_counts(rows)
            case messages.Suspended(rank):
                logger.warning(
                    "%s on %s was stopped by a signal; messages to it wait until it goes on",
                    self._plan.worker(self.labels.get(rank, "")),
                    agent.peer.ref.hostname,
                )
            case messages.Signalled(number) if agent.host is not None:
                agent.notices[number] = None
                if agent is self.hosts[agent.host]:
                    self.on_notice(agent.host, number)

    def _on_output(self, agent: RemoteAgent, output: messages.Output) -> None:
        rank, is_stderr = output.rank, output.is_stderr
        if is_stderr not in agent.windows:
            size = messages.output_window(len(self.hosts))
            agent.windows[is_stderr] = OutputWindow(agent.peer, is_stderr, size)
        agent.outputs += 1
        (window := agent.windows[is_stderr]).note_received(output.cost)
        if self._is_widened:
            window.widen()
        printed = functools.partial(window.note_printed, output.cost)
        self.output.from_worker(rank, self.labels.get(rank, ""), is_stderr, output.lines, printed)

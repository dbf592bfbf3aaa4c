"""The agent: it runs one block's workers on one host, relays, and answers its owner.

- It tells the owner of each notice once, though a signal may reach it by several ways.
- `Config.notice` after a SIGTERM it stops its workers and its guests in good order, and ends.
- A guest ends only once its workers have, and only then are their GPUs free.
"""

import contextlib
import functools
import math
import signal
from collections.abc import AsyncIterator, Callable

import anyio
import attrs
import msgspec

from meshcore._agent import messages
from meshcore._agent.counting import Counting
from meshcore._agent.flushing import Flushing
from meshcore._agent.guests import Guests
from meshcore._agent.host import Host
from meshcore._agent.introspection.collector import ReportCollector, gather
from meshcore._agent.introspection.reports import HostReport, ReportRequest
from meshcore._agent.liveness import Liveness
from meshcore._agent.messages import Boot, tell
from meshcore._agent.workers import Workers
from meshcore._base.address import NodeRef, TcpAddress
from meshcore._base.errors import UsageError
from meshcore._base.loop import Notifier, start_protected
from meshcore._base.ranks import RankSet
from meshcore._delivery.membership import Memberships
from meshcore._delivery.peer import Peer
from meshcore._delivery.relays.relay import Relay
from meshcore._delivery.remoting import Remoting, open_remoting
from meshcore._protocol.frames import AGENT, BYE, Bytes
from meshcore._transport.platform import Platform

ANNOUNCEMENT = b"meshcore agent at "
FAREWELL = b"meshcore agent ends: "  # with the words of its goodbye, which may come too late
_SAME_NOTICE = 1.0  # seconds


def announcement(ref: NodeRef) -> bytes:
    """The line by which an agent tells its launcher where it is."""
    return ANNOUNCEMENT + msgspec.json.encode(ref) + b"\n"


async def run_agent(
    boot: Boot, platform: Platform, host: Host, announce: Callable[[bytes], object]
) -> str:
    """Serve until the owner, or its agent, is gone. It gives how it ended."""
    async with _open_agent(platform, host, None, boot) as agent:
        announce(announcement(agent.ref))
        end = await agent.run()
    return end


@contextlib.asynccontextmanager
async def _open_agent(
    platform: Platform, host: Host, above: "_Agent | None", boot: Boot
) -> AsyncIterator["_Agent"]:
    """`above` is the agent whose guest it is."""
    config = attrs.evolve(boot.config, poll=0)  # the cores are for the workers
    async with open_remoting(boot.ref(platform), boot.keyring, platform, config) as remoting:
        if boot.tcp_host is not None:
            remoting.listen(TcpAddress(boot.tcp_host, 0))
        yield _Agent(remoting, boot, host, above)


class _Agent:
    def __init__(self, remoting: Remoting, boot: Boot, host: Host, above: "_Agent | None") -> None:
        self.ref = remoting.ref
        self._remoting = remoting
        self._boot = boot
        self._host = host
        self._above = above
        self._memberships = Memberships(remoting)
        self._liveness = Liveness(remoting, self._memberships, self._on_cut_off)
        self._workers = Workers(remoting, boot)
        self._relay = Relay(remoting, self._workers.peer_at)
        self._workers.on_death = self._relay.flush  # its last answers have a head start on the news
        self._registered: messages.Register | None = None
        open_guest = functools.partial(_open_agent, remoting.platform, host, self)
        self._guests: Guests[_Agent] = Guests(boot, remoting.group, open_guest)
        self._notices: dict[int, float] = {}  # when each signal last came
        self._end = ""  # why it is ending
        self._life = anyio.CancelScope()
        self._changed = Notifier()
        self._collector = ReportCollector(remoting)
        self._collector.answer = self._collect
        remoting.handlers[AGENT] = self._on_message
        if above is None:
            host.on_signal = self._on_signal  # which passes it on to the guests
        else:
            remoting.watch = self._memberships.watch  # no template watches a guest's owner
            self._workers.starter = above._workers.starter
            self._notices = {it: -math.inf for it in above._notices if it == signal.SIGTERM}
        self._owner = remoting.peer(boot.owner)
        self._counting = Counting(remoting, self._owner)
        self._flushing = Flushing(remoting, self._counting, lambda: self._workers.outputs)
        self._owner.on_death.append(self._on_owners_death)

    async def run(self) -> str:
        """It gives how it ended."""
        try:
            with self._life:
                if self._above is not None:
                    self._owner.connect()
                    if self._owner.down_reason is not None:
                        self._on_owners_death(self._owner)
                while not self._end:
                    await self._changed.wait()
                if self._above is not None:  # any other's template sees to its workers
                    await self._workers.kill_all()
            self._say_goodbye()
            return self._end
        finally:
            self._host.ledger.release_all(self.ref.id)

    def dismiss(self, why: str) -> None:
        self._end = self._end or why
        self._changed.notify()

    def _say_goodbye(self) -> None:
        """The agents on other machines would otherwise wait out `host_timeout` (G1)."""
        self._memberships.publisher.flush()
        for peer in list(self._remoting.peers.values()):
            peer.signal(BYE, self._end.encode())

    def _on_owners_death(self, owner: Peer) -> None:
        self.dismiss("has lost its owner")

    def _on_cut_off(self, leader: Peer) -> None:
        assert leader.down_reason is not None
        self.dismiss(f"was cut off from the owner's agent, which {leader.down_reason.reason}")

    def _on_message(self, peer: Peer, head: bytes, body: Bytes) -> None:
        match message := messages.decode(body):
            case messages.Register():
                self._register(message)
            case messages.Start(workers):
                for worker in workers:
                    self._workers.start(worker)
            case messages.Kill(rank):
                self._workers.kill(rank)
            case messages.Release(rank):
                self._workers.release(rank)
                self._host.ledger.release(self.ref.id, rank)
            case messages.Hello():
                self._workers.greet(peer)
            case messages.Watch():
                self._workers.watch_actor(peer, message)
            case messages.Printed(is_stderr, cost):
                self._workers.note_printed(is_stderr, cost)
            case messages.Signalled(number, age):
                self._on_signal(number, age)
            case messages.Dismiss(id):
                self._guests.dismiss(id)
            case messages.Ask(_, messages.StartGuest(_, boot)):
                self._guests.start(messages.decode_boot(boot))  # now, since a `Dismiss` may be next
                start_protected(self._remoting.group, self._answer, message)
            case messages.Ask():
                start_protected(self._remoting.group, self._answer, message)
            case messages.Counted():
                self._counting.add(message)
            case messages.Flush():
                self._counting.flush(peer)
                self._memberships.publisher.flush()
                tell(peer, message)
            case messages.FlushTree():
                self._flushing.on_request(peer, message)
            case messages.Flushed():
                self._flushing.on_answer(message)
            case messages.Heartbeat():
                self._liveness.on_heartbeat(peer)
            case messages.Alive(hosts):
                self._liveness.on_alive(RankSet(hosts))

    def _register(self, message: messages.Register) -> None:
        is_first = self._registered is None
        self._registered = self._workers.registered = message
        if message.position is not None:
            self._relay.take_position(message.leader.id, message.position)
            self._flushing.position, parent = message.position, message.position.parent
            self._counting.parent = self._remoting.peer(parent) if parent else None
        self._liveness.follow(message)
        for number in self._notices if is_first else ():
            self._give_notice(number)

    # Notices

    def _on_signal(self, number: int, age: float = 0) -> None:
        now, before = anyio.current_time() - age, self._notices.get(number)
        if before is None or (number != signal.SIGTERM and now - before > _SAME_NOTICE):
            self._notices[number] = now
            self._give_notice(number)
        for agent in self._guests.running.values():
            agent._on_signal(number, age)

    def _give_notice(self, number: int) -> None:
        if self._registered and self._registered.position and not self._end:
            tell(self._owner, messages.Signalled(number))
            if number == signal.SIGTERM:
                self._workers.host_has_had_sigterm = True
                start_protected(self._remoting.group, self._stop_after_notice)

    async def _stop_after_notice(self) -> None:
        await anyio.sleep(seconds := self._boot.config.notice)
        await self._stop(f"stopped {seconds:g} s after SIGTERM (Config.notice)")

    async def _stop(self, why: str) -> None:
        self._guests.refusal = why
        for agent in self._guests.running.values():
            start_protected(self._remoting.group, agent._stop, why)
        await self._workers.stop_all(f"was stopped with its host, whose agent {why}")
        for id in list(self._guests.running):
            await self._guests.wait_until_ended(id)
        await self._remoting.shutdown(announce=False)  # for the last output
        self.dismiss(why)

    # Questions

    async def _answer(self, ask: messages.Ask) -> None:
        try:
            answer = messages.Answer(ask.id, messages.encode(await self._find_out(ask.question)))
        except UsageError as error:
            answer = messages.Answer(ask.id, b"", str(error))
        tell(self._owner, answer)

    async def _find_out(self, question: messages.Question) -> object:
        match question:
            case messages.FindPort():
                return self._find_port()
            case messages.Preload(env):
                await self._preload(messages.decode_env(env))
                return None
            case messages.Describe():
                return await self._host.resources()
            case messages.Claim(ranks, amount, holder):
                await self._host.resources()
                return self._host.ledger.claim(self.ref.id, ranks, amount, holder)
            case messages.CountRoom(amount):
                await self._host.resources()
                return self._host.ledger.room(amount)
            case messages.StartGuest(id):
                return await self._guests.wait_until_running(id)
            case messages.WaitForGuest(id):
                return await self._guests.wait_until_ended(id)

    def _find_port(self) -> TcpAddress:
        network = self._remoting.platform.network
        listener = network.listen(TcpAddress(self._boot.tcp_host or "127.0.0.1", 0))
        listener.close()
        assert isinstance(listener.address, TcpAddress)
        return TcpAddress((self.ref.tcp or listener.address).host, listener.address.port)

    async def _preload(self, env: dict[str, str]) -> None:
        if self._above is not None and self._boot.preload == self._above._boot.preload and not env:
            return
        errors, settled = list[UsageError](), anyio.Event()

        def on_end(how: str) -> None:
            self.dismiss(f"has lost its template, which {how}")
            self._life.cancel()  # nothing is left that could report its workers

        async def hold() -> None:
            starter, boot = self._remoting.platform.starter, messages.encode(self._boot)
            try:
                async with starter.preloading(boot, env, on_end) as self._workers.starter:
                    settled.set()
                    await anyio.sleep_forever()
            except UsageError as error:
                errors.append(error)
                settled.set()

        start_protected(self._remoting.group, hold)
        await settled.wait()
        if errors:
            raise errors[0]

    # `meshcore ps`

    async def _collect(self, request: ReportRequest) -> list[HostReport]:
        """A leader answers for every host, and any other agent for its own, guests included."""
        assert self._registered is not None
        agents = self._registered.layout.agents if self._registered.layout else [self.ref]
        collect = functools.partial(self._collect_from, request)
        return [host for hosts in await gather(collect, agents) for host in hosts]

    async def _collect_from(self, request: ReportRequest, ref: NodeRef) -> list[HostReport]:
        if ref.id != self.ref.id:
            return await self._collector.ask(ref, request)
        workers = {agent.ref: agent._workers for agent in (self, *self._guests.running.values())}
        parts = await gather(lambda it: workers[it].describe(self._collector, request), [*workers])
        return [HostReport(ref.hostname, [each for part in parts for each in part.processes])]

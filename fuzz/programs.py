"""Random programs, and the record of what happened in one. Simulated processes share `History`."""

import collections
import contextlib
import itertools
import math
import pickle
import random

import attrs
import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import Faults, current_simulation

OWNER = "owner"


@attrs.frozen
class Plan:
    seed: int
    size: int
    hosts: int
    config: meshcore.Config
    policy: str
    faults: Faults
    mishaps: tuple  # the kinds of fault that the program may cause itself
    ending: str

    @classmethod
    def generate(cls, chance):
        size = chance.randint(1, 6)
        deadly = chance.random() < 0.6
        rates = dict(delay=0.5, split_read=0.4, reset=0.012, partition=0.003, pause=0.003)  # noqa: C408
        if deadly:
            rates.update(process_death=0.006, host_death=0.002)
        mishaps = ["reset", "pause", "partition"]
        if deadly:
            mishaps += ["kill", "kill_host", "cut off", "crash", "aclose", "restart"]
        plan = cls(
            seed=chance.getrandbits(32),
            size=size,
            hosts=chance.randint(1, min(size, 4)),
            config=meshcore.Config(
                window=chance.choice([1, 2, 8]),
                window_bytes=chance.choice([2000, 1 << 20]),
                fanout=chance.randint(1, 3),
                bulk=chance.choice(["auto", "auto", "link"]),
                grace=60,
                host_timeout=120,
            ),
            policy=chance.choice(["function", "function", "rank", "mesh", "default"]),
            faults=Faults(
                longest_outage=3,
                **{
                    name: chance.random() * most
                    for name, most in rates.items()
                    if chance.random() < 0.5
                },
            ),
            mishaps=tuple(each for each in mishaps if chance.random() < 0.4),
            ending=chance.choice(["normal"] * 6 + ["error", "cancel"]),
        )
        if chance.random() < 0.15:  # deep enough for relays to merge, and for groups
            return attrs.evolve(plan, size=chance.randint(7, 10), hosts=chance.randint(4, 7))
        return plan

    @property
    def is_deadly(self):
        """Otherwise no process may die, so nothing may be lost or returned."""
        harmless = {"reset", "pause", "partition"}
        return bool(
            self.faults.process_death or self.faults.host_death or {*self.mishaps} - harmless
        )


@attrs.define
class Message:
    id: int
    sender: object
    ranks: tuple
    kind: str
    began: int
    sent: int | None = None  # when its send returned
    flushed: bool = False
    outcomes: dict = attrs.Factory(dict)  # by rank, for a call
    starts: list = attrs.Factory(list)  # (rank, incarnation, when)
    returns: list = attrs.Factory(list)  # (whom it came back to, the Undeliverable)


class History:
    current = None

    @classmethod
    def begin(cls):
        cls.current = cls()
        return cls.current

    def __init__(self):
        self.tick = itertools.count().__next__
        self.messages = {}
        self.failures = []
        self.lookups = []  # (timeout, how long it took)
        self.longest_queue = 0
        self.corrupted = []  # messages whose large data changed under someone
        self.ended_by = None

    def tally(self):
        messages = self.messages.values()
        ending = {f"ended by {type(self.ended_by).__name__}": 1} if self.ended_by else {}
        return ending | {
            "messages": len(messages),
            "returns": sum(len(each.returns) for each in messages),
            "failures": len(self.failures),
        }


class Subject(meshcore.Actor):
    def __init__(self):
        self.name = (meshcore.current_actor().rank, History.current.tick())
        self.kept = collections.deque(maxlen=2)

    def handle_undeliverable_message(self, message):
        note_return(self.name, message)

    @meshcore.endpoint
    async def serial(self, id, seconds, padding):
        self.note_start(id, padding)
        await trio.sleep(seconds)
        return id, self.name[0]

    @meshcore.endpoint(concurrent=2)
    async def overlapping(self, id, seconds, padding):
        return await self.serial(id, seconds, padding)

    @meshcore.endpoint
    async def numbers(self, id, seconds, padding):
        self.note_start(id, padding)
        for number in range(20):
            yield number, (padding if number in (2, 19) else b"")

    @meshcore.endpoint(concurrent=True)
    async def act(self, plan, seed):
        await act(self.name, meshcore.current_actor().mesh, plan, random.Random(seed), steps=6)

    @meshcore.endpoint(concurrent=True)
    async def crash(self):
        raise RuntimeError("told to")

    def note_start(self, id, padding):
        history = History.current
        for each in [*self.kept, (id, padding)]:
            check_padding(*each)
        if isinstance(padding, View):
            self.kept.append((id, padding))
        history.messages[id].starts.append((*self.name, history.tick()))
        queues = meshcore.current_actor()._cell.handlers._mailbox.queues
        waiting = [len(queue) for sender, queue in queues.items() if sender is not None]
        history.longest_queue = max([history.longest_queue, *waiting])


class ThreadedSubject(Subject):
    @meshcore.endpoint
    def serial_too(self, id, seconds, padding):
        self.note_start(id, padding)
        meshcore.current_actor().portal.run(trio.sleep, seconds)
        if id % 3 == 0:
            me = meshcore.current_actor().mesh[self.name[0]].blocking
            # It may be behind another task's message to this very handler.
            with (
                contextlib.suppress(meshcore.ActorDied, TimeoutError),
                meshcore.blocking_deadline(2),
            ):
                assert me.start_one("echo", id).result() == id, "G2: the wrong answer"
        return id, self.name[0]

    @meshcore.endpoint(concurrent=True)
    async def echo(self, value):
        return value


def note_return(to, undeliverable):
    if undeliverable.method not in ("crash", "echo"):
        check_padding(undeliverable.args[0], undeliverable.args[2])
        History.current.messages[undeliverable.args[0]].returns.append((to, undeliverable))


def make_padding(chance, id):
    size = chance.choice([0] * 36 + [3000] * 6 + [100_000, 300_000, 300_000, 300_000, 1_100_000])
    data = bytearray([id % 256]) * size
    return bytes(data) if size < 300_000 or chance.random() < 0.3 else View(data)


class View:
    """Arrives as a view of the memory that it came in, as an array does."""

    def __init__(self, data):
        self.data = data

    def __reduce__(self):
        return View, (pickle.PickleBuffer(self.data),)


def overwrite_soon(padding):
    """At this task's next checkpoint, as another task might. A send has its copy by then."""

    class Overwrite(trio.abc.Instrument):
        def after_task_step(self, task):
            padding.data[0] ^= 0xFF
            trio.lowlevel.remove_instrument(self)

    if isinstance(padding, View):
        trio.lowlevel.add_instrument(Overwrite())


def check_padding(id, padding):
    data = bytes(padding.data) if isinstance(padding, View) else padding
    if data.count(id % 256) != len(data):
        History.current.corrupted.append(id)


def pick(chance, mesh):
    start = chance.randrange(len(mesh))
    part = chance.choice([slice(None), slice(None), slice(start, start + 1), slice(start, None, 2)])
    return mesh[part], tuple(range(len(mesh))[part])


def choose_sends(chance, mesh, steps):
    if chance.random() < 0.15:  # one rank is held up, so that its window fills before the others'
        slow = chance.randrange(len(mesh))
        yield mesh[slow], (slow,), "cast", "serial", 0.5
        yield from [(mesh, tuple(range(len(mesh))), "cast", "serial", 0)] * (steps - 1)
        return
    kinds = ["cast"] * 5 + ["call"] * 2 + ["impatient call", "stream", "start"]
    methods = sorted({"serial", "overlapping", "serial_too"} & {*mesh._view.spec.endpoints})
    for _ in range(steps):
        yield *pick(chance, mesh), *map(chance.choice, [kinds, methods, [0, 0, 0, 0.5]])


async def act(name, mesh, plan, chance, steps):
    """One task's worth of sends, in order."""
    history, unflushed, started = History.current, [], []
    for target, ranks, kind, method, seconds in choose_sends(chance, mesh, steps):
        message = Message(history.tick(), name, ranks, kind, history.tick())
        history.messages[message.id] = message
        padding = make_padding(chance, message.id)
        args = (message.id, seconds, padding)
        overwrite_soon(padding)
        if kind == "cast":
            await target.cast(method, *args)
            unflushed.append(message)
        elif kind == "start":
            started.append((message, await target.start(method, *args)))
            if chance.random() < 0.3:
                started.pop()  # so it comes back if it fails
        elif kind == "stream":
            await read_stream(target, args, message, chance.choice([3, 1000]))
        else:
            with trio.move_on_after(chance.random() if kind == "impatient call" else math.inf):
                outcomes = await target.try_call(method, *args)
                message.outcomes = dict(zip(ranks, outcomes, strict=True))
        message.sent = history.tick()
    for message, reply in started:
        if chance.random() < 0.2:
            reply.cancel()
        else:
            await note_result(message, reply)
    await mesh.flush()
    for message in unflushed:
        message.flushed = True


async def note_result(message, reply):
    try:
        message.outcomes = dict(zip(message.ranks, await reply.result(), strict=True))
    except meshcore.CallError as error:
        message.outcomes = {message.ranks[index]: each for index, each in error.errors.items()}
    assert not message.returns, f"G4: it came back, though its reply was kept: {message}"


async def read_stream(target, args, message, most):
    counts = collections.Counter()
    try:
        async with target.stream("numbers", *args) as items:
            async for index, (number, padding) in items:
                check_padding(message.id, padding)
                assert number == counts[index], "G3: a stream's items came out of order"
                counts[index] += 1
                if counts.total() == most:
                    return
        assert counts.total() == 20 * len(target), "G2: a stream ended early without saying why"
    except meshcore.CallError as error:
        message.outcomes = {message.ranks[index]: each for index, each in error.errors.items()}


async def cause_mishaps(procs, mesh, plan, chance):
    simulation = current_simulation()
    for _ in range(3 if plan.mishaps else 0):
        await trio.sleep(chance.choice([0, 0.01, 0.3, 1]))
        for _ in range(chance.randrange(20)):
            await trio.lowlevel.checkpoint()
        victim = mesh[chance.randrange(len(mesh))]
        match chance.choice(plan.mishaps):
            case "reset" | "kill" | "kill_host" as name:
                getattr(simulation, name)(victim)
            case "pause":
                simulation.pause(victim, 15, agent=chance.random() < 0.5)
            case "partition":
                simulation.partition(victim, 15)
            case "cut off":
                simulation.partition(victim)
            case "crash":
                await victim.cast(Subject.crash)
            case "aclose":
                await victim.aclose()
            case "restart":
                await procs.restart()


async def look_up_nothing(node, chance):
    timeout, began = chance.random() * 3, trio.current_time()
    try:
        await node.lookup(chance.choice(["127.0.0.1:9", node.address]), "nothing", timeout)
    except meshcore.ConnectTimeout:
        History.current.lookups.append((timeout, trio.current_time() - began))


class Quit(Exception):
    pass


async def body(procs, plan, chance):
    mesh = await procs.spawn(chance.choice([Subject, Subject, ThreadedSubject]))
    async with trio.open_nursery() as nursery:
        for _ in range(chance.randint(1, 2)):
            nursery.start_soon(act, OWNER, mesh, plan, random.Random(chance.random()), 10)
        actors, _ = pick(chance, mesh)
        nursery.start_soon(run_actors, actors, plan, chance.random())
        nursery.start_soon(cause_mishaps, procs, mesh, plan, random.Random(chance.random()))
        nursery.start_soon(look_up_nothing, procs.node, chance)
        if plan.ending == "error":
            await trio.sleep(chance.random() * 2)
            raise Quit
    for outcome in await mesh.try_call("serial", *_last_message(mesh)):  # returns go before it
        if isinstance(outcome, Exception) and not isinstance(outcome, meshcore.ActorDied):
            raise outcome


def _last_message(mesh):
    history = History.current
    message = Message(history.tick(), OWNER, tuple(range(len(mesh))), "last", history.tick())
    history.messages[message.id] = message
    return message.id, 0, b""


async def run_actors(actors, plan, seed):
    for outcome in await actors.try_call(Subject.act, plan, seed):
        if isinstance(outcome, Exception) and not isinstance(outcome, meshcore.ActorDied):
            raise outcome


async def main(plan):
    history, chance = History.current, random.Random(plan.seed)
    policy = {
        "function": history.failures.append,
        "rank": meshcore.Restart(limit=5, on_restart=history.failures.append),
        "mesh": meshcore.Restart(limit=5, scope="mesh", on_restart=history.failures.append),
        "default": None,
    }[plan.policy]
    try:
        with trio.move_on_after(
            chance.random() * 3 if plan.ending == "cancel" else float("inf")
        ) as scope:
            async with meshcore.open_procs(
                plan.size,
                launcher=Local(plan.hosts),
                config=plan.config,
                on_failure=policy,
                on_undeliverable=lambda message: note_return(OWNER, message),
            ) as procs:
                await body(procs, plan, chance)
        history.ended_by = TimeoutError() if scope.cancelled_caught else None
    except* (meshcore.SupervisionError, meshcore.CallError, meshcore.ActorDied, Quit) as group:
        history.ended_by = group
        while isinstance(history.ended_by, ExceptionGroup):
            history.ended_by = history.ended_by.exceptions[0]

import contextlib
import threading

import anyio
import pytest

import meshcore
from tests.support import Worker, until

pytestmark = pytest.mark.anyio


class Blocking(meshcore.Actor):
    def __init__(self):
        self.local = threading.local()
        self.local.value = "set in __init__"
        self.gate = threading.Event()
        self.log = []
        self.stack = contextlib.ExitStack()

    @meshcore.endpoint
    def run(self, fn, *args):
        return fn(self, meshcore.current_actor().portal, *args)

    @meshcore.endpoint(concurrent=True)
    async def beside(self, fn):
        return fn(self)

    @meshcore.endpoint(concurrent=True)
    async def numbers(self, count):
        with anyio.fail_after(30):  # which only works if one task takes every step
            for number in range(count):
                yield number


async def test_the_constructor_and_plain_endpoints_share_one_thread_that_is_not_the_loops():
    async with meshcore.open_procs(1) as procs:
        actor = await procs.spawn(Blocking)
        assert await actor.call_one("run", lambda it, _: it.local.value) == "set in __init__"
        assert not await actor.call_one("beside", lambda it: hasattr(it.local, "value"))
        with pytest.raises(meshcore.UsageError, match="on the event loop, use await"):
            await actor.call_one("beside", lambda _: meshcore.current_actor().portal.run(print))


async def test_a_cancelled_plain_handler_keeps_its_turn_until_it_next_uses_the_portal():
    def block(it, portal, started):
        portal.run(started.send, None)
        it.gate.wait()
        it.log.append("ran on")
        try:
            portal.run(anyio.sleep, 0)
            it.log.append("not cancelled")
        except Exception:
            it.log.append("caught as an Exception")
        finally:
            it.log.append("unwound")

    async with meshcore.open_procs(1) as procs, meshcore.open_port(1) as (started, heard):
        actor = await procs.spawn(Blocking)
        async with anyio.create_task_group() as group:
            group.start_soon(actor.call_one, "run", block, started)
            await heard.receive()
            await actor.call_one("beside", lambda _: None)  # so its send has been answered
            await anyio.sleep(0.1)
            group.cancel_scope.cancel()
        assert await actor.call_one("beside", lambda it: list(it.log)) == []
        await actor.call_one("beside", lambda it: it.gate.set())
        assert await actor.call_one("run", lambda it, _: it.log) == ["ran on", "unwound"]


async def test_the_portal_runs_wraps_and_iterates():
    def use(it, portal, workers):
        mesh = meshcore.current_actor().mesh
        sender = portal.run(
            workers.choose().call_one, "run", lambda _: meshcore.current_actor().sender
        )
        with portal.wrap(mesh.stream_one("numbers", 3)) as items:
            streamed = list(portal.iterate(items))
        with pytest.raises(ValueError, match="bad rank"):
            portal.run(workers.call_one, Worker.fail)
        with pytest.raises(KeyError), portal.wrap(suppressing(OSError)):
            raise KeyError
        with portal.wrap(suppressing(KeyError)):
            raise KeyError
        return sender.split()[0], streamed, list(portal.iterate(it.numbers(2)))

    @contextlib.asynccontextmanager
    async def suppressing(kind):
        with contextlib.suppress(kind):
            yield

    async with meshcore.open_node() as node:
        actor, workers = await node.spawn(Blocking), await node.spawn(Worker)
        assert await actor.call_one("run", use, workers) == ("Blocking[0]", [0, 1, 2], [0, 1])


async def test_blocking_code_can_own_procs_across_calls_and_fails_with_them():
    def open_(it, portal):
        procs = it.stack.enter_context(portal.wrap(meshcore.open_procs(1)))
        return portal.run(procs.spawn, Worker)

    with pytest.raises(meshcore.SupervisionError, match=r"Blocking\[0\].*Worker\[0\].*bad rank"):
        async with meshcore.open_procs(1) as procs:
            actor = await procs.spawn(Blocking)
            inner = await actor.call_one("run", open_)
            assert await inner.call_one(Worker.echo, 1) == 1
            await inner.cast(Worker.fail)
            await anyio.sleep_forever()


async def test_a_thread_that_is_stuck_in_the_owners_process_is_left_after_the_grace(caplog):
    gates = []
    threading.gates = gates  # the handler is a copy, so it needs a way back here
    async with meshcore.open_node(config=meshcore.Config(grace=0.1)) as node:
        actor = await node.spawn(Blocking)
        async with anyio.create_task_group() as group:
            group.start_soon(
                actor.call_one,
                "run",
                lambda it, _: threading.gates.append(it.gate) or it.gate.wait(),
            )
            await until(lambda: gates)
            group.cancel_scope.cancel()
    del threading.gates
    gates[0].set()
    assert "Blocking[0] on " in caplog.text
    assert "did not stop within 0.1 s" in caplog.text


def test_a_plain_endpoint_cannot_be_concurrent():
    with pytest.raises(TypeError, match="Make it async def"):
        meshcore.endpoint(concurrent=True)(lambda self: None)

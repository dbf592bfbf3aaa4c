import asyncio
import contextlib
import functools
import signal
import socket
import struct
import subprocess
import sys
import time

import anyio
import pytest
import trio

import meshcore
from meshcore.store import BarrierTimeout, StoreError, open_store, open_store_server
from meshcore.store._wire import MAGIC, Op, request
from meshcore.testing import Faults
from tests.support import AMPLE

HELLO = request(Op.VALIDATE, MAGIC)
CLEAR = meshcore.Config(encrypt=False)
on_sockets = pytest.mark.anyio
simulated = pytest.mark.simulate(
    seeds=10, faults=Faults(delay=0.3, split_read=0.3, longest_delay=0.002)
)


@contextlib.asynccontextmanager
async def open_both(config=None, **options):
    async with (
        open_store_server(config=config, **options) as server,
        open_store(server.address, config=config) as store,
    ):
        yield server, store


def host_and_port(address):
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


async def every_operation(store):
    await store.set("k", "é")
    await store.append("k", bytearray(b"!"))
    assert await store.get("k") == "é!".encode()
    assert [await store.add("n", each) for each in (2, -5)] == [2, -3]
    assert await store.compare_set("new", "x", "y") == b"x" and not await store.check(["new"])
    assert [await store.compare_set("new", old, "y") for old in ("", "z")] == [b"y", b"y"]
    await store.multi_set({"": b"", "big": bytes(8 << 20)})
    assert await store.multi_get(["n", "", "big"]) == [b"-3", b"", bytes(8 << 20)]
    assert await store.multi_get([]) == [] and await store.check([])
    assert [await store.delete_key("big") for _ in range(2)] == [True, False]
    assert await store.list_keys() == ["", "k", "n", "new"]
    for value in "ab":
        await store.queue_push("q", value)
    assert [await store.queue_len("q"), await store.queue_pop("q")] == [2, b"a"]
    await store.barrier("alone", rank=0, world_size=1)


@on_sockets
@pytest.mark.parametrize("address", ["127.0.0.1:0", " LocalHost:0\n", "[::1]:0"])
async def test_every_operation(address):
    async with open_both(address=address) as (_, store):
        assert await store.num_keys() == 0
        await every_operation(store)
    with pytest.raises(meshcore.UsageError, match="after its block"):
        await store.get("k")


@simulated
async def test_tasks_share_a_client_and_a_waiting_one_blocks_no_other():
    async def relay(number):
        value = await store.get(f"{number}")
        await store.set(f"{number + 1}", value + b"+")
        sums.append(await store.add("sum", 1))

    sums = []
    async with open_both() as (_, store):
        async with trio.open_nursery() as nursery:
            for number in range(30):
                nursery.start_soon(relay, number)
            await trio.sleep(1)
            await store.set("0", "")
        assert (await store.get("30"), sorted(sums)) == (b"+" * 30, list(range(1, 31)))


@simulated
async def test_cancelling_at_any_moment_leaves_the_client_usable_and_loses_nothing():
    popped = []

    async def produce():
        for number in range(40):
            await trio.sleep(0.003)
            await other.queue_push("q", f"{number}")
            await other.set(f"key{number}", bytes(100_000))

    async with open_both() as (server, store), open_store(server.address) as other:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(produce)
            for attempt in range(10_000):
                with trio.move_on_after(attempt % 7 * 0.001):
                    await store.get(f"key{len(popped)}")
                with trio.move_on_after(attempt % 5 * 0.001):
                    popped.append(int(await store.queue_pop("q")))
                assert await store.add("attempts", 1) == attempt + 1
                if len(popped) == 40:
                    break
    assert popped == list(range(40))


@on_sockets
async def test_large_requests_and_replies_at_once_do_not_deadlock():
    async with open_both() as (_, store), anyio.create_task_group() as group:
        await store.set("big", bytes(8 << 20))
        for _ in range(6):
            group.start_soon(store.get, "big")
            group.start_soon(store.set, "other", bytes(8 << 20))
        assert await store.multi_get(["big"] * 3) == [bytes(8 << 20)] * 3


@simulated
async def test_clients_start_before_the_server_and_meet_again_and_again():
    passed = []

    async def client(rank):
        async with open_store("127.0.0.1:29500") as store:
            for round in range(3):
                await trio.sleep(rank)
                await store.barrier("step", rank=rank, world_size=5)
                passed.append(round)

    async with trio.open_nursery() as nursery:
        for rank in range(5):
            nursery.start_soon(client, rank)
        await trio.sleep(20)
        async with open_store_server("127.0.0.1:29500"):
            await trio.sleep(20)
    assert passed == [0] * 5 + [1] * 5 + [2] * 5


@pytest.mark.simulate(seeds=5)  # on a busy machine, six connections may outlast the timeout
async def test_a_barrier_that_times_out_names_the_missing_ranks():  # G5
    async def arrive(rank):
        began = anyio.current_time()
        with pytest.raises(
            BarrierTimeout, match=r"'init' has 6 of 8 ranks after 0.3 s; missing: 2, 5$"
        ) as caught:
            await store.barrier("init", rank, 8, timeout=0.3)
        assert caught.value.missing == [2, 5] and anyio.current_time() - began >= 0.3

    async with open_both() as (_, store):
        async with anyio.create_task_group() as group:
            for rank in (0, 1, 3, 4, 6, 7):
                group.start_soon(arrive, rank)
        with pytest.raises(ValueError, match="world_size 8, not 3"):
            await store.barrier("init", 2, 3)
        with pytest.raises(BarrierTimeout, match=r"missing: 5$"):
            await store.barrier("init", 2, 8, timeout=0.1)


@contextlib.contextmanager
def command(*args):
    program = [sys.executable, "-c", "from meshcore._cli import main; main()", "store", *args]
    with subprocess.Popen(program, stdout=-1, stderr=-1, text=True) as process:
        try:
            yield process, process.stdout.readline().rpartition(" ")[2].strip()
        finally:
            process.kill()


@on_sockets
async def test_losing_the_server_fails_every_waiter():  # G6
    async def fail(wait):
        with pytest.raises(StoreError, match=f"lost the store at {address}"):
            await wait()

    with command("127.0.0.1:0") as (server, address):
        async with open_store(address) as store, anyio.create_task_group() as group:
            for wait in [
                functools.partial(store.get, "never"),
                functools.partial(store.queue_pop, "never"),
                functools.partial(store.barrier, "never", 0, 2, None),
            ]:
                group.start_soon(fail, wait)
            await anyio.wait_all_tasks_blocked()
            server.kill()


@on_sockets
async def test_a_barrier_at_a_stopped_server_says_that_its_outcome_is_unknown():  # G5
    with command("127.0.0.1:0") as (server, address):
        async with open_store(address) as store:
            server.send_signal(signal.SIGSTOP)
            with pytest.raises(BarrierTimeout, match="outcome is unknown"):
                await store.barrier("init", 0, 2, timeout=0.1)


@pytest.mark.one_case
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_the_command_serves_on_exactly_its_address_until_it_is_told_to_stop(how):
    with command("127.0.0.2:0") as (server, address):
        host, port = host_and_port(address)
        socket.create_connection((host, port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        with command(address) as (second, _):
            assert (
                second.stderr.read()
                == f"Error: cannot listen on {address}: Address already in use\n"
            )
        server.send_signal(how)
        assert (server.wait(), server.stderr.read(), host) == (0, "", "127.0.0.2")


def test_the_command_names_a_bad_address():
    with command("29500") as (process, _):
        assert 'write "host:port"' in process.stderr.read() and process.wait() == 1


@contextlib.asynccontextmanager
async def bad_server(kind):
    async def reset_each():
        while True:
            await anyio.wait_readable(listener)
            with listener.accept()[0] as sock:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                sock.send(b"HTTP/1.1 400" * (kind == "speaks HTTP"))
                await anyio.sleep(0.01)

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        async with anyio.create_task_group() as group:
            if kind != "refuses":
                listener.listen()
            if kind in ("resets", "speaks HTTP"):
                group.start_soon(reset_each)
            yield f"127.0.0.1:{listener.getsockname()[1]}"
            group.cancel_scope.cancel()


@on_sockets
@pytest.mark.parametrize(
    ("kind", "last"),
    [("refuses", "refused"), ("resets", "reset|said nothing"), ("is silent", "said nothing")],
)
async def test_a_connect_ends_at_its_deadline_and_says_what_was_tried(kind, last):  # G5
    async with bad_server(kind) as address:
        began = time.monotonic()
        with pytest.raises(
            meshcore.ConnectTimeout, match=rf"within {AMPLE} s .*({last}).*store running"
        ):
            async with open_store(address, timeout=AMPLE):
                pass
        assert time.monotonic() - began >= AMPLE


@on_sockets
@pytest.mark.parametrize(
    ("config", "text"), [(CLEAR, "is not a TCPStore"), (None, "not speak TLS")]
)
async def test_a_server_of_another_kind_is_named_at_once(config, text):
    async with bad_server("speaks HTTP") as address:
        with pytest.raises(meshcore.ProtocolError, match=text):
            async with open_store(address, timeout=None, config=config):
                pass


@on_sockets
@pytest.mark.parametrize(
    "garbage",
    [
        b"GET / HTTP/1.1\r\n",
        request(Op.PING, 1),
        request(Op.VALIDATE, 1),
        HELLO + b"\x63",
        HELLO + b"\x03" + struct.pack("Q", 1 << 60),
        HELLO + request(Op.GET, bytes(8193)),
        HELLO + b"\x05" + struct.pack("Q", 1 << 20),
        HELLO + request(Op.ADD, b"/text", 1),
        HELLO + request(Op.SET, b"/k", bytes(1 << 20))[:-1],
    ],
    ids=range(9),
)
async def test_garbage_closes_that_connection_only(garbage):
    async with open_both(CLEAR, max_bytes=100_000) as (server, store):
        await store.set("text", "abc")
        async with await anyio.connect_tcp(*host_and_port(server.address)) as stream:
            with pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
                await stream.send(garbage)
                await stream.receive()
        await store.set("k", bytes(90_000))
        assert await store.get("text") == b"abc"


@on_sockets
async def test_a_full_store_refuses_more_and_can_be_emptied():
    async with open_both(max_bytes=10_000) as (server, store):
        await store.set("a", bytes(9000))
        with pytest.raises(StoreError, match=r"set \(which a full store refuses"):
            await store.set("b", bytes(9000))
        async with open_store(server.address) as again:
            assert await again.delete_key("a")
            await again.set("b", bytes(9000))


@on_sockets
async def test_a_client_that_never_reads_holds_up_no_other():  # G7
    async with open_both(CLEAR) as (server, store):
        await store.set("big", bytes(8 << 20))
        with socket.create_connection(host_and_port(server.address)) as greedy:
            greedy.sendall(HELLO + request(Op.GET, b"/big") * 5000)
            assert [await store.add("n", 1) for _ in range(50)][-1] == 50


@on_sockets
async def test_bad_arguments_are_refused_before_anything_is_sent():
    async with open_both() as (_, store):
        await store.set("key", "")
        for call, text in [
            (lambda: store.set(b"k", b""), "a key is a string"),
            (lambda: store.set("k", 1), "bytes or a string, not int"),
            (lambda: store.set("k" * 8192, ""), "limit of 8191"),
            (lambda: store.set("k", bytes((8 << 20) + 1)), "past the limit"),
            (lambda: store.set("\ud800", ""), "not valid text"),
            (lambda: store.add("k", 1 << 63), "amount must be"),
            (lambda: store.wait("key"), "a list of keys"),
            (lambda: store.check(map(str, range(10**12))), "131072 keys"),
            (lambda: store.multi_set([("k", "v")]), "a mapping"),
            (lambda: store.barrier("b", 2, 2), "rank must be from 0 to 1"),
            (lambda: store.barrier("b", 0, 2, timeout=-1), "timeout must be"),
            (lambda: store.queue_pop("key"), "cannot be a queue"),
        ]:
            with pytest.raises(meshcore.UsageError, match=text):
                await call()
        assert await store.num_keys() == 1
    with pytest.raises(ValueError, match="not a TCP address"):
        open_store("unix:@name")


@on_sockets
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncios_own_cancellation_loses_no_value_and_no_barriers_count():
    async def cancel_after(turns, work):
        task = asyncio.ensure_future(work)
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        return [
            each
            for each in await asyncio.gather(task, return_exceptions=True)
            if type(each) is bytes
        ]

    async with open_both() as (server, store):
        popped = []
        for turns in range(40):
            await store.queue_push("q", f"{turns}")
            async with open_store(server.address) as brief:
                popped += await cancel_after(turns, brief.queue_pop("q"))
                await cancel_after(turns, brief.barrier(f"b{turns}", 0, 2))
            if not await store.check(
                [f"b{turns}"]
            ):  # it had not arrived, so it has used nothing up
                with pytest.raises(BarrierTimeout, match=r"'b\d+' has 1 of 2|unknown"):
                    await store.barrier(f"b{turns}", 0, 2, timeout=0.02)
        popped += [await store.queue_pop("q") for _ in range(await store.queue_len("q"))]
    assert sorted(map(int, popped)) == list(range(40))


@on_sockets
async def test_replies_that_are_not_taken_hold_up_that_clients_later_requests():  # G7
    async with open_both(CLEAR) as (server, store):
        await store.set("big", bytes(2 << 20))
        with socket.create_connection(host_and_port(server.address)) as greedy:
            greedy.sendall(
                HELLO + (request(Op.APPEND, b"/big", b"x") + request(Op.GET, b"/big")) * 100
            )
            await anyio.wait_readable(greedy)
            assert len(await store.get("big")) < (2 << 20) + 50


@simulated
@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_a_cancelled_set_cannot_land_after_a_later_one(turns):
    async with open_both() as (_, store), trio.open_nursery() as nursery:
        nursery.start_soon(store.wait, ["done"])  # which may take the connection that is in use
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        with trio.move_on_after(0.004):
            await store.set("k", bytes(8 << 20))
        await store.multi_set({"k": "later"})
        await trio.sleep(60)
        await store.set("done", "")
        assert len(await store.get("k")) == len("later")


@pytest.mark.simulate(seeds=20, faults=Faults(delay=0.5, longest_delay=0.002))
@pytest.mark.parametrize("patience", [0.0005, 0.002])
async def test_a_cancelled_barriers_arrival_cannot_land_after_a_later_request(patience):
    async with open_both() as (_, store):
        async with trio.open_nursery() as nursery:  # this leaves it spare connections
            for _ in range(2):
                nursery.start_soon(store.wait, ["go"])
            await trio.sleep(1)
            await store.set("go", "")
        with trio.move_on_after(patience):
            await store.barrier("b", 0, 2)
        keys = await store.list_keys()
        await trio.sleep(5)
        assert await store.list_keys() == keys

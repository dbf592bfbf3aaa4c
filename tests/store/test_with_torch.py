"""The real TCPStore is the judge."""

import contextlib
import datetime
import random
import socket

import anyio
import pytest

import meshcore
from meshcore.store import open_store, open_store_server
from meshcore.store._wire import Op, Reader, request
from tests.store.test_store import CLEAR, HELLO, command, every_operation, host_and_port

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180)]
SECONDS = datetime.timedelta(seconds=20)


@pytest.fixture(scope="module", autouse=True)
def _open_the_pipe_that_libuv_keeps():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        torch_server((listener.getsockname()[1], listener.detach()))


@pytest.fixture
def listening():
    """torch's server listens on every interface, unless it is given its socket."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1], listener.detach()


def torch_server(listening, **options):
    from torch.distributed import TCPStore

    port, fd = listening
    options = {"wait_for_workers": False, "timeout": SECONDS, **options}
    return TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=fd, **options)


@pytest.mark.anyio
async def test_our_client_works_against_torchs_server_and_sees_its_keys(
    listening, patient_last_word
):
    theirs = torch_server(listening)
    async with (
        open_store(f"127.0.0.1:{theirs.port}", config=CLEAR) as store,
        anyio.create_task_group() as group,
    ):
        await every_operation(store)
        assert sorted(theirs.list_keys()) == await store.list_keys()
        assert (theirs.get("k"), theirs.queue_pop("q")) == ("é!".encode(), b"b")
        with anyio.move_on_after(0.05):
            await store.get("later")
        group.start_soon(store.barrier, "mixed", 0, 2)
        group.start_soon(store.wait, ["later"])
        await anyio.to_thread.run_sync(theirs.barrier, "mixed", 2)
        theirs.set("later", "now")
        assert await store.get("later") == b"now"
        with pytest.raises(meshcore.BarrierTimeout, match="missing: 0, 2"):
            await store.barrier("late", 1, 3, timeout=0.1)


@pytest.mark.anyio
async def test_a_torch_master_counts_our_client_as_a_worker(listening):
    async def master():
        make = lambda: torch_server(listening, world_size=2, wait_for_workers=True)  # noqa: E731
        masters.append(await anyio.to_thread.run_sync(make))

    masters = []
    async with anyio.create_task_group() as group:
        group.start_soon(master)
        async with open_store(f"127.0.0.1:{listening[0]}", worker=True, config=CLEAR) as store:
            await store.set("k", "v")
    assert masters.pop().get("k") == b"v"


def test_torchs_client_works_against_our_server():
    import torch.distributed as dist

    with command("127.0.0.1:0", "--no-encrypt") as (_, address):
        store = dist.TCPStore(*host_and_port(address), world_size=1, timeout=SECONDS)
        store.multi_set(["a", "b"], ["1", "2"])
        store.append("a", "0")
        assert (store.add("a", 5), store.multi_get(["a", "b"])) == (15, [b"15", b"2"])
        assert store.compare_set("b", "2", "3") == b"3" and store.delete_key("b")
        with pytest.raises(dist.DistStoreError, match="timeout"):
            store.wait(["b"], datetime.timedelta(seconds=0.05))
        store.clone().queue_push("q", "item")
        assert (store.queue_len("q"), store.queue_pop("q")) == (1, b"item")
        store.barrier("alone", 1)
        assert sorted(store.list_keys()) == ["a", "alone"] and not store.check(["b"])


class Rank(meshcore.Actor):
    @meshcore.endpoint
    def all_reduce(self, address):
        import torch
        import torch.distributed as dist

        rank = meshcore.current_actor().rank
        store = dist.TCPStore(*host_and_port(address), world_size=3, timeout=SECONDS)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        dist.all_reduce(tensor := torch.tensor([rank + 1]))
        dist.destroy_process_group()
        return tensor.item()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_gloo_meets_at_our_server_and_all_reduces():
    env = {"GLOO_SOCKET_IFNAME": "lo"}
    async with open_store_server(config=CLEAR) as server, meshcore.open_procs(3, env=env) as procs:
        ranks = await procs.spawn(Rank)
        assert list(await ranks.call(Rank.all_reduce, server.address)) == [6] * 3


def random_requests(chance):
    """Each with what ends its wait, if it may begin one. Keys that are added to stay numbers."""
    keys = [b"", b"/a", b"/b", b"\xff\0", b"/" + b"k" * 8191]
    numbers, queues = [b"/n", b"/m"], [b"/q", b"/r"]
    values = [b"", b"x", b"\0\xff", bytes(70_000)]
    texts = [b"7", b" -12", b"+3", b"0005", b"41 apples", b"%d" % (1 << 40)]

    def some(choices):
        return chance.choices(choices, k=chance.randrange(4))

    one, every = chance.choice, keys + numbers + queues
    for _ in range(3000):
        yield one(
            [
                request(Op.SET, one(keys), one(values)),
                request(Op.SET, one(numbers), one(texts)),
                request(Op.COMPARE_SET, one(keys), one(values), one(values)),
                request(Op.GET, one(every)),
                request(Op.ADD, one(numbers), chance.randint(-99, 99)),
                request(Op.CHECK, some(every)),
                request(Op.WAIT, some(every)) + request(Op.CANCEL_WAIT),
                request(Op.WAIT, [key := one(keys)])
                + request(Op.APPEND, key, b"")
                + request(Op.CANCEL_WAIT),
                request(Op.NUM_KEYS),
                request(Op.DELETE_KEY, one(every)),
                request(Op.APPEND, one(keys), one(values[:3])),
                request(Op.MULTI_GET, some(every)),
                request(Op.MULTI_SET, [(key, one(values)) for key in some(keys)]),
                request(Op.QUEUE_PUSH, one(queues), one(values)),
                request(Op.QUEUE_POP, one(queues)),
                request(Op.QUEUE_LEN, one(queues)),
                request(Op.LIST_KEYS),
                request(Op.BARRIER, one(numbers), chance.randint(0, 9)) + request(Op.CANCEL_WAIT),
            ]
        )


def exchange(sock, data):
    """All that comes back before the answer to a ping."""
    ping, answer = request(Op.PING, 0xA5C3E187), b""
    sock.sendall(data + ping)
    while not answer.endswith(ping[1:]):
        more = sock.recv(1 << 20)
        assert more, f"closed after {data[:50]}"
        answer += more
    if data[0] != Op.LIST_KEYS:
        return answer
    reader = Reader()
    reader.buffer += answer
    with pytest.raises(StopIteration) as done:
        next(reader._field("K"))
    return sorted(done.value.value)


@pytest.mark.parametrize("seed", range(3))
def test_both_servers_give_the_same_bytes_for_the_same_requests(listening, seed):
    theirs = torch_server(listening)
    with command("127.0.0.1:0", "--no-encrypt") as (_, address), contextlib.ExitStack() as stack:
        places = [host_and_port(address), ("127.0.0.1", theirs.port)]
        socks = [stack.enter_context(socket.create_connection(each, timeout=20)) for each in places]
        for sock in socks:
            exchange(sock, HELLO + request(Op.DELETE_KEY, b"init/"))
        for number, data in enumerate(random_requests(random.Random(seed))):
            ours, expected = (exchange(sock, data) for sock in socks)
            assert ours == expected, f"request {number}: {data[:50]}"

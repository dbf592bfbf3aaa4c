"""The oldest torch that the manual names, from `make .venv-old-torch`."""

import subprocess
import sys

import anyio
import pytest

import meshcore
from meshcore.store import open_store, open_store_server
from tests.launch.daemons import daemon, output_of
from tests.launch.network import network
from tests.launch.test_join import JOINED, check_joined
from tests.store.test_store import CLEAR
from tests.support import AMPLE, ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180)]
PYTHON = ROOT / ".venv-old-torch/bin/python"
SERVER = """
import socket, time, torch.distributed
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
options = {"is_master": True, "master_listen_fd": listener.detach()}
store = torch.distributed.TCPStore("127.0.0.1", port, **options)
print(torch.__version__, port, flush=True)
print(store.get("last").decode(), flush=True)
time.sleep(600)
"""


@pytest.mark.anyio
async def test_our_client_works_with_its_server_and_says_what_that_lacks(patient_last_word):
    with daemon(PYTHON, "-c", SERVER, stdout=subprocess.PIPE, text=True) as server:
        version, port = server.stdout.readline().split()
        assert f"torch {version[:3]} or later" in (ROOT / "docs/store.md").read_text()
        async with open_store(f"127.0.0.1:{port}", config=CLEAR) as store:
            await store.multi_set({"a": "1", "b": ""})
            await store.append("a", "2")
            assert await store.multi_get(["a", "b"]) == [b"12", b""]
            assert await store.add("a", 1) == 13 and await store.delete_key("b")
            assert await store.compare_set("a", "13", "x") == b"x"
            with anyio.move_on_after(0.1):
                await store.get("b")
            for _ in range(2):
                async with anyio.create_task_group() as group:
                    for rank in range(3):
                        group.start_soon(store.barrier, "gate", rank, 3)
            with pytest.raises(meshcore.BarrierTimeout, match="missing: 0, 2"):
                await store.barrier("gate", 1, 3, timeout=AMPLE)
            for newer in (store.list_keys, lambda: store.queue_push("q", "")):
                with pytest.raises(meshcore.UsageError, match="a torch from before"):
                    await newer()
            await store.set("last", "word")
            assert server.stdout.readline() == "word\n"


@pytest.mark.anyio
async def test_its_client_works_with_our_server():
    async with open_store_server(config=CLEAR) as server:
        host, port = server.address.split(":")
        client = (
            f"import torch; s = torch.distributed.TCPStore({host!r}, {port}); s.set('a', '1'); "
        )
        done = await anyio.run_process([PYTHON, "-c", client + "print(s.add('a', 2), s.get('a'))"])
    assert done.stdout == b"3 b'3'\n"


def test_ranks_that_its_torchrun_started_join(tmp_path):
    (tmp_path / "job.py").write_text(JOINED)
    torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    with network(0):
        check_joined(output_of(*torchrun, sys.executable, tmp_path / "job.py"), 2)

"""A real sshd, as a jump host and behind one."""

import contextlib
import os

import pytest

import meshcore
from meshcore.launch import SSH
from tests.launch.clusters import ssh
from tests.launch.network import network
from tests.support import Worker

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180), pytest.mark.anyio]


@pytest.fixture
def anyio_backend():
    return "trio"


async def test_hosts_start_through_a_jump_host_that_drops_all_but_two_logins(tmp_path):
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(network(1))
        ssh(stack, tmp_path, hosts, "MaxStartups=2")
        with open(tmp_path / "config", "a") as config:
            config.write(f"Host node*\nProxyJump {next(iter(hosts))}\nHostName 127.0.0.1\n")
        launcher = SSH("node[01-12]", args=["-F", tmp_path / "config"], timeout=150)
        async with meshcore.open_procs(12, launcher=launcher) as procs:
            pids = await (await procs.spawn(Worker)).call(Worker.run, lambda _: os.getppid())
        assert len(set(pids)) == 12


async def test_no_master_is_left_to_persist(tmp_path):  # G1
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(network(1))
        ssh(stack, tmp_path, hosts)
        with open(tmp_path / "config", "a") as config:
            config.write(
                f"ControlMaster auto\nControlPersist 60\nControlPath /tmp/{os.getpid()}-%h\n"
            )
        launcher = SSH(list(hosts), args=["-F", tmp_path / "config"])
        async with meshcore.open_procs(1, launcher=launcher) as procs:
            assert await (await procs.spawn(Worker)).call_one(Worker.echo, 1) == 1
        assert not os.path.exists(f"/tmp/{os.getpid()}-{next(iter(hosts.values()))}")


async def test_a_login_that_fails_or_hangs_is_named():
    with network(0):
        for args, error, text in [
            ([], meshcore.MeshError, r"on 127.0.0.1 could not be started.*255.*refused"),
            (["-oProxyCommand=sleep 60"], meshcore.ConnectTimeout, r"127.0.0.1 within 3 s"),
        ]:
            launcher = SSH("127.0.0.1", args=["-F/dev/null", *args], timeout=3 if args else 60)
            with pytest.raises(error, match=text):
                await meshcore.open_procs(1, launcher=launcher).__aenter__()


async def test_a_jump_host_that_refuses_the_user_is_not_tried_again(tmp_path):
    proxy = f"sh -c 'echo >>{tmp_path}/attempts; echo Permission denied >&2'"
    launcher = SSH("127.0.0.1", args=["-F/dev/null", f"-oProxyCommand={proxy}"])
    with pytest.raises(meshcore.MeshError, match="Permission denied"):
        await meshcore.open_procs(1, launcher=launcher).__aenter__()
    assert (tmp_path / "attempts").read_text() == "\n"

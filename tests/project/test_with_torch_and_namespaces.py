import os
import subprocess
import sys
import textwrap

import pytest

import meshcore

pytestmark = pytest.mark.heavy


class Trainer(meshcore.Actor):
    def __init__(self):
        import torch

        torch.set_grad_enabled(False)
        torch.distributed.init_process_group("gloo", os.environ["MEET"], **self.place())

    def place(self):
        me = meshcore.current_actor()
        return {"rank": me.rank, "world_size": len(me.mesh)}

    @meshcore.endpoint
    def all_reduce(self, value):
        import torch

        if value is None:
            os._exit(1)
        torch.distributed.all_reduce(tensor := torch.tensor([value]))
        return tensor.item(), torch.is_grad_enabled()


@pytest.mark.anyio
@pytest.mark.timeout(180)
async def test_a_torch_process_group_is_made_again_by_a_mesh_restart():
    def env(placement):
        return {"MEET": f"tcp://{placement.rendezvous}", "GLOO_SOCKET_IFNAME": "lo"}

    policy, config = meshcore.Restart(scope="mesh"), meshcore.Config(grace=1)
    async with meshcore.open_procs(2, env=env, on_failure=policy, config=config) as procs:
        trainers = await procs.spawn(Trainer)
        assert list(await trainers.scatter(Trainer.all_reduce, [1, 2])) == [(3, False)] * 2
        with pytest.raises(meshcore.ActorDied):
            await trainers[1].call_one(Trainer.all_reduce, None)
        assert list(await trainers.scatter(Trainer.all_reduce, [3, 4])) == [(7, False)] * 2


TWO_MACHINES = """
    import subprocess, sys, time, trio, meshcore

    CONFIG = meshcore.Config(host_timeout=3)

    class Log(meshcore.Actor):
        @meshcore.endpoint
        async def echo(self, value):
            return value

        @meshcore.endpoint
        async def big(self):
            return bytes(30 << 20)

    async def be_busy():
        await trio.sleep(0.02)
        time.sleep(8)

    def sh(command):
        subprocess.run(command, shell=True, check=True)

    async def server():
        async with meshcore.open_node("10.213.0.2:7000", CONFIG) as node:
            async with meshcore.open_procs(2) as procs:
                await procs.options(name="log").spawn(Log)
                await trio.to_thread.run_sync(sys.stdin.read)

    async def client(far):
        sh(f"ip link add near type veth peer far netns {far.pid}")
        sh("ip addr add 10.213.0.1/30 dev near; ip link set near up")
        there = f"nsenter -t {far.pid} -n"
        sh(f"{there} sh -c 'ip addr add 10.213.0.2/30 dev far; ip link set far up'")
        print(file=far.stdin, flush=True)
        async with meshcore.open_node(config=CONFIG) as node:
            log = await node.lookup("10.213.0.2:7000", "log")
            print(list(await log.call("echo", 1)))
            async with trio.open_nursery() as nursery:  # G8: nobody can dial us, and we are busy
                nursery.start_soon(be_busy)
                assert len(await log[0].call_one("big")) == 30 << 20
            sh(f"{there} ip link set far down; (sleep 1.5; {there} ip link set far up) &")
            print(list(await log.call("echo", 2)))
            sh(f"{there} ip link set far down")
            print(*await log[0].try_call("echo", 3))

    if sys.argv[1:] == ["far"]:
        print(flush=True)
        sys.stdin.readline()
        trio.run(server)
    else:
        command = ["unshare", "-n", sys.executable, __file__, "far"]
        with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as far:
            far.stdout.readline()
            trio.run(client, far)
"""


def test_two_programs_on_two_network_namespaces(tmp_path):  # G2, G6
    (tmp_path / "two.py").write_text(textwrap.dedent(TWO_MACHINES))
    command = ["unshare", "-n", sys.executable, tmp_path / "two.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, across_an_outage, cut_off = done.stdout.splitlines()
    assert (first, across_an_outage) == ("[1, 1]", "[2, 2]")
    assert "was out of reach for 4.5 s" in cut_off

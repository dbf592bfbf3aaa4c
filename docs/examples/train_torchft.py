"""Train with torchft: one replica group loses its host, and the other never stops.

A pool's replicas are torchft's replica groups. The lost one starts again on a spare, and takes its
weights from the live one, with no checkpoint.

    pip install torchft "opentelemetry-sdk<1.46"
"""

import os
import signal
from datetime import timedelta

import trio

import meshcore
from meshcore.launch import Local, torch_env

STEPS, DOOMED_STEP = 40, 10


class Lighthouse(meshcore.Actor):
    def __init__(self) -> None:
        from torchft.coordination import LighthouseServer

        self.server = LighthouseServer("[::]:0", 1, join_timeout_ms=9000, heartbeat_timeout_ms=1000)

    @meshcore.endpoint
    def address(self) -> str:
        return self.server.address()


class Trainer(meshcore.Actor):
    def __init__(self, lighthouse: str) -> None:
        import torch
        import torchft

        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a remote launcher sets its own
        torch.distributed.init_process_group("gloo")  # within this replica group
        self.model = model = torch.nn.Linear(3, 1, bias=False)
        self.manager = torchft.Manager(
            torchft.ProcessGroupGloo(timedelta(seconds=20)),
            model.load_state_dict,
            model.state_dict,
            min_replica_size=1,
            lighthouse_addr=lighthouse,
            replica_id=f"replica_{meshcore.current_actor().replica}",
        )
        self.optimiser = torchft.Optimizer(self.manager, torch.optim.SGD(model.parameters(), 0.1))

    @meshcore.endpoint
    def train(self, kills: bool) -> tuple[int, list[float]]:
        """Until both groups have taken the last step. It counts those that it took alone."""
        import torch

        manager, alone, is_joint = self.manager, 0, False
        while not (is_joint and manager.current_step() >= STEPS):
            x, before = torch.randn(32, 3), manager.current_step()
            self.optimiser.zero_grad()
            (self.model(x)[:, 0] - x @ torch.tensor([2, -3, 0.5])).square().mean().backward()
            for parameter in self.model.parameters():
                manager.allreduce(parameter.grad).wait()
            self.optimiser.step()  # unless something has failed
            alone += manager.num_participants() == 1
            is_joint = manager.num_participants() == 2 and manager.current_step() > before
            if kills and manager.current_step() >= DOOMED_STEP:
                os.kill(os.getppid(), signal.SIGKILL)  # the template, which takes its host along
        return alone, self.model.weight[0].tolist()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.manager.shutdown()


async def main() -> None:
    async def keep_training(replica: int) -> None:
        kills = replica == 1
        while replica not in results:
            try:
                results[replica] = await groups[replica].call_one(Trainer.train, kills)
            except meshcore.ActorDied:  # the next call waits for the restart
                kills = False

    results: dict[int, tuple[int, list[float]]] = {}
    async with (
        meshcore.open_hosts(Local(3), spares=1, preload=["torch", "torch._dynamo"]) as hosts,
        meshcore.open_procs(1, launcher=hosts[0], name="lighthouse") as procs,
        meshcore.open_pool(2, launcher=hosts, env=torch_env(), name="train") as pool,
    ):
        lighthouse = await procs.spawn(Lighthouse)
        groups = await pool.spawn(Trainer, await lighthouse.call_one(Lighthouse.address))
        async with trio.open_nursery() as nursery:
            for replica in range(len(groups)):
                nursery.start_soon(keep_training, replica)
        print("on", ", ".join(host.name for host in hosts))
    print("steps that the first group took alone:", results[0][0])
    for _, weights in results.values():
        print("weights:", *weights)


if __name__ == "__main__":
    trio.run(main)

"""Train with torch's DistributedDataParallel, lose a rank, and finish from the last checkpoint.

A process group cannot take a rank back, so the whole mesh is restarted, with a new MASTER_PORT.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import trio

import meshcore
from meshcore.launch import torch_env

STEPS, SAVE_EVERY, DOOMED_STEP = 100, 10, 25


class Trainer(meshcore.Actor):
    def __init__(self, checkpoint: Path) -> None:
        import torch

        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a remote launcher sets its own
        torch.distributed.init_process_group("gloo")
        self.checkpoint, self.step = checkpoint, 0
        self.model = torch.nn.Linear(3, 1, bias=False)
        if checkpoint.exists():
            self.step, weights = torch.load(checkpoint)
            self.model.load_state_dict(weights)
        self.parallel = torch.nn.parallel.DistributedDataParallel(self.model)

    @meshcore.endpoint
    def train(self, kills: bool) -> list[float]:
        import torch

        rank = meshcore.current_actor().rank
        optimiser = torch.optim.SGD(self.model.parameters(), lr=0.05)
        print("starting at step", self.step)
        while self.step < STEPS:
            if kills and (rank, self.step) == (1, DOOMED_STEP):
                os.kill(os.getpid(), signal.SIGKILL)
            x = torch.randn(32, 3, generator=torch.manual_seed(1000 * rank + self.step))
            optimiser.zero_grad()
            (self.parallel(x)[:, 0] - x @ torch.tensor([2, -3, 0.5])).square().mean().backward()
            optimiser.step()
            self.step += 1
            if rank == 0 and self.step % SAVE_EVERY == 0:
                draft = self.checkpoint.with_suffix(".draft")
                torch.save((self.step, self.model.state_dict()), draft)
                draft.replace(self.checkpoint)
        return self.model.weight[0].tolist()


async def main(checkpoint: Path, kills: bool) -> None:
    restarted = trio.Event()
    policy = meshcore.Restart(scope="mesh", on_restart=lambda failure: restarted.set())
    async with meshcore.open_procs(2, env=torch_env(), on_failure=policy) as procs:
        trainers = await procs.spawn(Trainer, checkpoint)
        try:
            weights = await trainers.call(Trainer.train, kills)
        except meshcore.CallError:
            # Gloo's error in a survivor may come before the news of the death that caused it.
            with trio.fail_after(120):
                await restarted.wait()
            weights = await trainers.call(Trainer.train, False)
    print("weights:", *(f"{weight:.2f}" for weight in weights[0]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder, "checkpoint.pt"), "--no-kill" not in sys.argv)

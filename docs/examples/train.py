"""Train with torch's DistributedDataParallel, lose a whole host, and finish on a spare.

    python train.py                 this machine plays three hosts, of which one is killed
    python train.py --undisturbed   the same weights, with no loss
    python train.py --slurm 5 --checkpoint ~/run/checkpoint.pt

The checkpoint must be where every host can read it. A scheduler's notice saves one at once.
"""

import argparse
import hashlib
import os
import signal
import tempfile
import time
from pathlib import Path

import meshcore
from meshcore.launch import Local, Slurm, torch_env

SAVE_EVERY, DOOMED_STEP = 10, 25
PRELOAD = ["torch", "torch._dynamo"]  # optimisers import the second, which takes as long again


class Trainer(meshcore.Actor):
    def __init__(self, checkpoint: Path) -> None:
        import torch

        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a remote launcher sets its own
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        layers = torch.nn.Linear(16, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
        self.model = torch.nn.Sequential(*layers)
        self.optimiser = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.checkpoint, self.steps = checkpoint, 0
        if checkpoint.exists():
            self.steps, weights, moments = torch.load(checkpoint)
            self.model.load_state_dict(weights)
            self.optimiser.load_state_dict(moments)
        self.parallel = torch.nn.parallel.DistributedDataParallel(self.model)
        # DDP regroups its sums after its first pass. With that over, each step rounds alike.
        self.parallel(torch.zeros(1, 16)).sum().backward()

    @meshcore.endpoint
    def step(self) -> tuple[int, float]:
        """Its batch depends only on the step and the rank, so a step can be done again."""
        import torch

        seed = torch.Generator().manual_seed(1000 * self.steps + meshcore.current_actor().rank)
        x = torch.randn(64, 16, generator=seed)
        loss = (self.parallel(x)[:, 0] - x[:, :4].sum(1).sin()).square().mean()
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.steps += 1
        return self.steps, loss.item()

    @meshcore.endpoint
    def save(self) -> None:
        import torch

        state = self.steps, self.model.state_dict(), self.optimiser.state_dict()
        torch.save(state, draft := self.checkpoint.with_suffix(f".{os.getpid()}.draft"))
        draft.replace(self.checkpoint)  # so that there is always a whole one

    @meshcore.endpoint
    def fingerprint(self) -> str:
        weights = b"".join(each.detach().numpy().tobytes() for each in self.model.parameters())
        return hashlib.sha256(weights).hexdigest()[:16]

    @meshcore.endpoint
    def kill_host(self) -> None:
        os.kill(os.getppid(), signal.SIGKILL)  # the template, which takes its host along


def train(hosts: meshcore.blocking.HostMesh, checkpoint: Path, steps: int, kills: bool) -> None:
    notices: list[meshcore.Notice] = []
    policy = meshcore.Restart(on_error=True, hung_after=600)
    options = {"env": torch_env(), "on_failure": policy, "on_notice": notices.append}
    with meshcore.open_procs(2 * len(hosts), launcher=hosts, name="train", **options) as procs:
        trainers = procs.spawn(Trainer, checkpoint)
        step, failed_at = 0, None
        while step < steps:
            try:
                step, loss = trainers.call(Trainer.step)[0]
                if failed_at is not None:
                    print(f"at step {step} again {time.monotonic() - failed_at:.2f} s later")
                    failed_at = None
                if notices or step % SAVE_EVERY == 0 or step == steps:
                    notices.clear()
                    trainers[0].call(Trainer.save)
                    print(f"step {step}: loss {loss:.4f}, saved")
                if kills and step == DOOMED_STEP:
                    kills = False
                    trainers[0].call(Trainer.kill_host)
            except meshcore.CallError:  # the next call waits for the restart
                step, failed_at = 0, failed_at or time.monotonic()
        print("on", ", ".join(host.name for host in hosts))
        print("weights:", trainers[0].call_one(Trainer.fingerprint))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--slurm", type=int, metavar="NODES", help="one of them is the spare")
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--undisturbed", action="store_true")
    args = parser.parse_args()
    launcher = Slurm(args.slurm) if args.slurm else Local(3)
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        meshcore.open_hosts(launcher, spares=1, preload=PRELOAD) as hosts,
    ):
        checkpoint = (args.checkpoint or Path(folder, "checkpoint.pt")).absolute()
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        train(hosts, checkpoint, args.steps, kills=not args.undisturbed)

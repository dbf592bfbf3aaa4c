"""Teach a pretrained language model to add, by reinforcement learning with GRPO.

    python grpo.py                                  on this machine's cores
    python grpo.py --model distilbert/distilgpt2    any causal model, from the hub or a folder
    python grpo.py --slurm 2 --gpus 1 --trainers 8 --generators 8 --folder ~/runs/first

FSDP2 trainers and a pool of generators share one set of hosts. While the trainers take a step, the
generators sample the next batch, each with the newest weights that there are. Kill any worker, and
the job goes on. The folder must be where every host can read it. Give it again to resume.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, logging

import meshcore
from meshcore.launch import SSH, Local, Slurm, torch_env
from meshcore.weights import Weights, WeightsError, open_weights

GROUP, NEW_TOKENS, CLIP = 8, 4, 0.2
PRELOAD = ["torch._dynamo", "torch.distributed.checkpoint", "transformers.modeling_utils"]


def make_problem(rng: random.Random) -> tuple[str, int]:
    a, b = rng.randrange(10), rng.randrange(10)
    return f"Question: What is {a} plus {b}?\nAnswer:", a + b


def reward(completion: str, answer: int) -> float:
    """1 if its first number is the answer, and a little for any other."""
    numbers = re.findall("[0-9]+", completion)
    return 1.0 if numbers[:1] == [str(answer)] else 0.1 * bool(numbers)


@dataclass
class Sample:
    prompt: str
    completion: str
    reward: float
    advantage: float  # over the others of its group
    version: int  # of the weights that made it
    tokens: list[int]  # the prompt's, and then the completion's
    log_probs: list[float]  # of the completion's, under that version


def choose_device(args: argparse.Namespace) -> tuple[str, torch.dtype]:
    return ("cuda", torch.bfloat16) if args.gpus else ("cpu", torch.float32)


class Generator(meshcore.Actor):
    def __init__(self, args: argparse.Namespace, weights: Weights) -> None:
        self.device, dtype = choose_device(args)
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        config = AutoConfig.from_pretrained(args.model)  # its weights all come from the trainers
        self.model = AutoModelForCausalLM.from_config(config, dtype=dtype).to(self.device).eval()
        self.weights, self.version, self.attempt = weights.blocking, None, None
        print("generating in process", os.getpid())

    @meshcore.endpoint
    def sample(self, seed: int, attempt: int) -> list[Sample]:
        """A group of answers to one problem. A new attempt uses old versions' numbers again."""
        if (attempt, self.weights.latest()) != (self.attempt, self.version):
            self.attempt = None  # in case the pull fails half way
            self.version, self.attempt = self.weights.pull_into(self.model.state_dict()), attempt
        torch.manual_seed(seed)
        prompt, answer = make_problem(random.Random(seed))
        start, end = self.tokenizer.encode(prompt), self.tokenizer.eos_token_id
        inputs = torch.tensor([start] * GROUP, device=self.device)
        output = self.model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=NEW_TOKENS,
            do_sample=True,
            top_k=0,
            eos_token_id=end,
            pad_token_id=end,
            output_logits=True,
            return_dict_in_generate=True,
        )
        new = output.sequences[:, len(start) :]
        log_probs = torch.stack(output.logits, 1).log_softmax(-1).gather(-1, new[..., None])
        texts = self.tokenizer.batch_decode(new, skip_special_tokens=True)
        rewards = [reward(text, answer) for text in texts]
        spread, mean = torch.std_mean(torch.tensor(rewards))
        group = []
        for at, tokens in enumerate(new.tolist()):
            length = tokens.index(end) + 1 if end in tokens else len(tokens)
            score = rewards[at], float((rewards[at] - mean) / (spread + 1e-4))
            made = start + tokens[:length], log_probs[at, :length, 0].tolist()
            group.append(Sample(prompt, texts[at], *score, self.version, *made))
        return group


class Trainer(meshcore.Actor):
    def __init__(self, args: argparse.Namespace, weights: Weights) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # a remote launcher sets its own
        self.device, self.dtype = choose_device(args)
        torch.distributed.init_process_group("nccl" if args.gpus else "gloo")
        self.args, self.weights, self.rank = args, weights.blocking, meshcore.current_actor().rank
        logging.disable_progress_bar()
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        mesh = torch.distributed.init_device_mesh(self.device, (args.trainers,))
        policy = fsdp.MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32)
        blocks = self.model._no_split_modules  # how transformers names a model's layers
        layers = [each for each in self.model.modules() if type(each).__name__ in blocks]
        for module in [*layers, self.model]:
            fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), args.rate, fused=True)
        saved = [int(each.name) for each in args.folder.glob("checkpoints/[0-9]*")]
        self.steps = max(saved, default=0)
        if saved:
            state = self.state()
            checkpoint.load(state, checkpoint_id=args.folder / f"checkpoints/{self.steps}")
            set_state_dict(self.model, self.optimiser, **state)
        self.publish()
        print("training in process", os.getpid())

    def state(self) -> dict:
        model, optimiser = get_state_dict(self.model, self.optimiser)
        return {"model_state_dict": model, "optim_state_dict": optimiser}

    def publish(self) -> None:
        state = self.model.state_dict()
        self.weights.publish(state, version=self.steps, rank=self.rank, dtype=self.dtype)

    @meshcore.endpoint
    def progress(self) -> int:
        return self.steps

    @meshcore.endpoint
    def step(self, batch: list[Sample]) -> None:
        def padded(rows: list[list]) -> torch.Tensor:
            rows = [torch.tensor(row, device=self.device) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        mine = batch[self.rank :: self.args.trainers]
        gaps = [[0.0] * (len(it.tokens) - len(it.log_probs) - 1) for it in mine]
        tokens, advantage = (
            padded([it.tokens for it in mine]),
            padded([[it.advantage] for it in mine]),
        )
        before = padded([gap + it.log_probs for gap, it in zip(gaps, mine, strict=True)])
        mask = padded([gap + [1.0] * len(it.log_probs) for gap, it in zip(gaps, mine, strict=True)])
        logits = self.model(tokens[:, :-1], use_cache=False).logits.float()
        now = logits.log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        ratio = (now - before).exp()  # not 1, since the samples are of an earlier version
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        (-(gain * mask).sum(1) / mask.sum(1)).mean().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.steps += 1
        self.publish()

    @meshcore.endpoint
    def save(self) -> None:
        folder = self.args.folder / "checkpoints"
        checkpoint.save(self.state(), checkpoint_id=folder / "draft")
        if self.rank == 0:  # by a rename, so that there is always a whole one
            older = list(folder.glob("[0-9]*"))
            (folder / "draft").rename(folder / str(self.steps))
            for each in older:
                shutil.rmtree(each)


def train(args: argparse.Namespace, trainers, generators, attempt: int) -> None:
    """From the step that the trainers are at, which after a restart is their checkpoint's."""

    def ask(step: int) -> list:
        seeds = random.Random(f"{args.seed} {step}").sample(range(1 << 30), args.prompts)
        return [generators.start_one(Generator.sample, seed, attempt) for seed in seeds]

    first, replies = trainers.call(Trainer.progress)[0] + 1, []
    try:
        for step in range(first, args.steps + 1):
            replies = replies or ask(step)
            batch = [sample for reply in replies for sample in reply.result()]
            replies = ask(step + 1) if step < args.steps else []
            trainers.call(Trainer.step, batch)
            record(args.folder, step, batch)
            if step % args.save_every == 0 or step == args.steps:
                trainers.call(Trainer.save)
    finally:
        for reply in replies:
            reply.cancel()


def record(folder: Path, step: int, batch: list[Sample]) -> None:
    fields = "prompt", "completion", "reward", "version"
    rows = [{name: getattr(sample, name) for name in fields} for sample in batch]
    (folder / f"samples/{step}.json").write_text(json.dumps(rows, indent=1))
    mean = sum(sample.reward for sample in batch) / len(batch)
    versions = ",".join(map(str, sorted({sample.version for sample in batch})))
    print(f"step {step:3}  version {versions:7}  reward {mean:.2f}  {'#' * round(40 * mean)}")


def draw(folder: Path, steps: int) -> None:
    points = []
    for step in range(1, steps + 1):
        rows = json.loads((folder / f"samples/{step}.json").read_text())
        mean = sum(row["reward"] for row in rows) / len(rows)
        points.append(f"{40 + 540 * step / steps:.0f},{230 - 200 * mean:.0f}")
    (folder / "reward.svg").write_text(f"""\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 600 260" font-family="sans-serif">
<path d="M0 0H600V260H0z" fill="white"/><path d="M40 30V230H580" fill="none" stroke="gray"/>
<text x="40" y="18">mean reward</text><text x="24" y="35">1</text><text x="24" y="235">0</text>
<text x="580" y="250" text-anchor="end">step {steps}</text>
<polyline points="{" ".join(points)}" fill="none" stroke="steelblue" stroke-width="2"/></svg>
""")
    print("the curve is in", folder / "reward.svg")


def main(args: argparse.Namespace) -> None:
    launcher = SSH(args.ssh) if args.ssh else Local()
    if args.slurm:
        each = math.ceil(args.trainers / args.slurm) + math.ceil(args.generators / args.slurm)
        launcher = Slurm(args.slurm, gpus=math.ceil(each * args.gpus) or None)
    with (
        meshcore.open_hosts(launcher, preload=PRELOAD) as hosts,
        open_weights(publishers=args.trainers) as weights,
    ):
        cores = hosts[0].cpus * len(hosts) // (args.trainers + args.generators)
        env, ranks = {"OMP_NUM_THREADS": str(cores or 1)}, torch_env()
        shared = {"launcher": hosts, "gpus": args.gpus, "env": lambda it: ranks(it) | env}
        policy = meshcore.Restart(on_error=True, within=600)
        with (
            meshcore.open_procs(args.trainers, name="train", on_failure=policy, **shared) as procs,
            meshcore.open_pool(args.generators, name="generate", **shared) as pool,
        ):
            trainers = procs.spawn(Trainer, args, weights)
            generators = pool.spawn(Generator, args, weights).options(retries=3)
            for attempt in itertools.count():
                try:
                    train(args, trainers, generators, attempt)
                    break
                except (meshcore.CallError, WeightsError) as error:  # the next call waits for them
                    print("going back to the checkpoint:", error)
    draw(args.folder, args.steps)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, kind, default, text in [
        ("model", str, "HuggingFaceTB/SmolLM2-135M-Instruct", "its name or folder"),
        ("folder", Path, time.strftime("runs/%Y%m%d-%H%M%S"), "for all that the run makes"),
        ("seed", int, 0, "of the problems and the samples"),
        ("rate", float, 1e-5, "the learning rate"),
        ("steps", count, 30, "in all"),
        ("prompts", count, 4, f"in a step, each with {GROUP} samples"),
        ("save-every", count, 10, "steps between checkpoints"),
        ("trainers", count, 2, "processes"),
        ("generators", count, 2, "processes"),
        ("gpus", float, 0, "for each process"),
        ("slurm", count, None, "nodes to ask Slurm for"),
    ]:
        parser.add_argument(f"--{name}", type=kind, default=default, help=f"{text} ({default})")
    parser.add_argument("--ssh", nargs="+", metavar="HOST")
    args = parser.parse_args()
    if args.prompts * GROUP < args.trainers:
        parser.error(f"each prompt gives {GROUP} samples, and each trainer needs one")
    args.folder = args.folder.expanduser().absolute()
    note = args.folder / "model.txt"
    if note.exists() and (earlier := note.read_text().strip()) != args.model:
        parser.error(f"that folder has a run of --model {earlier}")
    AutoConfig.from_pretrained(args.model)  # which says here, once, if there is no such model
    (args.folder / "samples").mkdir(parents=True, exist_ok=True)
    note.write_text(args.model)
    main(args)

"""The launcher for Slurm."""

import contextlib
import os
import re
import signal
from collections.abc import AsyncIterator, Iterable, Sequence

import anyio

from meshcore import Config, MeshError, Node, UsageError
from meshcore._agent.output import describe_exit
from meshcore._base.loop import logger
from meshcore.launch._command import run_commands
from meshcore.launch._hostlist import expand_hostlist
from meshcore.launch._remote import PathLike, Remote, Shells, word, words
from meshcore.launch._scontrol import AllocatedNode, describe_nodes
from meshcore.launch._shells import Subprocess, ending, follow_lines

_GRANTED = "meshcore has job"
# The job lasts until its stdin ends, which it does however the owner ends (G1). If that is
# sudden, the agents get a moment to clean up first.
_HOLD = f'echo "{_GRANTED} $SLURM_JOB_ID"; read _ || sleep 1'
_STEP = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole", "--mpi=none"]
_STEP += ["--cpu-bind=none", "--export=ALL", "--job-name=meshcore"]
# srun takes these as options. They are meant for the job's own tasks, and would give an agent one
# task's share of its node, or change its streams. The key would go to the nodes in clear.
_NOT_FOR_THE_STEP = re.compile(
    r"MESHCORE_KEY$|S(LURM|RUN)_("
    r"(CPUS|GPUS|MEM|TRES|THREADS)_PER_|(CPU|GPU|MEM|TRES)_BIND|GPUS($|_HET|_PACK)|(STEP_)?GRES"
    r"|NTASKS|NPROCS|DIST|HINT|EXACT|EXCLUSIVE|OVERCOMMIT|HOSTFILE|ARBITRARY_NODELIST"
    r"|EXPORT_ENV|LABELIO|UNBUFFEREDIO|STD(IN|OUT|ERR)MODE)"
)


class Slurm(Remote):
    """Starts one agent on each node by `srun`: in the current allocation, or else in a new one.

    Each gets all that the job has on its node, whatever it has asked for each task.

    Args:
        nodes: How many. The default is all of the current allocation's, or else 1.
        partition: For a new allocation, as are `time` and `gpus`.
        time: In minutes, or as Slurm spells it.
        gpus: For each node: a number, or such as "a100:4".
        args: More arguments for `salloc`, and so also for a new allocation only.
        srun_args: More arguments for each `srun`.
        python: The interpreter on the nodes, which has meshcore. The default is this one's path.
        code: Folders to copy to the nodes, and put on their `sys.path`.
        timeout: For the agents to start (G5). Time in the queue does not count.
    """

    _has_a_queue = _passes_shared_key = True

    def __init__(
        self,
        nodes: int | None = None,
        *,
        partition: str | None = None,
        time: str | int | None = None,
        gpus: str | int | None = None,
        args: str | Sequence[str] = (),
        srun_args: str | Sequence[str] = (),
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 60,
    ) -> None:
        if nodes is None:
            nodes = _count_allocated_nodes()
        super().__init__(nodes, python, code, timeout)
        self._args, self._srun_args = words("args", args), words("srun_args", srun_args)
        self._request = [
            f"--{option}={value if type(value) is int else word(option, value)}"
            for option, value in {
                "partition": partition,
                "time": time,
                "gpus-per-node": gpus,
            }.items()
            if value is not None
        ]

    @contextlib.asynccontextmanager
    async def _start(self, node: Node, config: Config) -> AsyncIterator[Shells]:
        async with contextlib.AsyncExitStack() as stack:
            job = current_job() or await stack.enter_async_context(self._allocate())
            if len(nodes := await describe_nodes(job)) < self.hosts:
                raise UsageError(f"Slurm job {job} has {len(nodes)} node(s), not {self.hosts}")
            commands = {each.name: self._srun(job, each) for each in nodes[: self.hosts]}
            yield await stack.enter_async_context(run_commands(commands))

    def _srun(self, job: str, node: AllocatedNode) -> list[str]:
        unset = [f"--unset={name}" for name in os.environ if _NOT_FOR_THE_STEP.match(name)]
        step = [f"--jobid={job}", f"--nodelist={node.name}", *_STEP]
        if node.het_group is not None:
            step.append(f"--het-group={node.het_group}")
        # Or the controller would go by the job's request for each task, or for all of its nodes.
        if node.gres and not any(re.match("--gpus|-G|--tres-per", it) for it in self._srun_args):
            step.append(f"--gres={node.gres}")
        return ["env", *unset, "srun", *step, *self._srun_args, *self._agent]

    @contextlib.asynccontextmanager
    async def _allocate(self) -> AsyncIterator[str]:
        granted: list[str] = []

        def on_stdout(text: str) -> None:
            if text.startswith(_GRANTED):
                granted.append(text.split()[-1])
                scope.cancel()

        def on_stderr(text: str) -> None:
            (logger.warning if "queued" in text else logger.info)("%s", text)

        request = [f"--nodes={self.hosts}", "--job-name=meshcore", "--no-kill", *self._request]
        salloc = Subprocess(["salloc", *request, *self._args, "sh", "-c", _HOLD])
        async with ending([salloc]):
            try:
                with anyio.CancelScope() as scope:
                    code, tail = await follow_lines(salloc, on_stdout, on_stderr)
                    how = describe_exit(salloc, code, tail)
                    raise MeshError(f"Slurm gave no allocation: salloc {how}")
            finally:
                if not granted:
                    salloc.send_signal(signal.SIGTERM)  # which takes the request out of the queue
            yield granted[0]
            with anyio.move_on_after(1, shield=True):
                await salloc.send(b"\n")


def current_job() -> str | None:
    """Of a heterogeneous one, the first component, which is the only one that srun takes."""
    env = os.environ
    if env.get("SLURM_JOB_NODELIST") or env.get("SLURM_JOB_NODELIST_HET_GROUP_0"):
        return env.get("SLURM_JOB_ID_HET_GROUP_0") or env.get("SLURM_JOB_ID")
    return None


def _count_allocated_nodes() -> int:
    """Components of a heterogeneous job may share a node."""
    lists = (it for name, it in os.environ.items() if name.startswith("SLURM_JOB_NODELIST_HET_"))
    names = set(expand_hostlist(",".join(lists)))
    return len(names) or int(os.environ.get("SLURM_JOB_NUM_NODES", 1))

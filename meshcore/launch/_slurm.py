"""The launcher for Slurm."""

import contextlib
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Sequence

import anyio

from meshcore import MeshError, Node, UsageError
from meshcore._agent.output import LineReader, describe_exit, watch
from meshcore._base.loop import logger
from meshcore.launch._command import run_commands
from meshcore.launch._remote import PathLike, Remote, Shells, word, words
from meshcore.launch._shells import Subprocess, ending

_GRANTED = "meshcore has job"
# The job lasts until its stdin ends, which it does however the owner ends (G1). If that is
# sudden, the agents get a moment to clean up first.
_HOLD = f'echo "{_GRANTED} $SLURM_JOB_ID $SLURM_JOB_NODELIST"; read _ || sleep 1'
_SRUN = ["env", "-u", "MESHCORE_KEY", "srun"]  # it would send that to the nodes in clear
_STEP = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole", "--mpi=none"]


class Slurm(Remote):
    """Starts one agent on each node by `srun`: in the current allocation, or else in a new one.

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

    _has_a_queue = True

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
            nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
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

    @property
    def _env(self) -> dict[bytes, bytes]:
        return {name: value for name, value in os.environb.items() if name == b"MESHCORE_KEY"}

    @contextlib.asynccontextmanager
    async def _start(self, node: Node) -> AsyncIterator[Shells]:
        async with contextlib.AsyncExitStack() as stack:
            job, nodes = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_JOB_NODELIST")
            step = [*_STEP, "--cpu-bind=none", "--job-name=meshcore", *self._srun_args]
            if not (job and nodes):
                job, nodes = await stack.enter_async_context(self._allocate())
            names = (await scontrol("show", "hostnames", nodes)).split()
            if len(names) < self.hosts:
                raise UsageError(f"Slurm job {job} has {len(names)} node(s), not {self.hosts}")
            commands = {
                name: [*_SRUN, f"--jobid={job}", f"--nodelist={name}", *step, *self._agent]
                for name in names[: self.hosts]
            }
            yield await stack.enter_async_context(run_commands(commands))

    @contextlib.asynccontextmanager
    async def _allocate(self) -> AsyncIterator[tuple[str, str]]:
        granted: list[str] = []

        def on_stdout(text: str) -> None:
            if text.startswith(_GRANTED):
                granted.extend(text.split()[-2:])
                scope.cancel()

        def on_stderr(text: str) -> None:
            (logger.warning if "queued" in text else logger.info)("%s", text)

        request = [f"--nodes={self.hosts}", "--job-name=meshcore", "--no-kill", *self._request]
        salloc = Subprocess(["salloc", *request, *self._args, "sh", "-c", _HOLD])
        async with ending([salloc]):
            try:
                with anyio.CancelScope() as scope:
                    code, tail = await _follow(salloc, on_stdout, on_stderr)
                    raise MeshError(f"Slurm gave no allocation: salloc {describe_exit(code, tail)}")
            finally:
                if not granted:
                    salloc.send_signal(signal.SIGTERM)  # which takes the request out of the queue
            yield granted[0], granted[1]
            with anyio.move_on_after(1, shield=True):
                await salloc.send(b"\n")


async def scontrol(*args: str) -> str:
    lines: list[str] = []
    shell = Subprocess(["scontrol", *args])
    async with ending([shell]):
        code, tail = await _follow(shell, lines.append, lambda text: None)
    if code:
        raise MeshError(f"scontrol {' '.join(args)} {describe_exit(code, tail)}")
    return "\n".join(lines)


async def _follow(
    shell: Subprocess, on_stdout: Callable[[str], object], on_stderr: Callable[[str], object]
) -> tuple[int, str]:
    def each_line(take: Callable[[str], object]) -> Callable[[bytes], object]:
        return lambda lines: list(map(take, lines.decode(errors="replace").splitlines()))

    stderr = LineReader(shell.stderr, each_line(on_stderr))
    return await watch(shell, LineReader(shell.stdout, each_line(on_stdout)), stderr), stderr.tail

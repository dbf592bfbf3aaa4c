"""`meshcore doctor`."""

import importlib.metadata
import importlib.util
import os
import platform
import time
from collections.abc import Awaitable, Callable
from typing import Any

import click
import trio

import meshcore
from meshcore._base.errors import lone, summarize
from meshcore._base.release import RELEASE
from meshcore._base.system import resource
from meshcore._cli import surroundings
from meshcore._cli.jobs import printable
from meshcore._memory.probes import GpuProbe, Missing, describe_gpus, describe_ucx, turn_over_on_gpu
from meshcore.launch import Local

_SIZE, _PATIENCE = 4 << 20, 60
_FEW_DESCRIPTORS = 4096


@click.command()
def doctor() -> None:
    """Report what this machine has, and try each path with real processes.

    It exits with 1 if a path that is there does not work. One that is missing is no failure.
    """
    _say("versions", "", _versions())
    _say("descriptors", *_descriptors())
    checks = {
        "kernel": surroundings.kernel,
        "limits": surroundings.limits,
        "key": surroundings.key,
        "messages": _messages,
        "TCP": _tcp,
        "shared memory": _shared_memory,
        "UCX": _ucx,
        "CUDA": _cuda,
        "Slurm": surroundings.slurm,
        "SSH": surroundings.ssh,
        "Kubernetes": surroundings.kubernetes,
        "join": surroundings.join,
    }
    verdicts = [trio.run(_check, name, check) for name, check in checks.items()]
    raise SystemExit(int("FAILED" in verdicts))


def _say(name: str, verdict: str, text: str) -> None:
    click.echo(f"{name:<14} {verdict:<8} " + printable(text).replace("\n", "\n" + " " * 24))


async def _check(name: str, check: Callable[[], Awaitable[str]]) -> str:
    verdict, text = "FAILED", f"it had not finished after {_PATIENCE} s"
    try:
        with trio.move_on_after(_PATIENCE):
            verdict, text = "ok", await check()
    except Exception as raised:
        error = lone(raised)
        verdict, text = (
            ("missing", str(error)) if isinstance(error, Missing) else (verdict, summarize(error))
        )
    _say(name, verdict, text)
    return verdict


def _versions() -> str:
    found = [f"meshcore {RELEASE}", f"Python {platform.python_version()}"]
    for name in ("trio", "anyio", "numpy", "pyarrow", "torch", "ray"):
        found += [f"{name} {each.version}" for each in importlib.metadata.distributions(name=name)][
            :1
        ]
    return f"{', '.join(found)}\nLinux {platform.release()}"


def _descriptors() -> tuple[str, str]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    text = f"{soft} for an owner, and {hard} for its workers"
    if soft >= _FEW_DESCRIPTORS:
        return "ok", text
    return "low", f"{text}\nan owner needs one for each worker; `ulimit -n {hard}` raises that"


class _Probe(meshcore.Actor):
    """Native libraries are loaded in a worker, so that a crash is a finding like any other."""

    @meshcore.endpoint
    async def run(self, fn: Callable[..., Any], *args: object) -> Any:
        return fn(*args)


async def _round_trip(path: str | None, **options: Any) -> str:
    """Bytes go to the last worker, and come back reversed."""
    data = os.urandom(_SIZE if path else 16)
    async with meshcore.open_procs(2, **options) as procs:
        probe = (await procs.spawn(_Probe))[1]
        began = time.perf_counter()
        if await probe.call_one(_Probe.run, _reverse, data) != data[::-1]:
            raise meshcore.TransferError("the bytes that came back were wrong")
        took = f"there and back in {(time.perf_counter() - began) * 1e3:.1f} ms"
        moved = procs.node.statistics().bytes_by_path
    if path and moved[path] < 2 * _SIZE:
        raise meshcore.TransferError(
            f"large data falls back to the link, and is slower. {_WITHOUT_SHM * (path == 'shm')}"
        )
    return f"{_SIZE >> 20} MiB {took}" if path else f"a first call, {took}"


_WITHOUT_SHM = "This path needs memfd_create, and processes that can open each other's /proc/PID/fd"


def _reverse(data: bytes) -> bytes:
    return data[::-1]


async def _messages() -> str:
    return f"Unix sockets: {await _round_trip(None)}"


async def _tcp() -> str:
    return f"two hosts on loopback, encrypted: {await _round_trip('link', launcher=Local(2))}"


async def _shared_memory() -> str:
    free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    trip = await _round_trip("shm")
    return f"{trip}\nit is anonymous, so /dev/shm is no limit; {free:.1f} GiB of memory is free"


async def _ucx() -> str:
    async with meshcore.open_procs(1) as procs:
        found = await (await procs.spawn(_Probe)).call_one(_Probe.run, describe_ucx)
        trips = await procs.spawn(_Owner)
        return f"{await trips.call_one(_Owner.try_ucx)}\n{found}"


async def _cuda() -> str:
    async with meshcore.open_procs(2) as procs:
        owner, other = await procs[0].spawn(_Owner), await procs[1].spawn(_Probe)
        gpus = await other.call_one(_Probe.run, describe_gpus)
        lines = [
            f"{gpu}: {await owner.call_one(_Owner.try_gpu, at, other)}"
            for at, gpu in enumerate(gpus)
        ]
    if not any(map(importlib.util.find_spec, ("torch", "cupy"))):
        lines.append("GPU arrays need torch or CuPy, built for CUDA; neither is installed")
    return "\n".join(lines)


class _Owner(meshcore.Actor):
    @meshcore.endpoint
    async def try_ucx(self) -> str:
        async with meshcore.open_node(config=meshcore.Config(bulk="ucx")):
            return await _round_trip("ucx")

    @meshcore.endpoint
    async def try_gpu(self, ordinal: int, other: meshcore.ActorMesh[_Probe]) -> str:
        probe = GpuProbe(ordinal, data := os.urandom(_SIZE))
        await other.call_one(_Probe.run, turn_over_on_gpu, ordinal, probe.handle, _SIZE)
        if probe.take() != data[::-1]:
            raise meshcore.TransferError(f"the bytes that came back on GPU {ordinal} were wrong")
        return f"another process read and wrote {_SIZE >> 20} MiB by CUDA IPC"

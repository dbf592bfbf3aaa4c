"""What a worker's interpreter must have from its start, to be like its owner's."""

import os
import sys
from collections.abc import Mapping

import msgspec

from meshcore._base import cgroups

THREADS = "OMP_NUM_THREADS"  # torch, MKL, OpenBLAS, BLIS and Arrow all fall back on it
SHARE = "MESHCORE_CORES"  # what `THREADS` was set to, if that was not the user's doing


class Script(msgspec.Struct, frozen=True):
    """The owner's main module and interpreter. Paths are bytes, since they need not be UTF-8."""

    token: str = ""
    file: bytes | None = None
    package: str | None = None
    is_guarded: bool = False  # by `if __name__ == "__main__"`, so that it is safe to import
    flags: list[str] = []
    path: list[bytes] = []


def search_path() -> list[str]:
    return [str(entry) for entry in sys.path if isinstance(entry, str)]


def interpreter_flags() -> list[str]:
    """The options that would start another interpreter like this one."""
    flags = ["-O"] * sys.flags.optimize + ["-b"] * sys.flags.bytes_warning
    flags += ["-B"] * sys.flags.dont_write_bytecode
    flags += ["-u"] * getattr(sys.__stdout__, "write_through", False)
    flags += [f"-W{option}" for option in sys.warnoptions]
    flags += [f"-X{key}" if it is True else f"-X{key}={it}" for key, it in sys._xoptions.items()]
    return flags


def thread_limits(env: Mapping[str, str], workers: int) -> dict[str, str]:
    """Variables that share this host's cores among that many workers, unless the user has."""
    env = {**os.environ, **env}
    given = env.get(THREADS, "").strip()
    if given and given != env.get(SHARE):
        return {}
    cores = int(given) if given else cgroups.cores()  # a worker shares out its own
    if workers == 1 and (given or cores == len(os.sched_getaffinity(0))):
        return {}
    return dict.fromkeys((THREADS, SHARE), str(max(1, cores // workers)))

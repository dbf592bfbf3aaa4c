"""Finding UCX and the devices for it, and loading it with the settings that it needs here."""

import contextlib
import functools
import glob
import importlib.util
import os
import pathlib
import re
from typing import Any

from meshcore._base.environment import overriding
from meshcore._base.errors import UsageError
from meshcore._native import ffi

# Each gives way to the same variable in the environment.
_SETTINGS = {
    "UCX_ERROR_SIGNALS": "",  # or it takes over SIGSEGV and the like
    "UCX_DEBUG_SIGNO": "0",  # and SIGHUP
    "UCX_TCP_CONN_NB": "y",  # or making an endpoint can block for minutes
    "UCX_TCP_TX_SEG_SIZE": "256K",
    "UCX_TCP_RX_SEG_SIZE": "256K",
    "UCX_MODULES": "^cuda,gda",  # loading either starts CUDA, which a fork cannot then use
    "UCX_CUDA_IPC_CACHE": "n",  # or a peer keeps GPU memory mapped after it has been freed (G11)
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # not every version has all of these
}
# Endpoints that report errors leave out UCX's queues in shared memory, and rightly: a writer that
# is killed or stopped can jam one for everybody. So they are only for whoever has ruled out TCP.
_WITHOUT_TCP = {"UCX_POSIX_ERROR_HANDLING": "y", "UCX_SYSV_ERROR_HANDLING": "y"}
# These outrank the environment: with no network device, UCX has no listener, and nothing leaves.
_WITHIN_A_HOST = {"UCX_NET_DEVICES": "", "UCX_TLS": "all", **_WITHOUT_TCP}
# Memory events patch mmap and brk. Only RDMA needs them, to keep its registrations cached.
_WITHOUT_RDMA = {"UCX_MEM_EVENTS": "n", "UCX_MEMTYPE_CACHE": "n"}


_CARDS = "/sys/class/infiniband"
_SYSTEMS = "libucp.so.0"


def rdma_cards() -> list[str]:
    return [os.path.basename(path) for path in glob.glob(f"{_CARDS}/*")]


def rdma_ports() -> list[str]:
    """Those that are up, as UCX names them."""
    ports = []
    for state in sorted(pathlib.Path(_CARDS).glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().strip().endswith(": ACTIVE"):
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return ports


def settings(devices: str | None) -> contextlib.AbstractContextManager[None]:
    """By the environment, since `ucp_config_modify` has other keys in each version."""
    forced = _WITHIN_A_HOST if devices is None else {}
    wanted = {**_SETTINGS, "UCX_NET_DEVICES": devices or ""}
    if not rdma_cards():
        wanted |= _WITHOUT_RDMA
    elif "UCX_NET_DEVICES" not in os.environ:  # this build may lack the cards that we have named
        wanted["UCX_WARN_INVALID_CONFIG"] = "n"
    transports = os.environ.get("UCX_TLS", "all")
    if bool({"tcp", "all"} & {*transports.lstrip("^").split(",")}) == transports.startswith("^"):
        wanted |= _WITHOUT_TCP
    return overriding({name: it for name, it in wanted.items() if name not in os.environ} | forced)


def _candidates() -> list[str]:
    if chosen := os.environ.get("MESHCORE_UCX_LIBRARY", "").strip():
        return [chosen]
    wheel = importlib.util.find_spec("libucx")
    if wheel is None or wheel.origin is None:
        return [_SYSTEMS]
    wheels = os.path.join(os.path.dirname(wheel.origin), "lib", _SYSTEMS)
    return [_SYSTEMS, wheels] if rdma_ports() else [wheels]  # the wheel has no RDMA


@functools.cache
def load() -> Any:
    for path in _candidates():
        try:
            library = ffi.dlopen(path)
            library.ucp_tag_send_nbx  # noqa: B018 - it is missing from a library of any other kind
        except (OSError, ffi.error) as error:
            failure = error
        else:
            return library
    raise UsageError(
        f'Config(bulk="ucx") needs UCX, and {path} cannot be loaded. Install meshcore-actors '
        "with its [ucx] extra, or your system's UCX, or set MESHCORE_UCX_LIBRARY to the path "
        "of a libucp.so.0"
    ) from failure


@functools.cache
def load_cuda_module() -> None:
    """UCX loads its modules only once. One that is loaded later serves the contexts made later."""
    maps = os.fsdecode(pathlib.Path("/proc/self/maps").read_bytes())
    for folder in re.findall(r" (/.*)/libuct\.so[.\d]*$", maps, re.MULTILINE)[:1]:
        with contextlib.suppress(OSError):  # this build has no CUDA, or this machine no driver
            # Lazily, as UCX would: an older driver lacks some of the functions that it names.
            ffi.dlopen(f"{folder}/ucx/libuct_cuda.so.0", os.RTLD_LAZY | os.RTLD_NODELETE)

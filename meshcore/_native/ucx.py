"""Finding UCX, and its worker as a Python object. Nothing here waits."""

import contextlib
import functools
import glob
import importlib.util
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from meshcore._base.errors import TransferError, UsageError
from meshcore._native import ffi, libc

# Each gives way to the same variable in the environment.
_SETTINGS = {
    "UCX_ERROR_SIGNALS": "",  # or it takes over SIGSEGV and the like
    "UCX_DEBUG_SIGNO": "0",  # and SIGHUP
    "UCX_TCP_CONN_NB": "y",  # or making an endpoint can block for minutes
    "UCX_TCP_TX_SEG_SIZE": "256K",
    "UCX_TCP_RX_SEG_SIZE": "256K",
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # not every version has all of these
}
# Endpoints that report errors leave out UCX's queues in shared memory, and rightly: a writer that
# is killed or stopped can jam one for everybody. So they are only for whoever has ruled out TCP.
_WITHOUT_TCP = {"UCX_POSIX_ERROR_HANDLING": "y", "UCX_SYSV_ERROR_HANDLING": "y"}
# These outrank the environment: with no network device, UCX has no listener, and nothing leaves.
_WITHIN_A_HOST = {"UCX_NET_DEVICES": "", "UCX_TLS": "all", **_WITHOUT_TCP}
# Memory events patch mmap and brk. Only RDMA needs them, to keep its registrations cached.
_WITHOUT_RDMA = {"UCX_MEM_EVENTS": "n", "UCX_MEMTYPE_CACHE": "n"}


def rdma_cards() -> list[str]:
    return [os.path.basename(path) for path in glob.glob("/sys/class/infiniband/*")]


@contextlib.contextmanager
def _settings(devices: str | None) -> Iterator[None]:
    """By the environment, since `ucp_config_modify` has other keys in each version."""
    forced = _WITHIN_A_HOST if devices is None else {}
    wanted = {**_SETTINGS, "UCX_NET_DEVICES": devices or ""}
    if not rdma_cards():
        wanted |= _WITHOUT_RDMA
    transports = os.environ.get("UCX_TLS", "all")
    if bool({"tcp", "all"} & {*transports.lstrip("^").split(",")}) == transports.startswith("^"):
        wanted |= _WITHOUT_TCP
    added = {name: value for name, value in wanted.items() if name not in os.environ} | forced
    hidden = {name: os.environ[name] for name in forced if name in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
        os.environ.update(hidden)


@functools.cache
def _load() -> Any:
    wheel = importlib.util.find_spec("libucx")
    path = os.environ.get("MESHCORE_UCX_LIBRARY", "").strip() or (
        os.path.join(os.path.dirname(wheel.origin), "lib/libucp.so.0")
        if wheel and wheel.origin
        else "libucp.so.0"
    )
    try:
        library = ffi.dlopen(path)
        library.ucp_tag_send_nbx  # noqa: B018 - it is missing from a library of any other kind
    except (OSError, ffi.error) as error:
        raise UsageError(
            f'Config(bulk="ucx") needs UCX, and {path} cannot be loaded. Install meshcore-actors '
            "with its [ucx] extra, or your system's UCX, or set MESHCORE_UCX_LIBRARY to the path "
            "of a libucp.so.0"
        ) from error
    return library


class Worker:
    """A context and its one worker, for one thread. A *request* is `None` if it ended at once.

    Failures raise `TransferError`, with the function's name and UCX's status (G9).
    """

    def __init__(self, devices: str | None) -> None:
        """`devices` are the network devices that it may use and listen on, if any."""
        with _settings(devices), contextlib.ExitStack() as stack:
            ucp = self._ucp = _load()
            major, minor, release = (ffi.new("unsigned *") for _ in range(3))
            ucp.ucp_get_version(major, minor, release)
            self.version = f"{major[0]}.{minor[0]}"

            features = ucp.UCP_FEATURE_TAG | ucp.UCP_FEATURE_WAKEUP
            params = ffi.new("ucp_params_t *", [ucp.UCP_PARAM_FIELD_FEATURES, features])
            version = ucp.UCP_API_MAJOR, minor[0]
            context = self._get("ucp_context_h", "ucp_init_version", *version, params, ffi.NULL)
            stack.callback(ucp.ucp_cleanup, context)
            self._context = context
            attributes = ffi.new("ucp_context_attr_t *", [ucp.UCP_ATTR_FIELD_MEMORY_TYPES])
            self._check("ucp_context_query", ucp.ucp_context_query(context, attributes))
            self.takes_gpu_memory = bool(attributes.memory_types >> ucp.UCS_MEMORY_TYPE_CUDA & 1)

            mode = [ucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE, ucp.UCS_THREAD_MODE_SINGLE]
            params = ffi.new("ucp_worker_params_t *", mode)
            self._worker = self._get("ucp_worker_h", "ucp_worker_create", context, params)
            stack.callback(ucp.ucp_worker_destroy, self._worker)
            self.fd: int = self._get("int", "ucp_worker_get_efd", self._worker)
            address = ffi.new("ucp_address_t **")
            size = self._get("size_t", "ucp_worker_get_address", self._worker, address)
            self.address = bytes(ffi.buffer(ffi.cast("char *", address[0]), size))
            ucp.ucp_worker_release_address(self._worker, address[0])
            self.close = stack.pop_all().close

        self.progress: Callable[[], int] = functools.partial(ucp.ucp_worker_progress, self._worker)
        self.failures: list[tuple[Any, str]] = []  # endpoints that `progress` found to be broken
        self._on_error = ffi.callback(
            "void(void *, ucp_ep_h, ucs_status_t)",
            lambda _, endpoint, status: self.failures.append((endpoint, self._phrase(status))),
        )

    def transports(self) -> list[str]:
        text = ffi.new("char[65536]")
        if (stream := libc.fmemopen(text, len(text) - 1, b"w")) == ffi.NULL:
            raise MemoryError
        self._ucp.ucp_context_print_info(self._context, stream)
        libc.fclose(stream)
        return sorted(set(re.findall(r"resource .* (\w+)/", ffi.string(text).decode())))

    def arm(self) -> bool:
        """Whether `fd` will say when there is more to do. If not, there is some now."""
        status = self._ucp.ucp_worker_arm(self._worker)
        if status == self._ucp.UCS_ERR_BUSY:
            return False
        self._check("ucp_worker_arm", status)
        return True

    def signal(self) -> None:
        self._check("ucp_worker_signal", self._ucp.ucp_worker_signal(self._worker))

    def connect(self, address: bytes) -> Any:
        ucp, buffer = self._ucp, ffi.from_buffer(address)
        fields = (
            ucp.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
            | ucp.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
            | ucp.UCP_EP_PARAM_FIELD_ERR_HANDLER
        )
        remote, handler = ffi.cast("ucp_address_t *", buffer), [self._on_error, ffi.NULL]
        params = ffi.new(
            "ucp_ep_params_t *", [fields, remote, ucp.UCP_ERR_HANDLING_MODE_PEER, handler]
        )
        return self._get("ucp_ep_h", "ucp_ep_create", self._worker, params)

    def disconnect(self, endpoint: Any) -> Any:
        """Close by force, which ends its requests and tells the other end nothing."""
        force = [self._ucp.UCP_OP_ATTR_FIELD_FLAGS, self._ucp.UCP_EP_CLOSE_FLAG_FORCE]
        return self._post("ucp_ep_close_nbx", endpoint, ffi.new("ucp_request_param_t *", force))

    def send(self, endpoint: Any, address: int, size: int, on_gpu: bool, tag: int) -> Any:
        buffer, where = ffi.cast("void *", address), self._memory(on_gpu)
        return self._post("ucp_tag_send_nbx", endpoint, buffer, size, tag, where)

    def receive(self, address: int, size: int, on_gpu: bool, tag: int) -> Any:
        buffer, where = ffi.cast("void *", address), self._memory(on_gpu)
        return self._post("ucp_tag_recv_nbx", self._worker, buffer, size, tag, 2**64 - 1, where)

    def outcome(self, request: Any) -> str | None:
        """`None` while it runs. Then it is freed, and this is "" or what went wrong."""
        status = self._ucp.ucp_request_check_status(request)
        if status == self._ucp.UCS_INPROGRESS:
            return None
        self.free(request)
        return "" if status == self._ucp.UCS_OK else self._phrase(status)

    def cancel(self, request: Any) -> None:
        """This has an effect only on a receive that no send has matched."""
        self._ucp.ucp_request_cancel(self._worker, request)

    def free(self, request: Any) -> None:
        self._ucp.ucp_request_free(request)

    def _memory(self, on_gpu: bool) -> Any:
        ucp = self._ucp
        param = ffi.new("ucp_request_param_t *", [ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE])
        param.memory_type = ucp.UCS_MEMORY_TYPE_CUDA if on_gpu else ucp.UCS_MEMORY_TYPE_HOST
        return param

    def _post(self, function: str, *args: object) -> Any:
        request = getattr(self._ucp, function)(*args)
        status = int(ffi.cast("intptr_t", request))  # a small negative pointer is a status
        if self._ucp.UCS_ERR_LAST <= status <= 0:
            self._check(function, status)
            return None
        return request

    def _get(self, ctype: str, function: str, *args: object) -> Any:
        """Call a function whose last parameter is its result."""
        result = ffi.new(f"{ctype} *")
        self._check(function, getattr(self._ucp, function)(*args, result))
        return result[0]

    def _check(self, function: str, status: int) -> None:
        if status != self._ucp.UCS_OK:
            raise TransferError(f"{function} gave {self._phrase(status)}")

    def _phrase(self, status: int) -> str:
        return f"UCX status {status} ({ffi.string(self._ucp.ucs_status_string(status)).decode()})"

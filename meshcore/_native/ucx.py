"""UCX's worker as a Python object. Nothing here waits."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

from meshcore._base.errors import TransferError
from meshcore._native import cuda, ffi, libc
from meshcore._native.ucx_library import load, load_cuda_module, settings


def _capture_guard(uses_cuda: bool) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """UCX's own calls of CUDA must not spoil a graph that another thread is capturing."""
    with contextlib.suppress(TransferError):
        if uses_cuda and cuda.devices():
            return cuda.RelaxedCapture
    return contextlib.nullcontext


def _printed(print_info: Callable[[Any, Any], None], handle: Any) -> str:
    text = ffi.new("char[65536]")
    if (stream := libc.fmemopen(text, len(text) - 1, b"w")) == ffi.NULL:
        raise MemoryError
    print_info(handle, stream)
    libc.fclose(stream)
    return str(ffi.string(text).decode())


class Worker:
    """A context and its one worker, for one thread. A *request* is `None` if it ended at once.

    Failures raise `TransferError`, with the function's name and UCX's status (G9).
    """

    def __init__(self, devices: str | None, *, with_cuda: bool) -> None:
        """`devices` are the network devices that it may use and listen on, if any."""
        may_add_cuda = with_cuda and "UCX_MODULES" not in os.environ
        self._guard = _capture_guard(with_cuda)
        with settings(devices), contextlib.ExitStack() as stack:
            ucp = self._ucp = load()
            if may_add_cuda:
                load_cuda_module()
            major, minor, release = (ffi.new("unsigned *") for _ in range(3))
            ucp.ucp_get_version(major, minor, release)
            self.version = f"{major[0]}.{minor[0]}"

            features = ucp.UCP_FEATURE_TAG | ucp.UCP_FEATURE_WAKEUP
            features |= 0 if devices is None else ucp.UCP_FEATURE_RMA
            params = ffi.new("ucp_params_t *", [ucp.UCP_PARAM_FIELD_FEATURES, features])
            version = ucp.UCP_API_MAJOR, minor[0]
            context = self._get("ucp_context_h", "ucp_init_version", *version, params, ffi.NULL)
            stack.callback(ucp.ucp_cleanup, context)
            self._context = context
            self._registered: list[Any] = []
            stack.callback(self._unregister_all)
            attributes = ffi.new("ucp_context_attr_t *", [ucp.UCP_ATTR_FIELD_MEMORY_TYPES])
            self._check("ucp_context_query", ucp.ucp_context_query(context, attributes))
            self.takes_gpu_memory = bool(attributes.memory_types >> ucp.UCS_MEMORY_TYPE_CUDA & 1)
            self._guard = _capture_guard(self.takes_gpu_memory)

            mode = [ucp.UCP_WORKER_PARAM_FIELD_THREAD_MODE, ucp.UCS_THREAD_MODE_SINGLE]
            params = ffi.new("ucp_worker_params_t *", mode)
            self._worker = self._get("ucp_worker_h", "ucp_worker_create", context, params)
            stack.callback(ucp.ucp_worker_destroy, self._worker)
            self.fd: int = self._get("int", "ucp_worker_get_efd", self._worker)
            address = ffi.new("ucp_address_t **")
            size = self._get("size_t", "ucp_worker_get_address", self._worker, address)
            self.address = bytes(ffi.buffer(ffi.cast("char *", address[0]), size))
            ucp.ucp_worker_release_address(self._worker, address[0])
            self._cleanup = stack.pop_all()

        self.failures: list[tuple[Any, str]] = []  # endpoints that `progress` found to be broken
        self._on_error = ffi.callback(
            "void(void *, ucp_ep_h, ucs_status_t)",
            lambda _, endpoint, status: self.failures.append((endpoint, self._phrase(status))),
        )

    def close(self) -> None:
        with self._guard():
            self._cleanup.close()

    def progress(self) -> bool:
        with self._guard():
            return bool(self._ucp.ucp_worker_progress(self._worker))

    def transports(self) -> list[str]:
        text = _printed(self._ucp.ucp_context_print_info, self._context)
        return sorted(set(re.findall(r"resource .* (\w+)/", text)))

    def message_transport(self, endpoint: Any) -> str | None:
        """That of its lane for active messages, by which UCX emulates what no lane can do."""
        text = _printed(self._ucp.ucp_ep_print_info, endpoint)
        found = re.search(r"lane\[\d+\]: +\d+:(\w+)/.* am\b", text)
        return found[1] if found else None

    def arm(self) -> bool:
        """Whether `fd` will say when there is more to do. If not, there is some now."""
        with self._guard():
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

    def register(
        self, address: int, size: int, *, on_gpu: bool, writable: bool
    ) -> tuple[bytes, Callable[[], None]]:
        """The key by which a peer can reach that memory, and what withdraws it."""
        ucp = self._ucp
        fields = (
            ucp.UCP_MEM_MAP_PARAM_FIELD_ADDRESS
            | ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH
            | ucp.UCP_MEM_MAP_PARAM_FIELD_PROT
            | ucp.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE
        )
        rights = ucp.UCP_MEM_MAP_PROT_LOCAL_READ | ucp.UCP_MEM_MAP_PROT_REMOTE_READ
        if writable:
            rights |= ucp.UCP_MEM_MAP_PROT_LOCAL_WRITE | ucp.UCP_MEM_MAP_PROT_REMOTE_WRITE
        where = [fields, ffi.cast("void *", address), size, 0, rights, self._memory_type(on_gpu)]
        params = ffi.new("ucp_mem_map_params_t *", where)
        memory = self._get("ucp_mem_h", "ucp_mem_map", self._context, params)
        self._registered.append(memory)
        buffer = ffi.new("void **")
        length = self._get("size_t", "ucp_rkey_pack", self._context, memory, buffer)
        key = bytes(ffi.buffer(ffi.cast("char *", buffer[0]), length))
        ucp.ucp_rkey_buffer_release(buffer[0])
        return key, functools.partial(self._unregister, memory)

    def access(
        self,
        function: str,
        endpoint: Any,
        address: int,
        size: int,
        on_gpu: bool,
        remote: int,
        key: bytes,
    ) -> tuple[Any, Any]:
        """A get or a put: its request, and an rkey to destroy once that has ended."""
        rkey = self._get("ucp_rkey_h", "ucp_ep_rkey_unpack", endpoint, key)
        buffer, where, request = ffi.cast("void *", address), self._memory(on_gpu), None
        try:
            request = self._post(function, endpoint, buffer, size, remote, rkey, where)
        finally:
            if request is None:
                self.destroy_rkey(rkey)
        return request, None if request is None else rkey

    def destroy_rkey(self, rkey: Any) -> None:
        if rkey is not None:
            self._ucp.ucp_rkey_destroy(rkey)

    def flush(self, endpoint: Any) -> Any:
        return self._post("ucp_ep_flush_nbx", endpoint, ffi.new("ucp_request_param_t *"))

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
        param.memory_type = self._memory_type(on_gpu)
        return param

    def _memory_type(self, on_gpu: bool) -> Any:
        return self._ucp.UCS_MEMORY_TYPE_CUDA if on_gpu else self._ucp.UCS_MEMORY_TYPE_HOST

    def _unregister(self, memory: Any) -> None:
        if memory in self._registered:
            self._registered.remove(memory)
            with self._guard():
                self._ucp.ucp_mem_unmap(self._context, memory)

    def _unregister_all(self) -> None:
        for memory in list(self._registered):
            self._unregister(memory)

    def _post(self, function: str, *args: object) -> Any:
        with self._guard():
            request = getattr(self._ucp, function)(*args)
        status = int(ffi.cast("intptr_t", request))  # a small negative pointer is a status
        if self._ucp.UCS_ERR_LAST <= status <= 0:
            self._check(function, status)
            return None
        return request

    def _get(self, ctype: str, function: str, *args: object) -> Any:
        """Call a function whose last parameter is its result."""
        result = ffi.new(f"{ctype} *")
        with self._guard():
            self._check(function, getattr(self._ucp, function)(*args, result))
        return result[0]

    def _check(self, function: str, status: int) -> None:
        if status != self._ucp.UCS_OK:
            raise TransferError(f"{function} gave {self._phrase(status)}")

    def _phrase(self, status: int) -> str:
        return f"UCX status {status} ({ffi.string(self._ucp.ucs_status_string(status)).decode()})"

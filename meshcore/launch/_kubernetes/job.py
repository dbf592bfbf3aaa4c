"""The life of one Job, which ends with its block however that does (G1)."""

import contextlib
import math
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

import anyio

from meshcore import Config, ConnectTimeout, MeshError
from meshcore._base.deadline import Deadline
from meshcore._base.loop import logger
from meshcore._transport.interfaces import own_addresses
from meshcore.launch._kubernetes.api import Api, ApiError, open_api
from meshcore.launch._kubernetes.cleanup import deleting_if_killed
from meshcore.launch._kubernetes.manifests import JOB_LABEL, Json, make_job, make_secret
from meshcore.launch._kubernetes.pods import Pods
from meshcore.launch._remote import Shells
from meshcore.launch._shells import Shell, first_error_only, relaying, shielded_tasks
from meshcore.launch._survey import accept_forever, listening_on

_LEEWAY = 30  # for the owner to lift the Job's own deadline, once its pods have started
_CREATING, _DELETING = 2.0, 10.0


@contextlib.asynccontextmanager
async def open_job(
    size: int,
    namespace: str | None,
    make_pod: Callable[[str, Sequence[str]], Json],
    timeout: float | None,
    config: Config,
) -> AsyncIterator[Shells]:
    """`make_pod` takes the Job's name, and the addresses that its pods are to try."""

    async def restart(index: int) -> Shell:
        deadline = Deadline.after(timeout)
        with _within(deadline, api):
            # Its node may be in no state to say that it has ended.
            await api.delete("pods", pods.in_use[index], gracePeriodSeconds=0)
        return (await pods.take([index], deadline))[0]

    name, key = f"meshcore-{os.urandom(5).hex()}", os.urandom(32).hex()
    deadline, ips = Deadline.after(timeout), own_addresses(config.interface)
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(open_api(namespace))
        with _within(deadline, api):
            await api.log_in()
            await api.check_rights()
        await stack.enter_async_context(deleting_if_killed(api.namespace, name))
        watch = await stack.enter_async_context(shielded_tasks())
        stack.push_async_callback(lambda: _delete(api, name, pods))
        add = await stack.enter_async_context(relaying())
        listeners = stack.enter_context(listening_on(ips))
        addresses = [str(listener.address) for listener in listeners]
        pods = Pods(name, key, ", ".join(addresses), add)
        watch(api.watch, "jobs", {"fieldSelector": f"metadata.name={name}"}, pods.on_job)
        watch(api.watch, "pods", {"labelSelector": f"{JOB_LABEL}={name}"}, pods.on_pod)
        watch(api.watch, "events", {"fieldSelector": "type=Warning"}, pods.on_event)
        stack.enter_context(first_error_only())
        greeting = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(greeting.cancel_scope.cancel)
        for listener in listeners:
            greeting.start_soon(accept_forever, listener, greeting, pods.greet)

        # If the owner's whole machine goes, this is what ends a Job whose pods cannot start.
        limit = math.ceil(timeout) + _LEEWAY if timeout is not None and timeout < 1 << 30 else None
        job = make_job(name, size, make_pod(name, addresses), limit)
        with _within(deadline, api):
            # A request that was cancelled could still make it, after we had deleted it.
            with anyio.move_on_after(_CREATING, shield=True) as first:
                await api.create("jobs", job)
            if first.cancelled_caught:
                await api.create("jobs", job)
            await api.create("secrets", make_secret(await pods.wait_until_made(), key))
        shells = await pods.take(range(size), deadline)
        with _within(Deadline.after(_LEEWAY), api):
            await api.patch("jobs", name, {"spec": {"activeDeadlineSeconds": None}})
        yield Shells(
            [f"{name}-{index}" for index in range(size)], shells, restart, have_successors=True
        )


async def _delete(api: Api, name: str, pods: Pods) -> None:
    """Deleting in the foreground keeps the Job until its pods have gone."""
    with anyio.move_on_after(_DELETING, shield=True):
        try:
            with _within(Deadline.after(_DELETING / 2), api):
                await api.delete("jobs", name, propagationPolicy="Foreground")
        except MeshError as error:
            logger.warning("cannot delete the Job %s, which ends when its pods do: %s", name, error)
        else:
            await pods.wait_until_deleted()


@contextlib.contextmanager
def _within(deadline: Deadline, api: Api) -> Iterator[None]:
    try:
        with anyio.CancelScope(deadline=deadline.at) as scope:
            yield
    except ApiError as error:
        raise MeshError(str(error)) from error.__cause__
    if scope.cancelled_caught:
        why = f": {api.trouble}" if api.trouble else ""
        raise ConnectTimeout(f"Kubernetes had not done as asked within {deadline.timeout:g} s{why}")

"""A Job's pods as their owner knows them: from the API server, and from those that connect.

The Job's controller keeps one pod at each index. A pod serves as a host once, and is then spent.
"""

import contextlib
import math
from collections.abc import Callable, Collection

import anyio
import attrs

from meshcore import ConnectTimeout, MeshError
from meshcore._base.deadline import Deadline
from meshcore._base.loop import Notifier, logger
from meshcore.abc import Connection
from meshcore.launch._kubernetes.manifests import Json
from meshcore.launch._kubernetes.status import PodStatus, Stage, read_job_failure, read_status
from meshcore.launch._kubernetes.tunnel import Kind, Tunnel
from meshcore.launch._shells import Relay, Relayed

_GREETING = 30.0
_QUIET_WAIT = 3.0  # a reason that lasts no longer is not worth a warning
_SLOW_START = 15.0
_LAST_FRAMES = 0.5


@attrs.define(eq=False)
class _Pod:
    name: str
    status: PodStatus | None = None
    warning: str = ""  # its last such event
    shell: Relayed | None = None
    is_connected: bool = False
    is_spent: bool = False

    @property
    def has_ended(self) -> bool:
        return self.status is not None and self.status.stage is Stage.ENDED


class Pods:
    def __init__(self, job: str, key: str, addresses: str, add: Callable[[Relay], Relayed]) -> None:
        """`addresses` says where they are to connect, and `add` gives a relay its shell."""
        self.job: Json | None = None  # as the API server has it
        self.in_use: dict[int, str] = {}
        self._name = job
        self._key = key
        self._addresses = addresses
        self._add = add
        self._pods: dict[str, _Pod] = {}
        self._end = ""  # of the Job
        self._warning = ""  # the Job's last such event, which is how a quota shows
        self._changed = Notifier()

    # What the watches say

    def on_job(self, name: str, job: Json | None) -> None:
        self.job, self._end = job, self._end or (read_job_failure(job) if job else "was deleted")
        self._changed.notify()

    def on_pod(self, name: str, item: Json | None) -> None:
        pod = self._pod(name)
        if item is not None:
            before, pod.status = pod.status, read_status(item)
            is_news = pod.status.disruption and not (before and before.disruption)
            if is_news and pod.is_spent and pod.shell and not pod.shell.killed.is_set():
                logger.warning("pod %s is ending: %s", name, pod.status.disruption)
        elif pod.status is not None and not pod.has_ended:
            why = pod.status.disruption or "it was deleted"
            pod.status = attrs.evolve(pod.status, stage=Stage.ENDED, words="", disruption=why)
        self._changed.notify()

    def on_event(self, name: str, event: Json | None) -> None:
        if event and (about := event["involvedObject"].get("name", "")).startswith(self._name):
            words = f"{event.get('reason')}: {event.get('message')}"
            if about == self._name:
                self._warning = words
            else:
                self._pod(about).warning = words
            self._changed.notify()

    # Waiting

    async def wait_until_made(self) -> Json:
        while self.job is None:
            self._check_job()
            await self._changed.wait()
        return self.job

    async def wait_until_deleted(self) -> None:
        while self.job is not None:
            await self._changed.wait()

    async def take(self, indexes: Collection[int], deadline: Deadline) -> list[Relayed]:
        """Once each has a pod that is ready. Meanwhile it logs what holds them up (G5)."""
        began, told = anyio.current_time(), set[str]()
        while len(ready := self._find_ready(indexes)) < len(indexes):
            late = [index for index in indexes if index not in ready]
            delays = self._explain(late, anyio.current_time() - began)
            if anyio.current_time() >= deadline.at:
                raise ConnectTimeout(
                    f"{len(late)} pod(s) of the Job {self._name} did not start within "
                    f"{deadline.timeout:g} s: {'; '.join(self._explain(late, math.inf).values())}"
                )
            for reason in delays.keys() - told:
                logger.warning("waiting for the Job %s: %s", self._name, delays[reason])
            told.update(delays)
            looks = (began + _QUIET_WAIT, began + _SLOW_START, deadline.at)
            soonest = min((it for it in looks if it > anyio.current_time()), default=-math.inf)
            with anyio.CancelScope(deadline=soonest):
                await self._changed.wait()
        for index, pod in ready.items():
            pod.is_spent, self.in_use[index] = True, pod.name
        return [shell for index in indexes if (shell := ready[index].shell)]

    def _find_ready(self, indexes: Collection[int]) -> dict[int, _Pod]:
        return {
            index: pod
            for index, pod in self._newest().items()
            if index in indexes and pod.is_connected and not pod.has_ended
        }

    def _newest(self) -> dict[int, _Pod]:
        """Of those that could still be used."""
        known = [(pod.status, pod) for pod in self._pods.values() if pod.status]
        known.sort(key=lambda each: each[0].created)
        return {it.index: pod for it, pod in known if not (pod.is_spent or it.disruption)}

    def _explain(self, late: Collection[int], waited: float) -> dict[str, str]:
        """An example of each reason that is worth telling by now. It raises if there is no hope."""
        newest, reasons = self._newest(), dict[str, str]()
        for index in late:
            pod = newest.get(index)
            words, due = self._explain_pod(pod) if pod else self._explain_absence(index)
            if waited >= due:
                example = f"pod {pod.name if pod else index}: {words}"
                reasons.setdefault(words.partition(":")[0], example)
        self._check_job()
        return reasons

    def _check_job(self) -> None:
        if self._end:
            raise MeshError(f"the Job {self._name} {self._end}")

    def _explain_pod(self, pod: _Pod) -> tuple[str, float]:
        """And after how long a wait that is worth telling."""
        status = pod.status
        assert status is not None
        advice = f"it has not connected to us at {self._addresses}, as pods must be able to"
        has_given_up = status.words.startswith("Completed")
        # Others have run, so this one's node is at fault, and there will be another.
        if status.stage is Stage.ENDED and self.in_use and not has_given_up:
            return status.words, 0
        if status.stage in (Stage.ENDED, Stage.HOPELESS):
            words = status.words + f": {advice}" * has_given_up
            host = f"{self._name}-{status.index}"
            raise MeshError(f"the agent on {host} could not be started: pod {pod.name}: {words}")
        if status.stage is Stage.RUNNING:
            return f"Running: {advice}", _SLOW_START
        if status.stage is Stage.BLOCKED:
            return status.words, _QUIET_WAIT
        return pod.warning or status.words, _SLOW_START

    def _explain_absence(self, index: int) -> tuple[str, float]:
        if self._warning:
            return self._warning, _QUIET_WAIT
        if self.job and self.job["spec"].get("suspend"):
            return "the Job is suspended, as by a queue", _QUIET_WAIT
        statuses = (pod.status for pod in self._pods.values() if pod.status)
        last = [it.disruption for it in statuses if it.index == index and it.disruption][-1:]
        return " after ".join(["the Job's controller has yet to make it", *last]), _SLOW_START

    # Those that connect

    async def greet(self, connection: Connection) -> None:
        async def relay(shell: Relayed) -> None:
            with contextlib.closing(tunnel):
                await self._relay(pod, tunnel, shell)
                with contextlib.suppress(OSError):
                    await tunnel.receive()  # a close from this end would say that the Job is over

        tunnel = Tunnel(connection)
        with contextlib.ExitStack() as stack:
            stack.callback(tunnel.close)
            with contextlib.suppress(OSError, MeshError), anyio.move_on_after(_GREETING):
                await tunnel.prove(self._key, is_pod=False)
                _, name = await tunnel.receive()
                if (pod := self._pod(name.decode())).shell is None:
                    pod.shell, pod.is_connected = self._add(relay), True
                    stack.pop_all()
                    self._changed.notify()

    async def _relay(self, pod: _Pod, tunnel: Tunnel, shell: Relayed) -> None:
        """Once its agent has registered, losing the tunnel ends nothing (G8)."""

        async def give_input() -> None:
            with contextlib.suppress(OSError):
                while data := await shell.stdin.receive():
                    await tunnel.send(Kind.STDIN, data)
                await tunnel.send(Kind.STDIN)

        async def tell_when_registered() -> None:
            await shell.registered.wait()
            with contextlib.suppress(OSError):
                await tunnel.send(Kind.REGISTERED)

        async def follow_status() -> None:
            while not pod.has_ended:
                await self._changed.wait()
            group.cancel_scope.deadline = anyio.current_time() + _LAST_FRAMES * pod.is_connected

        async with anyio.create_task_group() as group:
            for task in (give_input, tell_when_registered, follow_status):
                group.start_soon(task)
            try:
                while (frame := await tunnel.receive())[0] != Kind.EXIT:
                    shell.on_output(*frame)
                shell.on_exit(int(frame[1]))
            except OSError:
                pod.is_connected = False
                with anyio.move_on_after(None if shell.registered.is_set() else _SLOW_START):
                    await shell.killed.wait()  # meanwhile its status may say why
                shell.verdict = f"has lost the connection from pod {pod.name}"
            group.cancel_scope.cancel()
        if pod.status and pod.has_ended:
            why = "; ".join(filter(None, (pod.status.disruption, pod.status.words)))
            shell.verdict = f"has ended with pod {pod.name}: {why}"
        pod.is_connected = False
        shell.on_exit(255)

    def _pod(self, name: str) -> _Pod:
        return self._pods.setdefault(name, _Pod(name))

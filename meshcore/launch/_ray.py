"""The launcher for a Ray cluster."""

import contextlib
import functools
import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

import anyio

from meshcore import Config, MeshError, Node, UsageError
from meshcore._actors.node import core_of
from meshcore._base.errors import InvalidType, summarize
from meshcore._base.loop import logger
from meshcore.launch._remote import PathLike, Remote, Shells
from meshcore.launch._shells import Relayed, Shell, relaying

_QUIET_WAIT = 3.0


class Ray(Remote):
    """Starts each agent in one bundle of a placement group, on the Ray that `ray.init` has joined.

    Args:
        hosts: How many bundles. Ray spreads them over its nodes as far as it can.
        resources: What each has, such as `{"CPU": 8, "GPU": 2}`. The default is one CPU.
        python: The interpreter on the nodes, which has meshcore. The default is Ray's own.
        code: Folders to copy to the nodes, and put on their `sys.path`.
        timeout: For the agents to start (G5). Waiting for resources does not count.
    """

    _has_a_queue = True

    def __init__(
        self,
        hosts: int = 1,
        resources: Mapping[str, float] | None = None,
        *,
        python: PathLike | None = None,
        code: Iterable[PathLike] = (),
        timeout: float | None = 60,
    ) -> None:
        super().__init__(hosts, python, code, timeout)
        if not isinstance(resources, Mapping | None):
            raise InvalidType(f'resources must be such as {{"CPU": 1}}, not {resources!r:.80}')
        self._resources = dict(resources or {"CPU": 1})

    @contextlib.asynccontextmanager
    async def _start(self, node: Node, config: Config) -> AsyncIterator[Shells]:
        async def start(bundle: int) -> Shell:
            """If its node has died, Ray puts the bundle on another."""
            if bundle in actors:
                ray.kill(actors[bundle])
            actors[bundle] = self._make_actor(ray, group, bundle)
            return add(functools.partial(_relay, node, actors[bundle]))

        ray: Any = sys.modules.get("ray")
        actors: dict[int, Any] = {}
        if ray is None or not ray.is_initialized():
            raise UsageError("call ray.init() before opening processes with the Ray launcher")
        try:
            group = ray.util.placement_group([self._resources] * self.hosts, "SPREAD")
        except (ValueError, TypeError) as error:
            raise UsageError(f"Ray refuses resources={self._resources}: {error}") from error
        try:
            await self._wait_for_resources(node, group.ready())
            async with relaying() as add:
                names = [f"Ray bundle {at}" for at in range(self.hosts)]
                yield Shells(names, [await start(at) for at in range(self.hosts)], start)
        finally:
            with anyio.move_on_after(10, shield=True):  # this kills the actors too
                copier = core_of(node).bulk_transport.resources.copier
                await copier.run_blocking(lambda: ray.util.remove_placement_group(group))

    async def _wait_for_resources(self, node: Node, ready: Any) -> None:
        try:
            with anyio.move_on_after(_QUIET_WAIT):
                await _get(node, ready)
                return
            logger.warning("waiting for Ray to have %d of %s", self.hosts, self._resources)
            await _get(node, ready)
        except Exception as error:
            raise MeshError(f"Ray made no placement group: {summarize(error)}") from error

    def _make_actor(self, ray: Any, group: Any, bundle: int) -> Any:
        others = dict(self._resources)
        place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, bundle)
        options = {
            "num_cpus": others.pop("CPU", 0),
            "num_gpus": others.pop("GPU", 0),
            "memory": others.pop("memory", None),
            "resources": others,
        }
        actor = ray.remote(scheduling_strategy=place, max_concurrency=2, **options)(_define_actor())
        return actor.remote(self._python, self._agent[1:])


def _define_actor() -> type:
    """It is local, so that it travels by value: Ray's own Python may not have meshcore."""

    class MeshcoreAgent:
        def __init__(self, python: str | None, args: list[str]) -> None:
            import selectors
            import subprocess
            import sys

            pipes: Any = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            popen: Any = subprocess.Popen
            # Ray kills an actor's children and its group, and the agent needs time to clean up.
            command = [
                "sh",
                "-c",
                'trap : TERM USR1 USR2; "$@"; exit',
                "sh",
                python or sys.executable,
                *args,
            ]
            self.process = popen(command, start_new_session=True, **pipes)
            self.selector = selectors.DefaultSelector()
            self.selector.register(self.process.stdout, selectors.EVENT_READ, 1)
            self.selector.register(self.process.stderr, selectors.EVENT_READ, 2)

        def write(self, data: bytes) -> None:
            self.process.stdin.write(data)
            self.process.stdin.flush() if data else self.process.stdin.close()

        def read(self) -> tuple[int, Any]:
            """A descriptor and some of its output, or 0 and the exit code."""
            import os

            while self.selector.get_map():
                for key, _ in self.selector.select():
                    if data := os.read(key.fd, 1 << 16):
                        return key.data, data
                    self.selector.unregister(key.fd)
            return 0, self.process.wait()

    return MeshcoreAgent


async def _relay(node: Node, actor: Any, shell: Relayed) -> None:
    async def write() -> None:
        with contextlib.suppress(Exception):  # reading tells why
            while True:
                await _get(node, actor.write.remote(await shell.stdin.receive()))

    async with anyio.create_task_group() as group:
        group.start_soon(write)
        try:
            while (event := await _get(node, actor.read.remote()))[0]:
                shell.on_output(*event)
            shell.on_exit(event[1])
        except Exception as error:
            shell.on_loss(f"Ray: {summarize(error)}")
        group.cancel_scope.cancel()


async def _get(node: Node, reference: Any) -> Any:
    done, future = anyio.Event(), reference.future()
    threads = core_of(node).plan.platform.threads
    future.add_done_callback(lambda _: threads.call_soon(done.set))
    await done.wait()
    return future.result()

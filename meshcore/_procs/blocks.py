"""The life of a block that has hosts: its node, its launcher and its agents (G1)."""

import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import anyio
import attrs
import msgspec

from meshcore._actors.core import NodeCore, enter_node
from meshcore._actors.model.context import node_var
from meshcore._actors.node import Node, check_node, core_of, node_of, open_node
from meshcore._actors.policies import Policy, check_callback, check_policy
from meshcore._actors.portals.tokens import EnclosingLoop
from meshcore._base.blocking import LoopToken, loop_of
from meshcore._base.config import Config, check_same_links, config_or
from meshcore._base.errors import InvalidType, Undeliverable, lone
from meshcore._base.owner_scope import OwnerScope
from meshcore._procs.agents import Agents
from meshcore._procs.console import open_console
from meshcore._procs.launcher import Local
from meshcore._procs.placement import Env, encode_variables
from meshcore.abc import Hosts, Launcher

MAX_PER_HOST = 1024


class Plan(msgspec.Struct, frozen=True):
    """The arguments that `open_procs` and `open_pool` have in common."""

    launcher: Launcher
    env: Env
    on_failure: Policy
    on_undeliverable: Callable[[Undeliverable], object] | None
    config: Config | None
    node: Node | None

    @classmethod
    def check(
        cls,
        launcher: Launcher | None,
        env: Env,
        on_failure: Policy,
        on_undeliverable: Callable[[Undeliverable], object] | None,
        config: Config | None,
        node: object,
    ) -> "Plan":
        launcher = Local() if launcher is None else launcher
        if not isinstance(launcher, Launcher):
            raise InvalidType(
                f"launcher must be one such as meshcore.launch.Local(), not {launcher!r}"
            )
        if env is not None and not callable(env):
            encode_variables(env)
        check_policy(on_failure)
        check_callback("on_undeliverable", on_undeliverable)
        config_or(config, Config())
        return cls(launcher, env, on_failure, on_undeliverable, config, check_node(node))

    @property
    def loop(self) -> LoopToken:
        if self.node is not None:
            return loop_of(self.node)
        return EnclosingLoop(lambda: _default_node(self.config))


class Running(msgspec.Struct, frozen=True):
    """A block whose agents are up."""

    node: NodeCore
    config: Config
    agents: Agents
    block: OwnerScope[Any]


# It serves the block, and returns when no worker is left.
Supervise: TypeAlias = Callable[[Running], Awaitable[None]]


@contextlib.asynccontextmanager
async def open_block(plan: Plan, size: int, supervise: Supervise) -> AsyncIterator[Any]:
    """`size` is how many ranks the hosts have among them."""
    given = plan.node
    async with contextlib.nullcontext(given) if given else _default_node(plan.config) as node:
        core = core_of(node)
        core.runtime.guard.check_usable()
        config = plan.config or core.plan.config
        check_same_links(config, core.plan.config)
        grace, tracer = min(config.grace, core.plan.grace_limit), core.tracing.tracer
        trace = config.trace or (tracer.path if tracer else None)
        config = attrs.evolve(config, grace=grace, trace=trace)
        core.bulk_transport.enable(config.bulk)
        block: OwnerScope[Any] = OwnerScope()
        service = functools.partial(_serve, plan.launcher, size, config, core, block, supervise)
        async with enter_node(core), block.open(service) as value:
            yield value


@contextlib.asynccontextmanager
async def _default_node(config: Config | None) -> AsyncIterator[Node]:
    enclosing: NodeCore | None = node_var.get()
    # A context can outlive its block, or be carried to another loop or into a fork.
    if enclosing is not None and enclosing.runtime.guard.is_on_its_loop():
        yield node_of(enclosing)
    else:
        async with open_node(config=config) as node:
            yield node


async def _serve(
    launcher: Launcher,
    size: int,
    config: Config,
    node: NodeCore,
    block: OwnerScope[Any],
    supervise: Supervise,
) -> None:
    open_console(node)
    # Getting the hosts is given up if the block is. Once they are in use, that sees to the end.
    with node.tracing.trace(config.trace, "owner", None), block.gently():
        async with launcher.open(node_of(node), config) as hosts:
            with anyio.CancelScope(shield=True):
                async with anyio.create_task_group() as group:
                    count = launcher.hosts
                    agents = Agents(node.remoting, hosts, count, size, config, group, block.fail)
                    await _run_on(hosts, Running(node, config, agents, block), supervise)
                    group.cancel_scope.cancel()


async def _run_on(hosts: Hosts, running: Running, supervise: Supervise) -> None:
    node, agents, block = running.node, running.agents, running.block
    try:
        with block.gently():
            if hosts.address is not None:
                node.listen_for_hosts(hosts.address)
            await agents.start()
        if not block.is_aborted:
            status_table = node.runtime.server.status_table
            with contextlib.closing(status_table.add_leader(agents.leader.ref.id)):
                await supervise(running)
    except Exception as error:
        block.fail(lone(error))
    await agents.end()
    with block.gently():
        await agents.wait_printed()

"""A node's report on itself, for `meshcore ps` and `meshcore why`.

- It changes nothing, and copies each table before it walks it, so another thread may write it while
  the loop is blocked.
- It is written in steps, between which the node goes on, so that a large one stalls nothing.
"""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from meshcore._actors.diagnostics.activities import Describer, frames_of, is_a_public_call
from meshcore._actors.diagnostics.tasks import Tasks, TaskView
from meshcore._actors.endpoints import IN_ACTOR
from meshcore._actors.handles.runtime import Runtime
from meshcore._actors.model.context import actor_var, node_var
from meshcore._actors.running.cell import ActorCell
from meshcore._actors.running.node_service import NameRegistry
from meshcore._actors.server.calls import ServerCall
from meshcore._agent.introspection.debug_server import Steps
from meshcore._agent.introspection.reports import (
    Activity,
    ActorReport,
    ProcessReport,
    ProcessState,
)
from meshcore._agent.introspection.stacks import places_of
from meshcore._base.address import NodeRef

_Origin = tuple[str, int]  # of a request: its sender's node, and its number there


class Inspector:
    def __init__(self, runtime: Runtime, registry: NameRegistry) -> None:
        self.siblings: list[NodeRef] = []
        self._runtime = runtime
        self._registry = registry
        self._tasks = Tasks()
        self._loop_thread = threading.get_ident()

    def inspect(self, is_blocked: bool, with_stacks: bool) -> Steps:
        runtime, describer = self._runtime, Describer(self._loop_thread)
        program = ActorReport(0, 0, "the program", "the program", "handling", is_system=True)
        actors: dict[ActorCell | None, ActorReport] = {None: program}
        running: list[tuple[ActorCell, list[ServerCall]]] = []
        for cell in list(runtime.server.recipients.values()):
            if isinstance(cell, ActorCell):
                actors[cell] = _describe_actor(cell)
                running.append((cell, list(cell.handlers.running)))
            yield None
        for found in self._activities(running, self._tasks if with_stacks else (), describer):
            if found and found[0] in actors:
                actors[found[0]].activities.append(found[1])
            yield None
        if not program.activities and runtime.guard.loop.portal is not None:
            main = frames_of(threading.main_thread().ident)
            program.activities.append(Activity(stack=describer.stack_at(places_of(main))))
        unanswered: Counter[tuple[str, int]] = Counter()
        for association, pending in list(runtime.client.pending.items()):
            for subcall in list(pending.values()):
                if subcall.call.method != IN_ACTOR:
                    unanswered[association.ref.id, subcall.route.spec.id] += 1
                yield None
        for call in list(runtime.client.responses.group_calls.values()):
            for each in call.outstanding(call.together.copy()):
                if each.association is not None:
                    unanswered[each.association.ref.id, call.routes.spec.id] += 1
                yield None
        yield ProcessReport(
            runtime.remoting.ref,
            ProcessState.BUSY if is_blocked else ProcessState.RUNNING,
            actors=list(actors.values()),
            names=self._registry.names,
            unanswered=[(node, actor, count) for (node, actor), count in unanswered.items()],
            queues=[it for each in list(runtime.client.balancers.values()) for it in each.queues()],
            leaders=runtime.server.status_table.leaders(),
            siblings=self.siblings,
        )

    def _activities(
        self,
        running: list[tuple[ActorCell, list[ServerCall]]],
        tasks: Iterable[TaskView],
        describer: Describer,
    ) -> Iterator[tuple[ActorCell | None, Activity] | None]:
        """One for each running handler with its tasks, and one for each other user's task."""
        by_request: dict[_Origin | None, list[TaskView]] = {}
        for task in tasks:
            by_request.setdefault(_origin_of_task(task), []).append(task)
            describer.add(task)
            yield None
        for task in itertools.chain(*by_request.values()):
            describer.link(task)
            yield None

        for cell, calls in running:
            for call in calls:
                activity = describer.describe(by_request.pop(_origin(call), []))
                activity.request = _origin(call)
                activity.is_serial = cell.handlers.is_serial(call)
                if call.request.method != IN_ACTOR:
                    activity.handler = call.request.method
                    activity.age = time.monotonic() - call.began
                yield cell, activity
        for task in itertools.chain(*by_request.values()):
            if describer.waits_for_children(task):
                continue
            actor, activity = task.context.get(actor_var), describer.describe([task])
            is_users_task = activity.stack or (activity.waits and is_a_public_call(task))
            chain = task, *describer.waiters_of(task)
            is_ours = actor or any(self._concerns_us(each, activity) for each in chain)
            is_wanted = is_users_task and is_ours
            yield ((actor.cell if actor else None), activity) if is_wanted else None

    def _concerns_us(self, task: TaskView, activity: Activity) -> bool:
        """A server's other tasks have nothing to do with this node."""
        node = task.context.get(node_var)
        return node.runtime is self._runtime if node else bool(activity.waits or task.is_running)


def _origin(call: ServerCall) -> _Origin:
    return call.association.ref.id, call.request.id


def _origin_of_task(task: TaskView) -> _Origin | None:
    actor = task.context.get(actor_var)
    if actor is None or actor.peer is None or actor.request is None:
        return None
    return actor.peer.ref.id, actor.request.id


def _describe_actor(cell: ActorCell) -> ActorReport:
    spec, handlers = cell.spec, cell.handlers
    if cell.exit_reason is not None:
        state = "stopping"
    elif cell.state.is_starting:
        state = "starting"
    else:
        state = "handling" if handlers.running else "idle"
    label, is_system = cell.identity.name, spec.supervisor is None
    return ActorReport(spec.id, cell.rank, spec.full_name, label, state, is_system, handlers.depth)

"""Where each read and write goes among an actor's tasks.

Suppose that every task took one tick. Each gets the first tick that its inputs and its actor allow.
In a tick come the reads of buffered channels, the task, the writes of buffered channels, and last,
by their numbers, both ends of each channel of capacity 0 that the tick's tasks feed.

That is one order for the steps of all actors, in which each step can be taken when its turn comes.
The first step not yet taken can therefore always be, so there is no deadlock. The same holds for
run after run, since a buffered write waits only for a read of an earlier run.
"""

from meshcore.graph._model import CALLER, Model, Step, Verb


def place(model: Model) -> dict[int, list[Step]]:
    """The steps of each party. The caller writes first, and reads last."""
    ticks: list[int] = []
    latest = dict.fromkeys(model.names, 0)
    for task in model.tasks:
        before = [ticks[edge.source] for edge in task.inputs if edge.writer != CALLER]
        latest[task.party] = max([latest[task.party], *before]) + 1
        ticks.append(latest[task.party])

    timed: list[tuple[tuple[int, int, int], int, Step]] = [
        ((ticks[task.id], 1, 0), task.party, (Verb.COMPUTE, task)) for task in model.tasks
    ]
    for edge in model.edges:
        if edge.writer == edge.reader:
            continue
        written = 0 if edge.writer == CALLER else ticks[edge.source]
        read = len(ticks) + 1 if edge.reader == CALLER else ticks[edge.target]
        times = [(written, 2), (read, 0)] if edge.capacity else [(written, 3)] * 2
        timed.append(((*times[0], edge.id), edge.writer, (Verb.WRITE, edge)))
        timed.append(((*times[1], edge.id), edge.reader, (Verb.READ, edge)))

    steps: dict[int, list[Step]] = {party: [] for party in model.names}
    for _, party, step in sorted(timed, key=lambda entry: entry[0]):
        steps[party].append(step)
    return steps

"""What must be true of every run."""

import collections
import itertools

import meshcore
from fuzz.programs import OWNER, Quit


def check(plan, history):
    if not plan.is_deadly:
        assert not history.failures, f"G8: a live process was declared dead: {history.failures}"
        ended = history.ended_by
        assert isinstance(ended, Quit | TimeoutError | None), f"G2: the block raised {ended!r}"
    for message in history.messages.values():
        _check_outcomes(plan, history, message)
    _check_order(history)
    assert not history.corrupted, f"G11: the data of {history.corrupted} changed after it was sent"
    for timeout, took in history.lookups:
        assert abs(took - timeout) < 1e-6, f"G5: a timeout of {timeout} took {took}"
    # Each task that sends may overfill a window by one, having waited at another.
    most = plan.config.window + 3
    assert history.longest_queue <= most, f"G7: one sender had {history.longest_queue} queued"


def _check_outcomes(plan, history, message):
    starts = collections.Counter(rank for rank, _, _ in message.starts)
    returns = collections.Counter(each.rank for _, each in message.returns)
    assert {*starts, *returns} <= {*message.ranks}, f"G2: it went astray: {message}"
    assert max(starts.values(), default=0) <= 1, f"G2: handled twice: {message}"
    assert max(returns.values(), default=0) <= 1, f"G2: returned twice: {message}"
    for to, undeliverable in message.returns:
        assert to == message.sender, f"G4: returned to {to}: {message}"
        assert undeliverable.maybe_ran or undeliverable.rank not in starts, f"G2: it ran: {message}"

    for rank, outcome in message.outcomes.items():
        if isinstance(outcome, meshcore.ActorDied):
            assert "did not run" not in str(outcome) or rank not in starts, f"G2: it ran: {message}"
        else:
            assert outcome == (message.id, rank), f"G2: the wrong answer: {message}"

    if history.ended_by is None:
        died = [each for each in message.outcomes.values() if isinstance(each, Exception)]
        assert plan.is_deadly or not (returns or died), (
            f"G2: lost between live processes: {message}"
        )
        # G2 needs a live sender, and an actor that fails may not get to its returns.
        if message.flushed and (
            message.sender == OWNER or _lived_to_the_end(history, message.sender)
        ):
            assert {*starts, *returns} == {*message.ranks}, f"G2: dropped in silence: {message}"


def _lived_to_the_end(history, actor):
    last = next(reversed(history.messages.values()))
    return last.kind == "last" and any(start[:2] == actor for start in last.starts)


def _check_order(history):
    started = collections.defaultdict(list)
    for message in history.messages.values():
        for rank, incarnation, when in message.starts:
            started[message.sender, rank, incarnation].append((when, message))
    for starts in started.values():
        in_order = [message for _, message in sorted(starts, key=lambda each: each[0])]
        for first, second in itertools.combinations(in_order, 2):
            overtook = second.sent is not None and second.sent < first.began
            assert not overtook, f"G3: {first} started before {second}"

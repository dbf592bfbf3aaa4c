"""Noticing a serial handler that keeps other messages waiting for long."""

from __future__ import annotations

from typing import TYPE_CHECKING

import anyio

from meshcore._actors.calls import Call
from meshcore._actors.meshes import target_of

if TYPE_CHECKING:
    from meshcore._actors.runner import Runner

PATIENCE = 5  # seconds


async def watch_for_a_laggard(runner: Runner) -> None:
    """Until nothing waits for its turn. The actor's owner logs each endpoint once."""
    handlers, keeper, suspect, seconds = runner.handlers, runner.spec.keeper, None, 0
    reported = set()
    while keeper is not None:
        await anyio.sleep(1)
        if not handlers.is_crowded:
            return
        letter = next(filter(handlers.is_serial, handlers.running), None)
        seconds = seconds + 1 if letter is suspect else 0
        suspect = letter
        if letter and seconds == PATIENCE and (method := letter.request.method) not in reported:
            reported.add(method)
            count = f"{handlers.depth} message{'s' * (handlers.depth != 1)}"
            text = (
                f"{runner.description} has been in {method} for over {PATIENCE} s with {count} "
                "waiting, since an actor runs one handler at a time. If they may overlap, mark "
                "either endpoint @endpoint(concurrent=True), which needs async def"
            )
            owner = target_of(runner.exchange, keeper, "the owner")
            Call(owner, "note_laggard", (runner.spec.id, method, text), {}).start()

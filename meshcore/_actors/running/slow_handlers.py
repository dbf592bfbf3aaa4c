"""Noticing a serial handler that keeps other messages waiting for long.

- It runs only while messages wait, so an actor that keeps up has no timer.
- It counts its own ticks, so time for which the loop was blocked is not held against a handler.
- The supervisor logs each endpoint once, however many ranks report it.
"""

import anyio

from meshcore._actors.client.calls import Call
from meshcore._actors.client.client import Client
from meshcore._actors.model.messages import MeshSpec
from meshcore._actors.server.handlers import Handlers

PATIENCE = 5  # seconds


async def report_slow_handlers(
    client: Client, spec: MeshSpec, who: str, handlers: Handlers
) -> None:
    """Until nothing waits for its turn."""
    suspect, seconds, reported = None, 0, set()
    while spec.supervisor is not None:
        await anyio.sleep(1)
        if not handlers.is_crowded:
            return
        call = next(filter(handlers.is_serial, handlers.running), None)
        seconds = seconds + 1 if call is suspect else 0
        suspect = call
        if call and seconds == PATIENCE and (method := call.request.method) not in reported:
            reported.add(method)
            count = f"{handlers.depth} message{'s' * (handlers.depth != 1)}"
            text = (
                f"{who} has been in {method} for over {PATIENCE} s with {count} "
                "waiting, since an actor runs one handler at a time. If they may overlap, mark "
                "either endpoint @endpoint(concurrent=True), which needs async def"
            )
            supervisor = client.supervisor(spec.supervisor)
            Call(supervisor, "note_slow_handler", (spec.id, method, text), {}).start()

"""The line editor, which is run as a process of its own.

Ctrl-C can interrupt only a main thread. Both readline and the user's statements need that, and the
loop has to go on turning at the prompt, so they cannot share a process.

On the socket go lines of JSON: a prompt, and back `{"line": ...}`, perhaps after some
`{"complete": ...}`, each of which is answered with a list.
"""

import contextlib
import ctypes
import json
import os
import readline
import signal
import socket
import sys
from typing import Any

_PR_SET_PDEATHSIG = 1


def main(fd: int, history: str) -> None:
    channel = socket.socket(fileno=fd).makefile("rw")
    matches: list[str] = []

    def tell(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=channel, flush=True)

    def complete(text: str, state: int) -> str | None:
        if state == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            tell({"complete": text})
            matches[:] = json.loads(channel.readline())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        return matches[state] if state < len(matches) else None

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    readline.set_completer(complete)
    is_libedit = "libedit" in (readline.__doc__ or "")
    readline.parse_and_bind("bind ^I rl_complete" if is_libedit else "tab: complete")
    readline.set_history_length(1000)
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(history), exist_ok=True)
        readline.read_history_file(history)
    for prompt in map(json.loads, channel):
        tell(_read(prompt, history))


def _read(prompt: str, history: str) -> dict[str, Any]:
    try:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            line = input(prompt)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except (EOFError, KeyboardInterrupt) as error:
        print(flush=True)
        return {"line": None, "interrupted": isinstance(error, KeyboardInterrupt)}
    with contextlib.suppress(OSError):
        readline.write_history_file(history)
    return {"line": line, "interrupted": False}


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

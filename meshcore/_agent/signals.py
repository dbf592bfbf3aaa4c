"""The signals by which a scheduler warns a job. No template, agent or worker dies of one.

Each is blocked from before a fork until the child has decided what to do with it, so none is lost
or kills it meanwhile. What a user's code forks gets the default action back, which
`multiprocessing` needs in order to end its children.
"""

import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterable
from signal import getsignal as get_handler  # a worker replaces these two
from signal import signal as set_handler
from types import FrameType

from meshcore._base.system import register_at_fork

NOTICES = tuple(it for it in signal.Signals if it.name in ("SIGTERM", "SIGUSR1", "SIGUSR2"))


def block() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, NOTICES)


class _Handler:
    def __init__(self, on_signal: Callable[[int], object]) -> None:
        self.on_signal = on_signal
        self._pid = os.getpid()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """In a fork, a handler of the user's may still pass the signal on to this one."""
        (self.on_signal if os.getpid() == self._pid else die_of)(number)


def outlive_in_worker(channel: int) -> None:
    """Something is written to `channel` at each SIGTERM, and the agent decides what it means."""

    def report(number: int) -> None:
        if number == signal.SIGTERM:
            with contextlib.suppress(OSError):
                os.write(channel, b"!")

    os.set_inheritable(channel, False)
    os.set_blocking(channel, False)
    # A preloaded module may have set a handler of its own.
    _install(free := [it for it in NOTICES if not callable(get_handler(it))], _Handler(report))
    if signal.SIGTERM in free:
        # Python's handlers wait for the GIL, and this one, which writes a traceback, does not.
        faulthandler.register(signal.SIGTERM, channel, all_threads=False, chain=True)
    unblock()


class Catcher:
    """While it is entered at least once, it has those that would have killed this process.

    Entering it off the main thread does nothing, since only that one can set a handler.
    """

    def __init__(self, on_signal: Callable[[int], object]) -> None:
        self._on_signal = on_signal
        self._depth = 0

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth += 1
            fatal = [number for number in NOTICES if get_handler(number) is signal.SIG_DFL]
            _install(fatal, _Handler(self._on_signal))

    def __exit__(self, *_: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth -= 1
            if not self._depth:
                _restore(lambda handler: handler.on_signal is self._on_signal)


def die_of(number: int) -> None:
    set_handler(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _install(numbers: Iterable[int], handler: _Handler) -> None:
    for number in numbers:
        set_handler(number, handler)


def _restore(is_ours: Callable[[_Handler], bool]) -> None:
    for number in NOTICES:
        if isinstance(handler := get_handler(number), _Handler) and is_ours(handler):
            set_handler(number, signal.SIG_DFL)


_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, NOTICES)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _after_fork_in_child() -> None:
    _restore(lambda handler: True)
    _after_fork()


register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)

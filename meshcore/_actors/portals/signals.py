"""Signal handlers for an actor's plain code, which is not on the main thread.

Python lets only the main thread install a handler, and runs every handler there. In a worker that
is the loop's thread, so `signal.signal` is replaced by a function that asks the loop.
- What a handler raises comes out in the thread that set it, as it would in a script.
- `signal.getsignal` gives back what the user set, never our wrapper.
"""

import concurrent.futures
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from meshcore._actors.portals.threads import ActorThread, own_thread
from meshcore._base.loop import caller_frame, threadsafe_scheduler

_PATIENCE = 1.0  # after this, the handler is installed whenever the loop is free


def let_actors_set_handlers() -> None:
    """On the main thread, with its loop running."""
    install, look_up, call_soon = signal.signal, signal.getsignal, threadsafe_scheduler()

    @functools.wraps(install)
    def set_handler(signalnum: int, handler: Any) -> Any:
        thread = own_thread()
        is_main = threading.current_thread() is threading.main_thread()  # as in a fork
        # A trio loop of the actor's own finds out by trying whether signals are its to take over.
        is_trio = caller_frame().f_globals.get("__name__", "").startswith("trio.")
        if thread is None or is_main or is_trio:
            return _unwrapped(install(signalnum, handler))
        previous: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def on_the_loop() -> None:
            try:
                wrapped = _Handler(handler, thread) if callable(handler) else handler
                previous.set_result(install(signalnum, wrapped))
            except Exception as error:
                previous.set_exception(error)

        before = look_up(signalnum)
        call_soon(on_the_loop)
        # The loop may be waiting for this thread, as for a module that it is importing (G6).
        is_done = concurrent.futures.wait([previous], _PATIENCE).done
        return _unwrapped(previous.result() if is_done else before)

    @functools.wraps(look_up)
    def get_handler(signalnum: int) -> Any:
        return _unwrapped(look_up(signalnum))

    signal.signal, signal.getsignal = set_handler, get_handler


class _Handler:
    """What it raises, as a handler of `signal.alarm` does, is meant for the code that set it."""

    def __init__(self, fn: Callable[[int, FrameType | None], object], thread: ActorThread) -> None:
        self.fn = fn
        self._thread = thread

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.fn(number, frame)
        except Exception as error:
            if not self._thread.while_busy(functools.partial(_raise_in, error)):
                raise


def _unwrapped(handler: object) -> object:
    return handler.fn if isinstance(handler, _Handler) else handler


def _raise_in(error: Exception, ident: int) -> None:
    """Python takes only a class, and calls it on that thread."""
    maker = type(type(error).__name__, (Exception,), {"__new__": lambda *_: error})
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(maker))

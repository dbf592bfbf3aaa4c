"""The script's logging set-up, in its workers.

Levels are copied. A plain handler of stdout or stderr is made again in the worker, so that its
lines keep their place among what is printed. Any other stays in the owner, and is sent the records.
- A record is written once, even where a library adds its own handler in the worker too.
- A record that cannot be sent is printed, not dropped.
"""

import contextlib
import copy
import functools
import logging
import numbers
import pickle
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import msgspec

# It is given a handler's id, a record, and whether it may wait. It says whether that is on its way.
Forward: TypeAlias = Callable[[int, bytes, bool], bool]

_handlers: weakref.WeakValueDictionary[int, logging.Handler] = weakref.WeakValueDictionary()


class _HandlerSetup(msgspec.Struct, frozen=True):
    id: int
    kind: str  # the name of its class
    level: int
    stream: str | None  # the name of that in `sys`, unless records are sent to the owner
    formatter: bytes


class _LoggerSetup(msgspec.Struct, frozen=True):
    level: int = logging.NOTSET
    propagate: bool = True
    disabled: bool = False
    handlers: list[_HandlerSetup] = []


class LoggingSetup(msgspec.Struct, frozen=True):
    loggers: dict[str, _LoggerSetup] = {}
    level_names: dict[str, int] = {}
    disabled_up_to: int = logging.NOTSET

    @classmethod
    def here(cls) -> "LoggingSetup":
        known = [logging.root, *logging.root.manager.loggerDict.values()]
        found = [each for each in known if isinstance(each, logging.Logger)]
        # The script's code may add fields to records, which its formats then count on.
        is_custom = logging.getLogRecordFactory() is not logging.LogRecord or any(
            getattr(each, "__module__", None) == "__main__" for it in found for each in it.filters
        )
        setups = {logger.name: _describe(logger, is_custom) for logger in found}
        loggers = {name: setup for name, setup in setups.items() if setup != _LoggerSetup()}
        return cls(loggers, logging.getLevelNamesMapping(), logging.root.manager.disable)

    def apply(self, before: "LoggingSetup", forward: Forward) -> None:
        """Only what has changed since `before`, so that an actor's own settings last."""
        for name, level in self.level_names.items():
            if name not in logging.getLevelNamesMapping():
                logging.addLevelName(level, name)
        if self.disabled_up_to != before.disabled_up_to:
            logging.disable(self.disabled_up_to)
        for name in self.loggers.keys() | before.loggers.keys():
            if (setup := self.loggers.get(name, _LoggerSetup())) != before.loggers.get(name):
                _configure(logging.getLogger(name), setup, forward)


def _describe(logger: logging.Logger, is_custom: bool) -> _LoggerSetup:
    handlers = [
        _describe_handler(it, is_custom)
        for it in logger.handlers
        if type(it) is not logging.NullHandler
    ]
    return _LoggerSetup(logger.level, bool(logger.propagate), bool(logger.disabled), handlers)


def _describe_handler(handler: Any, is_custom: bool) -> _HandlerSetup:
    kind = getattr(handler, "copy_of", type(handler).__name__)
    is_plain = type(handler) is logging.StreamHandler and not (is_custom or _own_filters(handler))
    if is_plain and type(handler.formatter) in (logging.Formatter, type(None)):
        for name in ("stderr", "stdout"):
            if handler.stream in (getattr(sys, name), getattr(sys, f"__{name}__")):
                with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                    return _HandlerSetup(0, kind, handler.level, name, _pickled(handler.formatter))
    _handlers[id(handler)] = handler
    return _HandlerSetup(id(handler), kind, handler.level, None, b"")


def _own_filters(handler: logging.Handler) -> list[object]:
    return [each for each in handler.filters if not isinstance(each, _UnlessSetHere)]


def _pickled(formatter: logging.Formatter | None) -> bytes:
    if b"__main__" in (data := pickle.dumps(formatter)):  # a converter of the script's
        raise TypeError
    return data


def _configure(logger: logging.Logger, setup: _LoggerSetup, forward: Forward) -> None:
    logger.setLevel(setup.level)
    logger.propagate, logger.disabled = setup.propagate, setup.disabled
    for old in [each for each in logger.handlers if hasattr(each, "copy_of")]:
        logger.removeHandler(old)
    for each in setup.handlers:
        handler: logging.Handler
        if each.stream is None:
            handler = _Forwarder(functools.partial(forward, each.id))
        else:
            handler = logging.StreamHandler(getattr(sys, each.stream))
            handler.setFormatter(pickle.loads(each.formatter))
        handler.setLevel(each.level)
        handler.addFilter(_UnlessSetHere(logger, each.kind))
        vars(handler)["copy_of"] = each.kind
        logger.addHandler(handler)


class _UnlessSetHere(logging.Filter):
    """A library adds its handler as it is imported, so in the worker too. One line is enough."""

    def __init__(self, logger: logging.Logger, kind: str) -> None:
        self._logger = logger
        self._kind = kind

    def filter(self, record: logging.LogRecord) -> bool:
        own = (each for each in self._logger.handlers if not hasattr(each, "copy_of"))
        is_root = self._logger is logging.root
        return is_root or not any(type(each).__name__ == self._kind for each in own)


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[bytes, bool], bool]) -> None:
        super().__init__()
        self._send = send

    def handle(self, record: logging.LogRecord) -> bool:
        """With no lock, which a thread that waits for the owner would keep from every other."""
        if is_wanted := bool(self.filter(record)):
            self.emit(record)
        return is_wanted

    def emit(self, record: logging.LogRecord) -> None:
        try:
            flat = copy.copy(record)
            flat.msg, flat.args, flat.exc_info = record.getMessage(), None, None
            if record.exc_info and not record.exc_text:
                flat.exc_text = logging.Formatter().formatException(record.exc_info)
            data = pickle.dumps({key: _flat(it) for key, it in vars(flat).items()})
            if not self._send(data, record.name != "meshcore"):
                print(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)


def _flat(value: object) -> object:
    """`extra=` may be anything, and the owner's formatter is about to make text of it."""
    if type(value) in (list, tuple):
        return type(value)(map(_flat, value))  # type: ignore[call-arg,call-overload]
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if type(value) is dict:
        return {_flat(key): _flat(each) for key, each in value.items()}
    return value if type(value) in (type(None), bool, int, float, str, bytes) else str(value)


def handler_with(id: int) -> logging.Handler | None:
    """The one that a worker's copy stands for."""
    return _handlers.get(id) or logging.lastResort

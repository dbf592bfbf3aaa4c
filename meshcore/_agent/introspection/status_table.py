"""The status table: what each of a node's actors is running, where it can be read with no help.

It is an anonymous file of fixed slots. The node writes with no lock, so a reader may now and then
see a slot that is half changed, and must make do.
"""

import contextlib
import mmap
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshcore._agent.introspection.reports import Activity, ActorReport, ProcessReport
from meshcore._native.linux import memfd_create

_NOW = struct.Struct("d?87s")  # since when, whether it is serial, and which handler
_WHO = struct.Struct("QqH270s")  # an id, a rank, how much of the label is the mesh's, the label
_SIZE = _NOW.size + _WHO.size
_LEADER, _SYSTEM = -1, -2  # in place of a rank


class Slot:
    __slots__ = ("_at", "_status_table")

    def __init__(self, status_table: "StatusTable", at: int) -> None:
        self._status_table = status_table
        self._at = at

    def show(self, since: float, is_serial: bool, handler: str) -> None:
        _NOW.pack_into(self._status_table.memory, self._at, since, is_serial, handler.encode())

    def close(self) -> None:
        status_table = self._status_table
        status_table.memory[self._at : self._at + _SIZE] = bytes(_SIZE)
        status_table.free.append(self._at)


class StatusTable:
    """It is private memory, but for the length of `published`."""

    def __init__(self) -> None:
        self.memory: bytearray | mmap.mmap = bytearray()
        self.free: list[int] = []

    @contextlib.contextmanager
    def published(self, node_id: str) -> Iterator[None]:
        self._grow()
        with open(memfd_create(_name(node_id)), "wb") as file:
            file.write(self.memory)
            file.flush()
            self.memory = mapping = mmap.mmap(file.fileno(), 0)  # which keeps a descriptor
        with mapping:
            try:
                yield
            finally:
                self.memory = bytearray(mapping)

    def add_actor(self, id: int, rank: int | None, mesh: str, label: str) -> Slot:
        """`rank` is `None` for a system actor."""
        return self._add(id, _SYSTEM if rank is None else rank, len(mesh), label)

    def add_leader(self, node_id: str) -> Slot:
        return self._add(1, _LEADER, 0, node_id)

    def leaders(self) -> list[str]:
        return [now.label for rank, _, _, now in _slots(self.memory) if rank == _LEADER]

    def _add(self, id: int, rank: int, mesh: int, label: str) -> Slot:
        if not self.free:
            self._grow()
        at = self.free.pop()
        text = label.encode(errors="backslashreplace")
        _WHO.pack_into(self.memory, at + _NOW.size, id, rank, mesh, text)
        return Slot(self, at)

    def _grow(self) -> None:
        size = len(self.memory)
        more = max(size, 8 * _SIZE)
        if isinstance(self.memory, bytearray):
            self.memory += bytes(more)
        else:
            self.memory.resize(size + more)
        self.free += reversed(range(size, size + more, _SIZE))


def read_status_table(report: ProcessReport) -> None:
    """Fill in a report on a process that cannot. Raises `OSError`."""
    if file := find_status_table(report.ref.pid, report.ref.id):
        for rank, mesh, is_serial, now in _slots(file.read_bytes()):
            if rank == _LEADER:
                report.leaders.append(now.label)
                continue
            names, state = (now.label[:mesh], now.label), "handling" if now.since else "idle"
            actor = ActorReport(now.actor, max(rank, 0), *names, state, rank == _SYSTEM)
            if now.since:
                age = time.monotonic() - now.since
                actor.activities = [Activity(now.handler, age, is_serial=is_serial)]
            report.actors.append(actor)


class Running(NamedTuple):
    actor: int
    label: str
    handler: str
    since: float  # which tells one call from the next


def running_in(memory: bytes) -> list[Running]:
    return [now for *_, now in _slots(memory) if now.since]


def find_status_table(pid: int, node_id: str) -> Path | None:
    return next(anonymous_files(pid, _name(node_id)), None)


def anonymous_files(pid: int, name: str) -> Iterator[Path]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == f"/memfd:{name} (deleted)":
                yield link


def _slots(memory: bytes | bytearray | mmap.mmap) -> Iterator[tuple[int, int, bool, Running]]:
    for at in range(0, len(memory) - _SIZE + 1, _SIZE):
        id, rank, mesh, label = _WHO.unpack_from(memory, at + _NOW.size)
        if id:
            since, is_serial, handler = _NOW.unpack_from(memory, at)
            yield rank, mesh, is_serial, Running(id, _text(label), _text(handler), since)


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")


def _name(node_id: str) -> str:
    return f"meshcore.status.{node_id}"

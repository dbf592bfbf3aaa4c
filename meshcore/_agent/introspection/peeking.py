"""Reading the Python stacks of another process from its memory, which it cannot notice (G9).

They may change meanwhile, so nothing that is read is trusted, and a stack may come out short.
Both processes run the same minor version of Python, so where the interpreter keeps a frame's
fields is learnt by looking for known values in our own.
"""

import contextlib
import ctypes
import functools
import inspect
import os
import struct
import sys
from collections.abc import Iterator
from types import CodeType

import msgspec

from meshcore._agent.introspection.reports import Frame
from meshcore._agent.introspection.stacks import Place, add_sources, describe_places
from meshcore._agent.introspection.status_table import anonymous_files
from meshcore._native.linux import memfd_create

_FILE = "meshcore.threads"
_SIGNPOST = struct.Struct("QQQ")  # Python's version, a thread state, and the type of code objects
_VERSION = sys.hexversion >> 16
_WORD = 8
_TYPE, _LENGTH, _FRAME_DATA, _STRING_STATE = 8, 16, 24, 32  # the same in every version
_MOST_THREADS, _MOST_FRAMES, _LONGEST = 256, 2000, 1 << 20
_TORN = (OSError, OverflowError, ValueError, LookupError, StopIteration, struct.error)

_thread_state = ctypes.PYFUNCTYPE(ctypes.c_uint64)(("PyThreadState_Get", ctypes.pythonapi))


@contextlib.contextmanager
def signposted() -> Iterator[None]:
    """Say where a reader is to begin, for as long as this thread stays inside."""
    with open(memfd_create(_FILE), "wb", 0) as file:
        file.write(_SIGNPOST.pack(_VERSION, _thread_state(), id(CodeType)))
        yield


def read_stacks(pid: int) -> list[list[Frame]]:
    """That of each thread, or none if the kernel does not let us trace the process."""
    stacks = []
    with contextlib.suppress(*_TORN), open(f"/proc/{pid}/mem", "rb", 0) as file:
        version, state, code_type = _SIGNPOST.unpack(next(anonymous_files(pid, _FILE)).read_bytes())
        if version == _VERSION:
            reader = _Reader(_Memory(file.fileno()), _layout(), code_type)
            stacks = [describe_places(reader.places(each)) for each in reader.threads(state)]
    return list(map(add_sources, stacks))


class _Memory:
    def __init__(self, fd: int) -> None:
        self._fd = fd

    def read(self, address: int, size: int) -> bytes:
        if size > _LONGEST or len(data := os.pread(self._fd, size, address)) < size:
            raise ValueError("no such memory")
        return data

    def number(self, address: int, size: int = _WORD) -> int:
        return int.from_bytes(self.read(address, size), sys.byteorder)

    def bytes_at(self, address: int) -> bytes:
        return self.read(address + bytes.__basicsize__ - 1, self.number(address + _LENGTH))

    def text_at(self, address: int) -> str:
        state, length = self.number(address + _STRING_STATE, 1), self.number(address + _LENGTH)
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        header = (b"ee" if is_ascii else b"\xe9\xe9").decode("latin-1").__sizeof__() - 3
        data = self.read(address + header, min(length, 4096) * width)
        return data.decode({1: "latin-1", 2: "utf-16", 4: "utf-32"}[width], "replace")


class _Layout(msgspec.Struct, frozen=True):
    """Offsets, in a thread state, a frame and a code object."""

    to_frame: tuple[int, ...]  # one pointer after another
    code: int
    previous: int
    instruction: int
    file: int
    name: int
    line_table: int
    first_line: int


@functools.cache
def _layout() -> _Layout:
    with open("/proc/self/mem", "rb", 0) as file:
        return _find_layout(file.fileno())


def _find_layout(fd: int) -> _Layout:
    def words(data: bytes) -> list[int]:
        return list(memoryview(data).cast("Q"))

    memory, frame, state = _Memory(fd), inspect.currentframe(), _thread_state()
    assert frame is not None
    here, caller = (memory.number(id(each) + _FRAME_DATA) for each in (frame, frame.f_back))
    # No Python function may be called for this, since the thread's frame would then be that one's.
    to_frame: list[tuple[int, ...]] = []
    for at, word in enumerate(memoryview(os.pread(fd, 16 * _WORD, state)).cast("Q")):
        if word == here:
            to_frame = [(at * _WORD,)]
            break
        try:  # before 3.13 it is in a structure on the C stack
            inner = memoryview(os.pread(fd, 2 * _WORD, word)).cast("Q").tolist()
        except (OSError, OverflowError):
            continue
        if here in inner:
            to_frame.append((at * _WORD, inner.index(here) * _WORD))

    code, in_frame = frame.f_code, words(memory.read(here, 9 * _WORD))
    sample = code.replace(co_qualname="unlike its name", co_firstlineno=987_654_321)
    in_code = memory.read(id(sample), CodeType.__basicsize__)
    instructions = range(start := id(code) + CodeType.__basicsize__, start + len(code.co_code))
    return _Layout(
        to_frame[0],
        [word & ~3 for word in in_frame].index(id(code)) * _WORD,  # the low bits are a tag
        in_frame.index(caller) * _WORD,
        [word in instructions for word in in_frame].index(True) * _WORD,
        words(in_code).index(id(sample.co_filename)) * _WORD,
        words(in_code).index(id(sample.co_qualname)) * _WORD,
        words(in_code).index(id(sample.co_linetable)) * _WORD,
        list(memoryview(in_code).cast("I")).index(sample.co_firstlineno) * 4,
    )


class _Reader:
    def __init__(self, memory: _Memory, layout: _Layout, code_type: int) -> None:
        self._memory = memory
        self._layout = layout
        self._code_type = code_type
        self._place = functools.cache(self._read_place)

    def threads(self, first: int) -> list[int]:
        """A thread state begins with its links to the one before and the one after."""
        states = {first: None}
        for link in (0, _WORD):
            state = first
            with contextlib.suppress(*_TORN):
                while (state := self._memory.number(state + link)) and state not in states:
                    states[state] = None
        return list(states)[:_MOST_THREADS]

    def places(self, state: int) -> list[Place]:
        """Outermost first."""
        number, layout, places = self._memory.number, self._layout, []
        with contextlib.suppress(*_TORN):
            frame = functools.reduce(lambda at, offset: number(at + offset), layout.to_frame, state)
            for _ in range(_MOST_FRAMES):
                code, instruction = number(frame + layout.code), number(frame + layout.instruction)
                if place := self._place(code & ~3, instruction):
                    places.append(place)
                if not (frame := number(frame + layout.previous)):
                    break
        return places[::-1]

    def _read_place(self, code: int, instruction: int) -> Place | None:
        """The frames that stand for calls from C have none."""
        memory, layout = self._memory, self._layout
        if not code or memory.number(code + _TYPE) != self._code_type:
            return None
        file, name = (memory.text_at(memory.number(code + at)) for at in (layout.file, layout.name))
        table = memory.bytes_at(memory.number(code + layout.line_table))
        offset = instruction - code - CodeType.__basicsize__
        line = line_at(table, memory.number(code + layout.first_line, 4), offset)
        return None if file == "<shim>" else (file, line, name)


def line_at(table: bytes, line: int, offset: int) -> int:
    """As `co_lines` would say, which is in C and not safe with a table that may be garbage."""
    for at, head in enumerate(table):
        if head & 0x80:  # only the first byte of an entry has that bit
            kind = head >> 3 & 15
            if kind in (13, 14):
                line += _signed_varint(table[at + 1 : at + 7])
            elif kind in (11, 12):
                line += kind - 10
            if (offset := offset - 2 * ((head & 7) + 1)) < 0:
                break
    return line


def _signed_varint(data: bytes) -> int:
    value = 0
    for at, byte in enumerate(data):
        value |= (byte & 63) << 6 * at
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1

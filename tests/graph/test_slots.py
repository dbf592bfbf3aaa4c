"""Values that are too long for a pipe's packets."""

import contextlib
import os
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshcore._memory import slots
from meshcore._memory.os_pipes import OsPipes
from meshcore._memory.pipes import PipeReader, PipeWriter

SIZES = [100, 20_000, 70_000, slots.SLOT_SIZE, slots.SLOT_SIZE + 1]


@contextlib.contextmanager
def open_pipe(writers):
    got, pipes = {}, OsPipes()
    platform = types.SimpleNamespace(pipes=pipes, clock=None, yield_core=None)
    with contextlib.ExitStack() as stack:
        reader = stack.enter_context(contextlib.closing(PipeReader(platform, got.__setitem__)))
        ends = [PipeWriter(pipes, pipes.open(reader.name), at + 1) for at in range(writers)]
        yield reader, [stack.enter_context(contextlib.closing(end)) for end in ends], got


@settings(max_examples=30)
@given(st.lists(st.none() | st.tuples(st.integers(0, 1), st.sampled_from(SIZES)), max_size=40))
def test_a_value_arrives_whole_if_its_writer_was_told_so_and_otherwise_not_at_all(steps):  # G11
    sent = {}
    with open_pipe(2) as (reader, writers, got):
        for tag, step in enumerate([*steps, None]):
            if step is None:
                reader.read()
            elif writers[step[0]].write(tag, value := bytes([tag]) * step[1]):
                sent[tag] = value
    assert got.keys() == sent.keys() and all(got[tag] == sent[tag] for tag in sent)


def test_slots_are_used_again_and_only_once_they_have_been_read():
    before, value = os.listdir("/proc/self/fd"), bytes(100_000)
    with open_pipe(1) as (reader, (writer,), got):
        assert not writer.write(0, value)  # the reader has yet to map them
        for _ in range(3):
            reader.read()
            assert [writer.write(tag, value) for tag in range(8)] == [True] * 6 + [False] * 2
    assert len(got) == 6 and os.listdir("/proc/self/fd") == before  # G1


@pytest.mark.parametrize("name", ["Segment", "open_segment"])
def test_without_slots_a_long_value_is_refused_and_a_shorter_one_goes_in_packets(monkeypatch, name):
    def fail(*_):
        if name == "Segment":
            raise OSError("no descriptors")

    monkeypatch.setattr(slots, name, fail)
    with open_pipe(1) as (reader, (writer,), got):
        for _ in range(2):
            assert not writer.write(0, bytes(100_000)) and writer.write(1, bytes(20_000))
            reader.read()
    assert got == {1: bytes(20_000)}

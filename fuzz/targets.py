"""Fuzz targets for what reads a peer's bytes. `python -m fuzz.targets NAME [libFuzzer options]`.

Each feeds its input whole and byte by byte. Both ways must agree, only `ProtocolError` or
`AuthenticationError` may come out, and what is held must stay within the protocol's limits.
"""

import hmac
import inspect
import struct
import sys

from meshcore import AuthenticationError, ProtocolError
from meshcore._base.address import NodeRef
from meshcore._protocol import frames, handshake
from meshcore._protocol.session import Session
from meshcore.store import _table, _wire

KEY = b"key"


def both_ways(read, data):
    whole, bytewise = read([data]), read([data[at : at + 1] for at in range(len(data))])
    assert whole == bytewise, (whole, bytewise)
    return whole


def frame_decoder(data):
    def read(pieces):
        decoder, session, messages = frames.FrameDecoder(), Session(), []
        try:
            for piece in pieces:
                for frame in decoder.feed(piece):
                    messages += session.receive(frame) if frame.number else [frame]
                held = sum(map(len, decoder._pieces))
                assert held <= min(
                    len(data), frames.HEADER.size + frames.MAX_HEAD + frames.MAX_BODY
                )
        except ProtocolError as error:
            return str(error)
        return messages

    return both_ways(read, data)


def _end(dialler):
    me = NodeRef("me", "host", "host", 1)
    return handshake.Handshake(
        me,
        dialler=dialler,
        tree=bytes(16),
        key_for=lambda tree: KEY,
        nonce=bytes(32),
        binding=bytes(32),
    )


def handshake_(data):
    """The first byte picks our role, and how much of an honest peer's part comes first."""
    if not data:
        return None
    dialler, help, data = bool(data[0] & 1), data[0] >> 1 & 3, data[1:]
    greeting = _end(dialler).take_output()
    if help == 1:
        data = greeting + data
    elif help > 1:  # a peer that has the key, and signs whatever it likes
        claim = data[: handshake.MAX_CLAIM]
        mac = hmac.digest(KEY, bytes([not dialler]) + bytes(32) + greeting * 2 + claim, "sha256")
        data = greeting + struct.pack("<H", len(claim)) + mac + claim

    def read(pieces):
        end = _end(dialler)
        try:
            for piece in pieces:
                end.feed(piece)
                assert end.peer or len(end.unread) <= handshake.MAX_CLAIM
        except (AuthenticationError, ProtocolError) as error:
            return type(error)
        assert help > 1 or end.peer is None, "G10: it got in without the key"
        return end.peer

    return both_ways(read, data)


class _StoreClient:
    def __init__(self):
        self.got = b""

    def write(self, pieces):
        self.got += b"".join(pieces)


def store(data):
    """Unless the first byte is 0, it comes after an honest opening."""

    def read(pieces):
        table, client = _table.Table(max_bytes=2000), _StoreClient()
        session, error = _table.Session(table, client), None
        try:
            for piece in pieces:
                session.reader.buffer += piece
                while session.step():
                    assert 0 <= table.size <= 2000
        except ProtocolError as raised:
            error = str(raised)
        session.close()
        stored = [*table._values.items()]
        stored += [(key, value) for key, queue in table._queues.items() for value in queue]
        assert table.size == sum(len(key + value) + _table.ENTRY_COST for key, value in stored)
        return client.got, error

    opening = _wire.request(_wire.Op.VALIDATE, _wire.MAGIC) if data[:1] != b"\0" else b""
    return both_ways(read, opening + data[: 2 * _wire.MAX_KEY])


TARGETS = {"frames": frame_decoder, "handshake": handshake_, "store": store}

if __name__ == "__main__":
    import atheris

    for function in [frames.FrameDecoder.feed, Session.receive, handshake.Handshake.feed]:
        atheris.instrument_func(function)
    atheris.instrument_func(handshake.Handshake._run)
    atheris.instrument_func(handshake._read_greeting)
    for function in [*vars(_table.Table).values(), *vars(_wire.Reader).values()]:
        if inspect.isfunction(function):
            atheris.instrument_func(function)
    target = TARGETS[sys.argv.pop(1)]
    atheris.Setup(sys.argv, atheris.instrument_func(lambda data: target(data) and None))
    atheris.Fuzz()

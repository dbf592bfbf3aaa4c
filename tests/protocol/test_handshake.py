import os

import pytest

from meshcore import AuthenticationError, ProtocolError
from meshcore._base.address import NodeRef
from meshcore._protocol import handshake
from meshcore._protocol.handshake import Handshake, WrongNode


def end(name, key=b"key", **options):
    me = NodeRef(name, "host", "host", 1)
    options.setdefault("binding", bytes(32))
    options.update(tree=bytes(16), key_for=lambda tree: key, nonce=os.urandom(32))
    return Handshake(me, dialler=name == "dialler", **options)


def shake(dialler, acceptor, tamper=lambda data: data):
    """Each end's error, and all that each sent."""
    errors, sent = {}, {dialler: b"", acceptor: b""}
    for source, sink in [(dialler, acceptor), (acceptor, dialler)] * 3:
        data = source.take_output()
        sent[source] += data
        try:
            for byte in tamper(data) if sink not in errors else b"":
                sink.feed(bytes([byte]))
        except (AuthenticationError, ProtocolError) as error:
            errors[sink] = error
    return (errors.get(dialler), errors.get(acceptor)), (sent[dialler], sent[acceptor])


def test_both_ends_learn_who_the_other_is_and_neither_sends_the_key():  # G10
    dialler, acceptor = end("dialler", b"hunter2"), end("acceptor", b"hunter2")
    errors, sent = shake(dialler, acceptor)
    assert errors == (None, None)
    assert (dialler.peer.id, acceptor.peer.id) == ("acceptor", "dialler")
    assert b"hunter2" not in b"".join(sent)


def test_a_wrong_key_fails_at_both_ends_and_earns_the_dialler_no_proof():  # G10
    errors, (_, from_acceptor) = shake(end("dialler", b"guess"), end("acceptor"))
    assert [type(error) for error in errors] == [AuthenticationError] * 2
    assert len(from_acceptor) == len(end("acceptor").take_output()) + 2


def test_a_recorded_handshake_cannot_be_replayed_to_either_end():  # G10
    _, (from_dialler, from_acceptor) = shake(end("dialler"), end("acceptor"))
    for victim, recording in [(end("acceptor"), from_dialler), (end("dialler"), from_acceptor)]:
        with pytest.raises(AuthenticationError):
            victim.feed(recording)


def test_a_diallers_own_proof_cannot_be_reflected_back():  # G10
    dialler = end("dialler")
    dialler.feed(dialler.take_output())
    with pytest.raises(AuthenticationError):
        dialler.feed(dialler.take_output())


def test_a_proof_holds_only_on_the_tls_connection_that_it_was_made_for():  # G10
    errors, _ = shake(end("dialler", binding=b"a" * 32), end("acceptor", binding=b"b" * 32))
    assert [type(error) for error in errors] == [AuthenticationError] * 2


def test_a_changed_claim_is_refused():  # G10
    errors, _ = shake(end("dialler"), end("acceptor"), lambda data: data.replace(b"dial", b"mial"))
    assert isinstance(errors[1], AuthenticationError)


def test_another_version_is_named_by_both_ends(monkeypatch):
    acceptor = end("acceptor")
    with monkeypatch.context() as patch:
        patch.setattr(handshake, "VERSION", 9)
        dialler = end("dialler")
    errors, _ = shake(dialler, acceptor)
    assert "speaks protocol version 9 and this process 2" in str(errors[1])


def test_a_dialler_that_wants_another_node_gets_no_link():
    errors, _ = shake(end("dialler", wanted="someone else"), end("acceptor"))
    assert [type(error) for error in errors] == [WrongNode] * 2

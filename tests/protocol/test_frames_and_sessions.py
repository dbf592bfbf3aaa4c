import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcore import ProtocolError
from meshcore._protocol import frames
from meshcore._protocol.frames import ACTORS, Frame, FrameDecoder, encode_front
from meshcore._protocol.session import Session, split


@given(st.lists(st.tuples(st.binary(max_size=40), st.binary(max_size=40))), st.randoms())
def test_frames_come_out_whole_however_the_bytes_are_cut(contents, random):
    sent = [Frame(ACTORS, number, *each) for number, each in enumerate(contents, 1)]
    data = b"".join(encode_front(frame, 7) + frame.body for frame in sent)
    decoder, received = FrameDecoder(), []
    while data:
        size = random.randint(1, 70)
        received += decoder.feed(data[:size])
        data = data[size:]
    assert received == sent


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ((ACTORS, 0, frames.MAX_BODY + 1, 1, 0), "past the limit"),
        ((ACTORS, frames.MAX_HEAD + 1, 0, 1, 0), "past the limit"),
        ((99, 0, 0, 1, 0), "no frame has protocol 99"),
        ((ACTORS, 0, 0, 0, 0), "number 0"),
    ],
)
def test_a_bad_header_is_refused_before_its_body_comes(fields, why):
    with pytest.raises(ProtocolError, match=why):
        FrameDecoder().feed(frames.HEADER.pack(*fields))


@given(st.lists(st.sampled_from([0, 5, frames.MAX_BODY, 2_500_000]), max_size=6), st.randoms())
def test_messages_come_out_once_and_in_order_whatever_frames_do(sizes, random):  # G2, G3
    sender, receiver = Session(), Session()
    bodies = [bytes([index]) * size for index, size in enumerate(sizes)]
    for body in bodies:
        for part in split(ACTORS, b"head", body):
            sender.number(*part)
    received = []
    while sender.unacked:
        for frame in [*random.choices(sender.unacked, k=3), sender.unacked[0]]:
            received += receiver.receive(frame)
        sender.acknowledge(receiver.take_ack())
    assert [(each.head, each.body) for each in received] == [(b"head", body) for body in bodies]
    assert sender.backlog == 0


def test_an_acknowledgement_of_what_was_never_sent_is_refused():
    with pytest.raises(ProtocolError, match="only 0 were sent"):
        Session().acknowledge(1)

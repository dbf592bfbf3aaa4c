from hypothesis import given
from hypothesis import strategies as st

from meshcore._protocol.frames import ACTORS, FENCE, Frame
from meshcore._protocol.multicast import Interleaver, Run, fence


@given(st.lists(st.booleans(), max_size=12), st.randoms(use_true_random=False))
def test_frames_come_out_once_and_as_sent_however_the_relays_shuffle_them(kinds, chance):  # G2, G3
    direct, relayed, latest = [], [], 0
    for index, is_multicast in enumerate(kinds):
        if is_multicast:
            run = Run(0, 1, 0, latest, 0 if latest else len(direct))
            relayed += [(run, Frame(ACTORS, latest := 3 * index + 1, b"", bytes([index])))] * 2
            continue
        if latest:
            direct.append(Frame(FENCE, len(direct) + 1, fence(latest), b""))
        direct.append(Frame(ACTORS, len(direct) + 1, b"", bytes([index])))
        latest = 0
    chance.shuffle(relayed)

    interleaver, found = Interleaver(0), []
    while direct or relayed:
        if direct and (not relayed or chance.random() < 0.5):
            interleaver.put_direct(direct.pop(0))
        else:
            interleaver.put_multicast(*relayed.pop())
        found += [(frame.body[0], kind) for frame, kind in iter(interleaver.pop, None)]
    assert found == list(enumerate(kinds))

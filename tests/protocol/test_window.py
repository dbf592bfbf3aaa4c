from hypothesis import given
from hypothesis import strategies as st

from meshcore._protocol.window import Admission, Window


class Send:
    is_ready = True

    def __init__(self, committed, *windows, size=1):
        self.committed, self.windows, self.size = committed, windows, size
        self.destination = windows

    def commit(self):
        self.committed.append(self)
        for window in self.windows:
            window.take(self.size)


def test_an_empty_window_admits_a_message_of_any_size():
    window, admission, committed = Window(10, 100), Admission(), []
    huge, small = Send(committed, window, size=10**9), Send(committed, window)
    admission.enter(huge)
    admission.enter(small)
    assert committed == [huge]
    window.release(huge.size)
    assert committed == [huge, small]


def test_a_send_that_waits_for_a_slow_rank_takes_no_room_at_a_fast_one():  # G7
    fast, slow, admission, committed = Window(1, 100), Window(1, 100), Admission(), []
    slow.take(1)
    both, only_fast = Send(committed, fast, slow), Send(committed, fast)
    admission.enter(both)
    admission.enter(only_fast)
    assert committed == [only_fast]


def test_a_send_to_many_is_not_starved_by_sends_that_keep_each_window_full():
    windows, admission, committed = [Window(1, 100) for _ in range(3)], Admission(), []
    for window in windows:
        admission.enter(Send(committed, window))
    admission.enter(to_all := Send(committed, *windows))
    for window in windows:
        admission.enter(Send(committed, window))
        window.release(1)
    assert to_all in committed


@given(st.randoms(use_true_random=False))
def test_every_send_commits_in_order_and_no_window_overflows(random):  # G3, G7
    windows, admission, committed, sends = [Window(2, 100) for _ in range(3)], Admission(), [], []
    slices = [(0,), (1,), (2,), (0, 1), (0, 1, 2)]
    for _ in range(60):
        action, window = random.randrange(5), random.choice(windows)
        waiting = [send for send in sends if send not in committed]
        if action < 2:
            sends.append(Send(committed, *(windows[at] for at in random.choice(slices))))
            admission.enter(sends[-1])
        elif action == 2 and window.count:
            window.release(1)
        elif action == 3 and waiting:
            sends.remove(leaver := random.choice(waiting))
            admission.leave(leaver)
        elif action == 4:
            window.shut = not window.shut
            window.wake()
        assert window.count <= 2 + 2  # one more for each of the two lines that span windows
    for window in windows:
        window.shut = False
        window.wake()
    while busy := [window for window in windows if window.count]:
        busy[0].release(1)
    assert not admission.lines
    for ranks in slices:
        line = tuple(windows[at] for at in ranks)
        in_line = [send for send in sends if send.windows == line]
        assert [send for send in committed if send.windows == line] == in_line

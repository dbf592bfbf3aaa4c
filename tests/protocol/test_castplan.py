from hypothesis import given
from hypothesis import strategies as st

from meshcore._protocol import castplan
from meshcore._protocol.castplan import Layout, Stop


@given(st.integers(1, 20), st.integers(0, 40), st.integers(1, 4), st.data())
def test_every_rank_is_reached_once_by_the_path_that_the_sender_expects(hosts, extra, fanout, data):
    layout = Layout((None,) * hosts, hosts + extra, fanout)
    ranks = data.draw(st.lists(st.integers(0, layout.size - 1), unique=True))
    stops = [Stop(rank, rank % 2, data.draw(st.integers(1, 2))) for rank in ranks]
    reached = []

    def send(stops, path):
        branches = list(castplan.branch(layout, stops))
        assert len(branches) <= fanout
        for host, runs in branches:
            stops = list(castplan.unpack(runs))
            here = [stop for stop in stops if stop.rank in layout.ranks_of(host)]
            reached.extend(here)
            for stop in here:
                assert castplan.path_to(layout, ranks, stop.rank) == [*path, host]
            send([stop for stop in stops if stop not in here], [*path, host])

    send(stops, [])
    assert sorted(reached) == sorted(stops)


def test_ranks_with_the_same_history_pack_into_one_run():
    assert len(castplan.pack(Stop(rank, 0, 9) for rank in range(1, 4096, 2))) == 1

from hypothesis import given
from hypothesis import strategies as st

from meshcore._base.ranks import RankSet
from meshcore._protocol import castplan
from meshcore._protocol.castplan import Layout

layouts = st.builds(
    lambda hosts, extra, fanout: Layout(tuple(range(hosts)), hosts + extra, fanout),
    st.integers(1, 30),
    st.integers(0, 40),
    st.integers(1, 4),
)


def follow(layout, host, ranks):
    """Each rank that is reached from that agent, with the hosts on its way."""
    position = layout.position_of(host)
    assert len(position.children) <= layout.fanout
    yield from ((rank, [host]) for rank in ranks.within(position.start, position.stop))
    for child in position.children:
        assert layout.position_of(child.agent).parent == host
        for rank, path in follow(layout, child.agent, ranks.within(child.start, child.stop)):
            yield rank, [host, *path]


@given(layouts, st.data())
def test_every_rank_is_reached_once_and_by_no_host_that_is_avoided(layout, data):
    ranks = data.draw(st.sets(st.integers(0, layout.size - 1)))
    avoided = data.draw(st.sets(st.sampled_from(layout.agents), max_size=3))
    plan = castplan.plan(layout, RankSet.of(ranks), avoided)
    reached = [each for host, some in plan.entries.items() for each in follow(layout, host, some)]
    assert sorted([*plan.direct, *(rank for rank, _ in reached)]) == sorted(ranks)
    assert {layout.host_of(rank) for rank in plan.direct} <= avoided
    assert all(avoided.isdisjoint(path) for _, path in reached)
    assert len(plan.entries) <= layout.fanout * (1 + len(avoided))


def test_a_few_hosts_are_reached_without_those_above_them():
    layout = Layout(tuple(range(16_384)), 131_072, 8)
    plan = castplan.plan(layout, RankSet.of(range(800, 816)), ())
    assert sorted(plan.entries) == [100, 101]


@given(layouts, st.data())
def test_the_topmost_of_some_ranks_have_none_of_the_others_above_them(layout, data):
    ranks = data.draw(st.sets(st.integers(0, layout.size - 1)))
    hosts = {layout.host_of(rank) for rank in ranks}

    def is_topmost(rank):
        return hosts.isdisjoint(it.start for it in layout.path_to(layout.host_of(rank))[:-1])

    assert set(castplan.topmost(layout, RankSet.of(ranks))) == set(filter(is_topmost, ranks))

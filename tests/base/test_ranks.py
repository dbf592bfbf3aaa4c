import itertools

from hypothesis import given
from hypothesis import strategies as st

from meshcore._base.ranks import RankMap, RankSet

ranks = st.integers(0, 20)
sets = st.sets(ranks)


def is_exactly(found, expected):
    return found.bounds == RankSet.of(expected).bounds and list(found) == sorted(expected)


@given(sets, sets, ranks, ranks)
def test_a_rank_set_behaves_as_a_set(a, b, start, stop):
    ours, theirs = RankSet.of(a), RankSet.of(b)
    assert (len(ours), bool(ours), start in ours) == (len(a), bool(a), start in a)
    assert is_exactly(ours & theirs, a & b)
    assert is_exactly(ours - theirs, a - b)
    assert is_exactly(ours.within(start, stop), a & set(range(start, stop)))
    ours |= theirs
    assert is_exactly(ours, a | b)
    ours.add(start)
    ours.discard(stop)
    rest = (a | b | {start}) - {stop}
    assert is_exactly(ours.take(theirs), rest & b)
    assert is_exactly(ours, rest - b)
    ours -= ours
    assert not ours


@given(st.lists(st.tuples(ranks, st.integers(1, 9), st.sampled_from([None, "a", "b"]))))
def test_a_rank_map_behaves_as_a_list_and_keeps_its_runs_whole(changes):
    found, expected = RankMap(), [None] * 30
    for start, count, value in changes:
        found.set(start, start + count, value)
        expected[start : start + count] = [value] * count
    assert [found[rank] for rank in range(30)] == expected
    runs = [(value, len(list(run))) for value, run in itertools.groupby(expected[3:])]
    assert [(value, stop - start) for start, stop, value in found.runs(3, 30)] == runs

"""Which cases of a test `make test` runs. The others are marked slow, for `make test-all`.

- A simulated test runs with its first seed.
- Any other runs in one of its settings: on one loop, with large data going one way. The tests of a
  folder take the settings in turn, so that a feature has as many as it can.
- Every value of every other parameter runs, unless the test is marked `one_case`.
"""

import collections

import pytest

LOOPS = {"anyio_backend", "backend", "portal"}
WAYS = {"path", "route", "setting"}
NOT_QUICK = ("slow", "heavy", "real_gpu")


def mark_slow_cases(items):
    tests = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not any(map(item.get_closest_marker, NOT_QUICK)):
            tests[item.path, item.originalname].append(item)
    turns = collections.Counter()
    for cases in tests.values():
        folder = cases[0].path.parent
        if cases[0].get_closest_marker("simulate"):
            quick = _in_turn(cases, {"meshcore_seed"}, collections.Counter(), folder)
        else:
            quick = _in_turn(_in_turn(cases, LOOPS, turns, folder), WAYS, turns, folder)
        if cases[0].get_closest_marker("one_case"):
            quick = quick[:1]
        for case in set(cases) - set(quick):
            case.add_marker(pytest.mark.slow)


def _in_turn(cases, names, turns, folder):
    """The cases in which the parameters called `names` have the values whose turn it is."""
    groups = collections.defaultdict(list)
    for case in cases:
        values = tuple(it for name, it in case.callspec.params.items() if name in names)
        groups[repr(values)].append(case)
    choice = folder, *groups
    turn = turns[choice]
    turns[choice] += 1
    return list(groups.values())[turn % len(groups)]

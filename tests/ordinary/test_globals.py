import pytest

from tests.ordinary.support import run_script

TRAINER = """
        import os
        RATE = 1

        class Trainer(meshcore.Actor):
            factor = 1
            @meshcore.endpoint
            async def rate(self):
                return RATE * self.factor
"""


def test_all_of_a_scripts_code_shares_one_set_of_globals_in_a_worker(tmp_path):
    run_script(
        tmp_path,
        """
        model, CACHE, UNSET = None, {}, object()
        ALIAS = CACHE

        def load():
            global model, made_there
            model = made_there = "loaded"
            CACHE["key"] = 1

        class Reader(meshcore.Actor):
            cache = CACHE
            @meshcore.endpoint
            def read(self, given=UNSET):
                return model, made_there, ALIAS, self.cache is CACHE, given is UNSET

        runner = spawn(procs := open_procs())
        call(runner, Runner.run, load)
        seen = call(spawn(procs, Reader), Reader.read)
        assert seen == [("loaded", "loaded", {"key": 1}, True, True)], seen
        assert call(runner, Runner.run, lambda: (model, CACHE)) == [("loaded", {"key": 1})]
        assert (model, CACHE) == (None, {})
        assert call(runner, Runner.run, lambda: lambda: model)[0]() is None

        model, CACHE = "the script's", {}
        assert call(runner, Runner.run, lambda: (model, CACHE)) == [("the script's", {})]
        for i in range(3):
            assert call(runner, Runner.run, lambda: i) == [i]
        """,
    )


@pytest.mark.slow
def test_the_ranks_of_a_spawn_agree_and_a_restart_changes_nothing(tmp_path):
    run_script(
        tmp_path,
        TRAINER
        + """
        procs = open_procs(3)
        pair, apart = spawn(procs[:2], Trainer), spawn(procs[2], Trainer)

        def check(expected):
            assert call(pair, Trainer.rate) == [expected] * 2
            portal.run(procs[1:].restart)
            assert call(pair, Trainer.rate) == [expected] * 2 and call(apart, Trainer.rate) == [1]

        RATE = 2
        check(1)
        portal.run(spawn(procs[0], Trainer).aclose)
        check(2)
        runner = spawn(procs[0])
        RATE = 3
        assert call(runner, Runner.run, lambda: RATE) == [3]
        RATE = 4
        check(3)
        Trainer.factor = 10
        spawn(procs[0], Trainer)
        check(40)
        assert call(spawn(procs, Trainer), Trainer.rate) == [40] * 3
        """,
    )


@pytest.mark.slow
def test_a_worker_sets_globals_for_its_own_workers_and_for_no_sibling(tmp_path):
    run_script(
        tmp_path,
        TRAINER
        + """
        class Lead(meshcore.Actor):
            @meshcore.endpoint
            async def lead(self, procs, sibling):
                global RATE
                RATE = 5
                seen = [await sibling.call_one(Runner.run, lambda: RATE)]
                seen += await (await procs.spawn(Trainer)).call(Trainer.rate)
                async with meshcore.open_procs(1) as own:
                    seen += await (await own.spawn(Trainer)).call(Trainer.rate)
                    runner = await own.spawn(Runner)
                    RATE = 6
                    return *seen, await runner.call_one(Runner.run, lambda: RATE)

        procs = open_procs(3)
        lead, sibling = spawn(procs[0], Lead), spawn(procs[1])
        RATE = 2
        spawn(procs[1], Trainer)
        seen = call(lead, Lead.lead, procs[1:], sibling)
        assert seen == [(2, 2, 2, 5, 6)], seen
        """,
    )


def test_a_global_that_cannot_travel_is_named_with_the_code_that_uses_it(tmp_path):
    run_script(
        tmp_path,
        """
        import contextvars, sys, threading, types, typing
        LOCK, USER = threading.Lock(), contextvars.ContextVar("user")
        absent = sys.modules["absent"] = types.ModuleType("absent")

        def helper():
            return LOCK

        class Service(meshcore.Actor):
            @meshcore.endpoint
            def who(self):
                return USER.get()

        class Holder:
            pass

        class Untravelled:
            def method(self):
                return LOCK

        def annotated(value: "Untravelled" = None):
            return "it needs none of that"

        Holder.numbers = (each for each in ())
        for error, words in [
            (error_of(there, lambda: helper()), "the global LOCK, which helper uses: TypeError"),
            (error_of(spawn, open_procs(), Service), "the global USER, which Service.who uses"),
            (error_of(there, repr, Holder()), "the class attribute Holder.numbers"),
            (error_of(there, lambda: absent), "the global absent: ModuleNotFoundError"),
        ]:
            assert isinstance(error, meshcore.SerializationError) and words in str(error), error
        assert there(annotated) == "it needs none of that"
        """,
    )


@pytest.mark.slow
def test_a_large_global_is_sent_once_and_keeps_its_byte_order(tmp_path):
    run_script(
        tmp_path,
        """
        import numpy
        TABLE = numpy.arange(1 << 20, dtype=">i4")
        runner = spawn(procs := open_procs())
        for _ in range(5):
            assert call(runner, Runner.run, lambda: (TABLE.dtype.str, TABLE[7])) == [(">i4", 7)]
        assert TABLE.nbytes < procs.node.statistics().bytes_sent < 1.1 * TABLE.nbytes
        """,
    )


@pytest.mark.slow
def test_an_actors_own_children_run_the_script_only_if_it_has_a_guard(tmp_path):
    body = """
        import multiprocessing
        def in_a_pool(fn):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return pool.apply(fn, [-2])
        def double(x):
            return 2 * x
        """
    unguarded = "print(there(in_a_pool, abs))\n"
    assert run_script(tmp_path, body + unguarded)[0] == "2\n"
    guarded = 'if __name__ == "__main__": print(there(in_a_pool, double))\n'
    assert run_script(tmp_path, body + guarded)[0] == "-4\n"


@pytest.mark.slow
def test_a_workers_state_lasts_whether_a_spawn_or_a_function_brings_the_global(tmp_path):
    run_script(
        tmp_path,
        """
        import enum

        class Mode(enum.Enum):
            ON = 1

        class Stats:
            count, mode = 0, Mode.ON

        STATS = [Stats(), Mode.ON]

        class Counter(meshcore.Actor):
            @meshcore.endpoint
            def add(self):
                global SHARD
                STATS[0].count += 1
                SHARD = meshcore.current_actor().rank
                return STATS[0].count
            @meshcore.endpoint
            def late(self):
                return LATE

        runners = spawn(procs := open_procs(2))
        for count in (1, 2, 3):
            assert call(counters := spawn(procs, Counter), Counter.add) == [count] * 2
            assert call(runners, Runner.run, lambda: STATS[0].count) == [count] * 2

        call(runners[0], Runner.run, lambda: lambda: SHARD)
        assert "SHARD" not in globals() and call(runners, Runner.run, lambda: SHARD) == [0, 1]
        LATE = "assigned after the spawn"
        call(runners[0], Runner.run, lambda: LATE)
        assert call(counters, Counter.late) == [LATE] * 2
        """,
    )


def test_what_the_script_imported_from_a_library_is_the_workers_own(tmp_path):
    run_script(
        tmp_path,
        """
        import numpy, os, random
        from numpy.random import rand
        from os import environ
        from random import random as draw

        def work():
            random.seed(0)
            numpy.random.seed(0)
            environ["SET_HERE"] = "1"
            return draw(), rand(), os.getenv("SET_HERE")

        assert there(work) == work()
        """,
    )


@pytest.mark.slow
def test_many_functions_that_use_one_large_global_do_not_each_keep_it(tmp_path):
    run_script(
        tmp_path,
        """
        import resource
        DATA, peak = bytes([1]) * (20 << 20), lambda: resource.getrusage(0).ru_maxrss >> 10
        marks = []
        for number in range(16):
            globals()[f"n{number}"] = number
            assert there(eval(f"lambda: DATA[n{number}]")) == 1
            marks.append((peak(), there(peak)))
        assert all(last - early < 100 for early, last in zip(marks[3], marks[-1])), marks
        """,
    )


def test_code_that_may_want_any_class_is_not_sent_a_large_one(tmp_path):
    run_script(
        tmp_path,
        """
        class Large:
            data = bytes(20 << 20)

        class Small:
            pass

        runner = spawn(procs := open_procs())
        assert call(runner, Runner.run, lambda: globals()["Small"]) == [Small]
        assert procs.node.statistics().bytes_sent < 1 << 20
        """,
    )

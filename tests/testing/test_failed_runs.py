"""What `simulate` tells of a run that fails: its faults, shrunk, and a use of asyncio."""

import asyncio
import math
import random
import subprocess
import sys

import attrs
import pytest
import trio

import meshcore
from meshcore.launch import Local
from meshcore.testing import Fault, Faults, _runs, _shrinking, simulate
from tests.support import Worker

STORM = Faults(delay=0.4, split_read=0.3, reset=0.01, pause=0.01, process_death=0.02)


async def survive_one_death():
    """Its bug is that it cannot do without both workers."""
    async with meshcore.open_procs(2, launcher=Local(2), on_failure=lambda _: None) as procs:
        workers = await procs.spawn(Worker)
        for number in range(60):
            print("trying", number)
            assert number in await workers.try_call(Worker.echo, number)


def failed_runs(main, faults, **options):
    runs = (simulate(main, seed=n, faults=faults, check=False, shrink=False) for n in range(50))
    for run in runs:
        if isinstance(run.error, AssertionError):
            yield run, simulate(main, seed=run.seed, faults=faults, check=False, **options)


def test_a_failure_shrinks_to_the_faults_that_it_needs_and_those_replay_it(capsys):
    whole, shrunk = next(failed_runs(survive_one_death, STORM))
    assert len(whole.faults) > 50
    assert sorted((it.kind, it.process) for it in shrunk.faults) == [
        ("process_death", f"worker {rank} on simulated/{rank}") for rank in range(2)
    ]
    heading, *lines = shrunk.error.__notes__[0].splitlines()
    assert heading == f"{len(whole.faults)} faults struck, and it fails with 2 of them:"
    assert [line.strip() for line in lines] == list(map(str, shrunk.faults))

    again = simulate(survive_one_death, seed=shrunk.seed, faults=shrunk.faults, check=False)
    assert (again.fingerprint, again.faults) == (shrunk.fingerprint, shrunk.faults)
    assert simulate(survive_one_death, seed=shrunk.seed, faults=shrunk.faults[1:]).error is None
    capsys.readouterr()
    with pytest.raises(AssertionError, match="it fails with 2 of them"):
        simulate(survive_one_death, seed=shrunk.seed, faults=STORM)
    assert capsys.readouterr().out.count("trying 0\n") == 1


@pytest.mark.parametrize("seed", range(3))
def test_the_faults_of_a_run_that_passes_replay_it_exactly(seed):
    faults = attrs.evolve(STORM, process_death=0, partition=0.01, longest_outage=3)
    run = simulate(survive_one_death, seed=seed, faults=faults)
    assert {it.kind for it in run.faults} >= {"delay", "split_read", "reset"}
    assert simulate(survive_one_death, seed=seed, faults=list(run.faults)) == run


def test_a_failure_that_needs_no_fault_says_so():
    async def main():
        await survive_one_death()
        raise KeyError

    with pytest.raises(KeyError, match="faults struck, and it fails with none of them"):
        simulate(main, seed=0, faults=Faults(delay=0.5))


def test_a_program_that_keeps_state_is_run_once_more_and_not_shrunk():
    async def main():
        runs.append(None)
        await trio.sleep(len(runs))
        await survive_one_death()
        raise KeyError(len(runs))

    runs = []
    with pytest.raises(KeyError, match="did not repeat itself") as caught:
        simulate(main, seed=0, faults=Faults(delay=0.5))
    assert (caught.value.args, len(runs)) == ((1,), 2)


@pytest.mark.parametrize("fail", [pytest.fail, lambda _: 1 / 0])
@pytest.mark.parametrize("rounds", [500, math.inf])
def test_a_trial_that_never_ends_or_ends_the_test_does_not_hide_the_failure(fail, rounds):
    async def main():
        async with meshcore.open_procs(1, on_failure=lambda _: None) as procs:
            workers, count = await procs.spawn(Worker), 0
            while (count := count + 1) < rounds:
                if list(await workers.try_call(Worker.echo, 1)) != [1]:
                    fail("it died")
        pytest.skip("nothing died")

    faults = [
        Fault("delay", "the program", 9, 1),
        Fault("process_death", "worker 0 on simulated", 50),
    ]
    with pytest.raises(BaseException, match="it fails with 1 of them") as caught:
        simulate(main, seed=1, faults=faults)
    assert caught.type in (pytest.fail.Exception, ZeroDivisionError)


def test_the_marker_can_turn_shrinking_off(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import meshcore.testing, pytest\n"
        "@pytest.mark.simulate(1, meshcore.testing.Faults(delay=1), shrink=False)\n"
        "async def test_it():\n"
        "    async with meshcore.open_procs(1): 1 / 0\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert b"faults struck:" in done.stdout


def test_shrinking_stops_at_its_limit_and_says_so(monkeypatch):
    monkeypatch.setattr(_runs, "_MOST_STEPS", 100)
    whole, cut_short = next(failed_runs(survive_one_death, STORM))
    assert cut_short.faults == whole.faults
    assert "too long to shrink" in (note := cut_short.error.__notes__[0])
    assert note.endswith(f"and {len(whole.faults) - 20} more")


@pytest.mark.parametrize("seed", range(20))
def test_shrinking_finds_just_the_faults_that_are_needed(seed):
    def trial(some):
        return found.append(some) or some if needed <= {*some} else None

    chance = random.Random(seed)
    faults = [Fault(chance.choice(["delay", "reset"]), "the program", n) for n in range(300)]
    needed, found = set(chance.sample(faults, chance.randrange(5))), []
    assert len(list(_shrinking.shrink(faults, trial))) < 200
    assert set(found[-1]) == needed


async def use_a_task_group():
    async with asyncio.TaskGroup():
        pass


async def use_a_timeout():
    async with asyncio.timeout(1):
        pass


USES = {
    "sleep": lambda: asyncio.sleep(1),
    "sleep(0)": lambda: asyncio.sleep(0),
    "Event": lambda: asyncio.Event().wait(),
    "Queue": lambda: asyncio.Queue().get(),
    "to_thread": lambda: asyncio.to_thread(print),
    "TaskGroup": use_a_task_group,
    "timeout": use_a_timeout,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("place", ["the program", "an actor"])
def test_a_program_that_uses_asyncio_is_told_what_to_change(use, place):
    async def main():
        async with meshcore.open_procs(1) as procs:
            workers = await procs.spawn(Worker)
            await (use() if place == "the program" else workers.call(Worker.run, lambda _: use()))

    with pytest.raises(Exception, match=r"Use anyio, .* anyio\.sleep for asyncio\.sleep"):
        simulate(main, seed=0)

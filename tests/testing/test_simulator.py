import re
import subprocess
import sys

import pytest
import trio
import trio.testing

import meshcore
from meshcore.launch import Local
from meshcore.testing import Faults, Stuck, _trio, current_simulation, simulate
from tests.support import ROOT, Worker, run_program

PROGRAM = """
    import sys, dataclasses, trio, meshcore
    from meshcore.launch import Local
    from meshcore.testing import Faults, simulate

    @dataclasses.dataclass
    class Note:
        rank: int

    class Racer(meshcore.Actor):
        @meshcore.endpoint
        def race(self, port):
            me = meshcore.current_actor()
            for _ in range(3):
                me.portal.run(port.send, Note(me.rank))

    async def main():
        async with meshcore.open_procs(4, launcher=Local(2)) as procs:
            send, receive = meshcore.open_port(1)
            async with send:
                await (await procs.spawn(Racer)).cast(Racer.race, send)
            return "".join([str(note.rank) async for note in receive])

    junk = [object() for _ in range(int(sys.argv[1]))]  # so that addresses differ
    for seed in (7, 8, 7):
        for faults in (None, Faults(delay=0.3, split_read=0.3, reset=0.01, pause=0.01)):
            run = simulate(main, seed=seed, faults=faults)
            print(run.result, run.fingerprint)
"""


def test_the_same_seed_gives_the_same_run_in_this_process_or_another(tmp_path):
    first, _ = run_program(tmp_path, PROGRAM, 0, env={"PYTHONHASHSEED": "1"})
    second, _ = run_program(tmp_path, PROGRAM, 12345, env={"PYTHONHASHSEED": "2"})
    assert first == second
    runs = first.splitlines()
    assert runs[:2] == runs[4:]
    assert len({run.split()[1] for run in runs}) == 4
    assert runs[0].split()[0] != runs[2].split()[0]  # with no faults, the seed drives scheduling


def test_canary_the_private_parts_of_trio_that_we_use_still_work():
    async def order():
        seen = []

        async def note(number):
            seen.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(note, number)
        with trio.move_on_at(1e9):
            assert _trio.deadline_of(trio.lowlevel.current_task()) == 1e9
        return seen

    def run(seed):
        with _trio.seeded_scheduling(seed):
            return trio.run(order)

    assert run(1) == run(1) != run(2)
    assert run(1) not in (sorted(run(1)), sorted(run(1), reverse=True))


async def wait_in_a_chain():
    async with meshcore.open_procs(2, launcher=Local(2)) as procs:
        workers = await procs.spawn(Worker)
        await workers[0].call_one(Worker.run, _call_wait, workers[1])


async def _call_wait(_, other):
    await other.call_one(Worker.wait)


def test_a_program_that_cannot_go_on_says_who_waits_for_what_and_how_to_replay_it():
    with pytest.raises(Stuck) as caught:
        simulate(wait_in_a_chain, seed=3)
    lines = sorted(line.split(", at ")[0].strip() for line in str(caught.value).splitlines()[1:])
    assert lines == [
        "Worker[0] waits for Worker[1] to finish wait",
        "Worker[1] waits in Event.wait",
        "the program waits for Worker[0] to finish run",
    ]
    assert re.search(r"support.py:\d+ in wait", str(caught.value))
    assert (
        "MESHCORE_SEED=3 pytest tests/testing/test_simulator.py::test_a_"
        in caught.value.__notes__[0]
    )


def test_a_program_that_ignores_cancellation_is_still_reported(tmp_path):
    out, _ = run_program(
        tmp_path,
        """
        import os, trio
        from meshcore.testing import Stuck, simulate

        async def main():
            with trio.CancelScope(shield=True):
                await trio.sleep_forever()

        try:
            simulate(main)
        except Stuck as error:
            print(error, flush=True)
            os._exit(0)
        """,
    )
    assert "the program waits in sleep_forever" in out


def test_a_long_sleep_is_not_being_stuck():
    async def main():
        async with meshcore.open_procs(2, launcher=Local(2)) as procs:
            await (await procs.spawn(Worker)).call(Worker.run, lambda _: trio.sleep(1000))

    assert simulate(main, seed=0).elapsed == 1000


@pytest.mark.parametrize("fault", ["process_death", "host_death"])
def test_deaths_strike_by_chance(fault):
    async def main():
        async with meshcore.open_procs(2, launcher=Local(2)) as procs:
            workers = await procs.spawn(Worker)
            while True:
                await workers.call(Worker.echo, 1)

    with pytest.raises(meshcore.SupervisionError, match="SIGKILL") as caught:
        simulate(main, seed=0, faults=Faults(**{fault: 0.02}))
    assert ("lost with its host" in str(caught.value)) == (fault == "host_death")


@pytest.mark.parametrize("fault", ["delay", "partition", "pause", "reset", "split_read"])
def test_other_faults_change_the_run_and_not_the_result(fault):
    async def main():
        async with meshcore.open_procs(2, launcher=Local(2)) as procs:
            workers = await procs.spawn(Worker)
            return [list(await workers.call(Worker.echo, number)) for number in range(20)]

    calm = simulate(main, seed=0, faults=Faults(**{fault: 1e-12}))
    rough = simulate(main, seed=0, faults=Faults(**{fault: 0.05}, longest_outage=1))
    assert (rough.result, calm.elapsed) == (calm.result, 0)
    assert rough.fingerprint != calm.fingerprint
    assert rough.elapsed > 0 or fault in ("reset", "split_read")


@pytest.mark.simulate(seeds=3)
async def test_a_test_can_choose_the_moment():
    simulation = current_simulation()
    async with meshcore.open_procs(1) as procs:
        worker = await procs.spawn(Worker)
        simulation.delay(worker, 2)
        simulation.split_reads(worker)
        await worker.call(Worker.note, 1)
        assert trio.current_time() == 4
        await worker.cast(Worker.note, 2)
        simulation.reset(worker)
        assert await worker.call_one(Worker.read_log) == [1, 2]
        assert trio.current_time() > 8  # it took a new handshake
        simulation.delay(worker, 0)
        with pytest.raises(meshcore.UsageError, match="not for a node's own actors"):
            simulation.kill(await procs.node.spawn(Worker))


def test_the_marker_runs_each_seed_and_its_command_replays_the_one_that_failed(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import pytest, trio\n"
        "@pytest.mark.simulate(seeds=[4, 5, 6])\n"
        "async def test_it(meshcore_seed, tmp_path):\n"
        "    await trio.sleep(3600)\n"
        "    assert meshcore_seed != 5\n"
    )

    def run(command):
        command = command.replace("pytest", f"{sys.executable} -m pytest -q", 1)
        return subprocess.run(
            command, shell=True, cwd=tmp_path, capture_output=True, text=True
        ).stdout

    output = run("pytest")
    assert "1 failed, 2 passed" in output
    assert (
        run(re.search("To replay it: (.*)", output)[1]).splitlines()[-1].startswith("1 failed in")
    )


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("arguments", [["--whole", "1024"], ["16384"]])
def test_a_large_mesh_costs_its_owner_two_messages_for_each_branch(arguments):
    script = [sys.executable, "-m", "tests.bench.scale", *arguments]
    out = subprocess.run(script, capture_output=True, text=True, check=True, cwd=ROOT).stdout
    messages = dict(re.findall(r"  (\w.*?) +([\d,]+) messages", out))
    assert (messages["call"], messages["cast and flush"], messages["spawn"]) == ("16", "16", "48")
    assert int(messages["cast with a dead relay"]) < 200

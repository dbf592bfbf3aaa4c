"""Leaving a block of many hosts: their last output and statistics, by way of the relays."""

import threading

import pytest
import trio

import meshcore
from meshcore._agent import messages, workers
from meshcore._procs.agents import Agents
from meshcore._procs.output import OutputWindow
from meshcore.testing import Faults, current_simulation, simulate
from meshcore.testing._processes import process_var
from tests.delivery.test_merging import tree
from tests.support import Worker, rank, until

simulated = pytest.mark.simulate(seeds=5, faults=Faults(delay=0.3, split_read=0.2))
HOSTS = 14  # 0 and 7 are at the top, and 1 is just below 0


class Printer(Worker):
    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        process_var.get().stdout.write(f"the last of {rank()}\n".encode())


def printers(capsys):
    return sorted(int(line.split()[-1]) for line in capsys.readouterr().out.splitlines())


def test_the_owners_messages_do_not_grow_with_the_hosts():
    async def main(hosts):
        async with meshcore.open_node() as node:
            async with meshcore.open_procs(hosts, launcher=meshcore.launch.Local(hosts)) as procs:
                await (await procs.spawn(Worker)).call(Worker.note, 1)
                before = node.statistics()
            after = node.statistics()
        assert procs.statistics().handlers["Worker/note"].count == hosts
        sent = after.messages_sent - before.messages_sent
        return sent + after.messages_received - before.messages_received

    few, many = (simulate(main, hosts, seed=0).result for hosts in (80, 160))  # equally deep
    assert many <= few + 8


@simulated
@pytest.mark.parametrize("lost", [[], [0], [0, 1], [3]], ids=str)
async def test_the_last_output_and_statistics_come_from_below_any_lost_host(lost, capsys):
    async with tree(HOSTS, 1) as procs:
        mesh = await procs.spawn(Printer)
        for host in lost:
            current_simulation().kill_host(mesh[host])
        await trio.sleep(40)
        await mesh.try_call(Worker.note, 1)
    assert printers(capsys) == [host for host in range(HOSTS) if host not in lost]
    assert procs.statistics().handlers["Printer/note"].count == HOSTS - len(lost)


@pytest.mark.simulate(seeds=2)
@pytest.mark.parametrize("stalled", [0, 1])
async def test_they_come_from_below_a_relay_that_stalls_too(stalled, monkeypatch, capsys):
    async def stall_and_flush(agents):
        relay.pause(5)
        await flush(agents)

    flush = Agents.flush
    monkeypatch.setattr(Agents, "flush", stall_and_flush)
    async with tree(HOSTS, 1) as procs:
        mesh = await procs.spawn(Printer)
        (relay,) = current_simulation()._agents(mesh[stalled])
        await mesh.call(Worker.note, 1)
    assert printers(capsys) == list(range(HOSTS))
    assert procs.statistics().handlers["Printer/note"].count == HOSTS - 1


@simulated
async def test_output_that_the_relays_answers_overtake_is_waited_for(monkeypatch, capsys):
    def tell_slowly(peer, message):
        queues.setdefault(peer, []).append(message)
        peer._wiring.group.start_soon(pass_on, peer)

    async def pass_on(peer):
        await trio.sleep(0.6)
        messages.tell(peer, queues[peer].pop(0))

    queues = {}
    monkeypatch.setattr(workers, "tell", tell_slowly)
    async with tree(HOSTS, 1) as procs:
        await (await procs.spawn(Printer)).call(Worker.note, 1)
    assert printers(capsys) == list(range(HOSTS))
    assert procs.statistics().handlers["Printer/note"].count == HOSTS


@pytest.mark.anyio
@pytest.mark.parametrize("is_full_already", [False, True])
async def test_a_worker_that_is_being_stopped_may_print_a_second_window(
    is_full_already, monkeypatch, tmp_path, capfd
):
    def flood():
        print(("x" * 1023 + "\n") * (20 << 10), flush=True)

    class Loud(Worker):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.thread.join() if is_full_already else flood()
            (tmp_path / "done").touch()

    def start_to_flood(worker):
        worker.thread = threading.Thread(target=flood)
        worker.thread.start()

    def note_received(window, cost):
        receive(window, cost)
        costs.append(cost)

    costs, receive = [], OutputWindow.note_received
    monkeypatch.setattr(OutputWindow, "note_received", note_received)
    monkeypatch.setattr(OutputWindow, "note_printed", lambda *_: None)  # as if nobody were reading
    with pytest.raises(ZeroDivisionError):
        async with meshcore.open_procs(1, config=meshcore.Config(grace=20)) as procs:
            loud = await procs.spawn(Loud)
            if is_full_already:
                await loud.call(Worker.run, start_to_flood)
                await until(lambda: sum(costs) > messages.output_window(1))
            raise ZeroDivisionError
    assert (tmp_path / "done").exists() and capfd.readouterr().out.count("x\n") == 20 << 10

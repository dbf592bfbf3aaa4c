"""Which connections two nodes keep."""

import pytest
import trio

import meshcore
from meshcore._delivery.peer import Peer
from meshcore.launch import Local
from tests.support import Worker, rank


@pytest.mark.simulate(seeds=10)
async def test_when_both_ends_dial_neither_drops_a_link_that_the_other_uses(monkeypatch):  # G8
    def attach(peer, *args):
        real(peer, *args)
        links.append(peer.links[-1])

    async def cast_to_the_other(_, mesh, at):
        await trio.sleep_until(at)
        await mesh[1 - rank()].cast(Worker.note, "hello")

    real, links = Peer.attach, []
    async with meshcore.open_procs(2, launcher=Local(hosts=2)) as procs:
        mesh = await procs.spawn(Worker)
        with monkeypatch.context() as patch:
            patch.setattr(Peer, "attach", attach)
            await mesh.call(Worker.run, cast_to_the_other, mesh, trio.current_time() + 5)
            await trio.sleep(5)
        assert links and not any(link.closed for link in links)
        assert list(await mesh.call(Worker.read_log)) == [["hello"]] * 2

import anyio
import pytest

import meshcore
from tests.support import Worker

pytestmark = pytest.mark.simulate(seeds=3)


def nap(_, seconds):
    return anyio.sleep(seconds)


async def test_one_that_keeps_others_waiting_is_logged_once_by_the_owner(caplog):
    caplog.clear()
    async with meshcore.open_procs(3) as procs:
        mesh = await procs.spawn(Worker)
        for _ in range(3):
            await mesh.cast(Worker.run, nap, 8)
            await mesh.call(Worker.echo, 1)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("meshcore", "WARNING")
    assert "has been in run for over 5 s with 1 message waiting" in record.message
    assert record.message.startswith("Worker[") and "concurrent=True" in record.message


async def test_a_long_one_that_nobody_waits_for_or_a_long_queue_of_short_ones_is_not(caplog):
    async with meshcore.open_procs(1) as procs:
        mesh = await procs.spawn(Worker)
        await mesh.cast(Worker.run, nap, 100)
        await mesh.call(Worker.beside, nap, 100)
        for _ in range(50):
            await mesh.cast(Worker.run, nap, 4)
    assert caplog.records == []

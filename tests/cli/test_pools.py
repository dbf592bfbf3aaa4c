import re

from tests.cli.support import command, eventually, job, processes, why

BUSY = """
class Model(Actor):
    @endpoint
    def predict(self, x):
        time.sleep(1000)  # jams

async def main():
    async with meshcore.open_pool(3) as pool:
        models = await pool.spawn(Model)
        await pool.resize(2)
        replies = [await models.start_one(Model.predict, x) for x in range(4)]
        replies += [await models.options(key=1).start_one(Model.predict, 0)]
        print("ready")
        await models.call_one(Model.predict, 9)  # calls
"""


def test_ps_shows_each_replica_and_its_queue_and_why_follows_a_request_that_waits(tmp_path):
    with job(tmp_path, BUSY) as owner:
        out = why("waits for a free slot", "replica=0", "replica=1")
        table = eventually(lambda: command("ps"), lambda it: it.count("predict") == 2)
        found = processes()
    assert (
        "the program waits for a free slot at any replica of Model, to send it predict; in main, "
        f"program0.py line {owner.line_of('calls')}"
    ) in out
    for number in (0, 1):
        assert re.search(rf"\n  Model\[replica={number}\] .* line {owner.line_of('jams')}", out)
        assert re.search(rf"  Model\[replica={number}\] +handling +predict", table)
    assert re.search(r"to any replica of Model +waiting +3\n", table + "\n")
    assert re.search(r"to Model\[replica=\d\] +waiting +1\n", table + "\n")
    assert list(found) == ["owner", "worker[replica=0]", "worker[replica=1]"]
    assert {"to": "any replica of Model", "waiting": 3} in found["owner"]["queues"]


def test_why_names_a_task_that_has_no_python_frame(tmp_path):
    source = """
        async def main():
            future = meshcore.Executor(1).submit(time.sleep, 1000)
            print("ready")
            future.result()
    """
    with job(tmp_path, source):
        assert re.search(r"Worker\[replica=0\] .* has been in Worker.run", why("Worker.run"))

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, run_program

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]


def example(name, folder, *args):
    """In a network of its own, where the host's name is loopback: torchft listens everywhere."""
    alone = ["unshare", "-nu", "sh", "-c", 'ip link set lo up; hostname localhost; exec "$@"', "_"]
    command = [*alone, sys.executable, ROOT / "docs/examples" / name, *args]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, timeout=200)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def test_ddp_loses_a_host_and_ends_on_a_spare_with_the_weights_of_an_undisturbed_run(tmp_path):
    disturbed, calm = example("train.py", tmp_path), example("train.py", tmp_path, "--undisturbed")
    assert "at step 21 again" in disturbed and "on localhost/2, localhost/1" in disturbed
    assert "again" not in calm and "on localhost/0, localhost/1" in calm
    assert disturbed.splitlines()[-1] == calm.splitlines()[-1] and "weights: " in calm


def test_torchft_heals_a_replica_group_on_a_spare_while_the_other_trains_on(tmp_path):
    out = example("train_torchft.py", tmp_path)
    first, second = re.findall("^weights: (.*)", out, re.MULTILINE)
    assert first == second and "on localhost/0, localhost/2" in out
    assert list(map(float, first.split())) == pytest.approx([2, -3, 0.5], abs=0.05)
    assert int(re.search(r"took alone: (\d+)", out)[1]) > 0


COLLECTIVES = """
    import os, sys, time, trio, meshcore

    class Rank(meshcore.Actor):
        def __init__(self):
            self.torch = torch = sys.modules["torch"]
            self.drawn = torch.rand(1).item(), torch.get_num_threads()
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            torch.distributed.init_process_group("gloo")

        @meshcore.endpoint
        def total(self, value, raiser=None):
            if meshcore.current_actor().rank == raiser:
                while not os.path.exists(sys.argv[1]):
                    time.sleep(0.01)
                os.unlink(sys.argv[1])
                raise ValueError("bad batch")
            if raiser is not None:
                open(sys.argv[1], "w").close()
            self.torch.distributed.all_reduce(tensor := self.torch.tensor([value]))
            return tensor.item()

        @meshcore.endpoint
        def look(self):
            return self.drawn

    async def main():
        async with meshcore.open_hosts(preload=["torch"]) as hosts:
            for policy in (meshcore.Restart(on_error=True), None):
                options = {"env": meshcore.launch.torch_env(), "config": meshcore.Config(grace=2)}
                options["on_failure"] = policy
                async with meshcore.open_procs(2, launcher=hosts, **options) as p:
                    ranks = await p.spawn(Rank)
                    numbers, threads = zip(*await ranks.call(Rank.look))
                    assert numbers[0] != numbers[1]
                    assert set(threads) == {max(1, hosts.cpus // 2)}
                    for args in [(1, 1), (100,)]:
                        try:
                            print(list(await ranks.call(Rank.total, *args)))
                        except meshcore.CallError as error:
                            print(type(error.__cause__).__name__, 'bad batch' in str(error))
                    await p.restart()
                    print(list(await ranks.call(Rank.total, 5)))

    trio.run(main)
"""


def test_a_rank_that_raises_before_an_all_reduce_never_gives_a_wrong_sum(tmp_path):
    out, err = run_program(tmp_path, COLLECTIVES, tmp_path / "begun", timeout=200)
    lines = out.splitlines()
    assert lines[0] in ("ValueError True", "ActorDied True")  # the restart may overtake the error
    assert lines[1:3] == ["[200, 200]", "[10, 10]"] and "not using preload" not in err
    assert lines[3:] == ["ValueError True", "DeadlockError False", "[10, 10]"]

import os
import shlex
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from tests.launch.clusters import cluster
from tests.launch.daemons import daemon, output_of, soon
from tests.launch.test_join import JOINED, check_joined
from tests.support import ROOT, program, run_program

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180)]

JOB = """
    import os, sys, trio, meshcore

    class Worker(meshcore.Actor):
        @meshcore.endpoint
        async def where(self):
            return os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_ID"]

    async def main():
        async with meshcore.open_procs(2, launcher=eval(f"meshcore.launch.{sys.argv[1]}")) as procs:
            print(*sum(await (await procs.spawn(Worker)).call("where"), ()))

    trio.run(main)
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    with cluster("slurm", tmp_path_factory.mktemp("slurm")):
        yield


def test_inside_an_allocation_it_uses_that_one(tmp_path):
    (tmp_path / "job.py").write_text(textwrap.dedent(JOB))
    script = f"echo $SLURM_JOB_ID; {sys.executable} {tmp_path}/job.py"
    greedy = 'Slurm(args="--exclusive")'
    job, *places = output_of("salloc", "-N2", "sh", "-c", f"{script} '{greedy}'").split()
    assert places == ["n1", job, "n2", job]
    done = subprocess.run(
        ["salloc", "-N1", "sh", "-c", f"{script} 'Slurm(2)'"], capture_output=True
    )
    assert b"has 1 node(s), not 2" in done.stderr


def test_the_shared_key_reaches_workers_and_not_by_srun(tmp_path):  # G10
    job = JOB.replace(
        'os.environ["SLURMD_NODENAME"], os.environ["SLURM_JOB_ID"]',
        'os.environ["MESHCORE_KEY"], b"hunter2" in open("/proc/self/environ", "rb").read()',
    )
    out, _ = run_program(tmp_path, job, "Slurm(2)", env={"MESHCORE_KEY": "hunter2"})
    assert out.split() == ["hunter2", "False"] * 2


@pytest.mark.parametrize("then", ["granted", signal.SIGINT, signal.SIGKILL], ids=str)
def test_it_says_when_it_is_queued_and_leaves_the_queue_with_its_owner(tmp_path, then):  # G1
    with daemon("salloc", "-N2", "--exclusive", "cat", stdin=subprocess.PIPE) as hog:
        soon(lambda: output_of("squeue", "-h", "-t", "running"))
        with program(tmp_path, JOB, "Slurm(2)") as owner:
            assert "queued and waiting for resources" in owner.stderr.readline()
            if then == "granted":
                hog.stdin.close()
                assert owner.stdout.readline().startswith("n1 ")
            else:
                os.kill(owner.pid, then)
            owner.wait()
            soon(lambda: "meshcore" not in output_of("squeue", "-h"))
        hog.stdin.close()
        hog.wait()
    soon(lambda: not output_of("squeue", "-h"))


def test_a_request_that_slurm_refuses_gives_its_reason(tmp_path):
    with program(tmp_path, JOB, "Slurm(2, partition='absent')") as owner:
        assert "invalid partition specified: absent" in owner.communicate()[1]


def test_ranks_that_srun_started_join(tmp_path):
    (tmp_path / "job.py").write_text(JOINED)
    check_joined(output_of("srun", "-N2", "-n3", "-O", sys.executable, tmp_path / "job.py"), 3)


WARNED = """
    import os, pathlib, sys, trio, meshcore

    class Trainer(meshcore.Actor):
        @meshcore.endpoint
        def save(self, why):
            pathlib.Path(sys.argv[1], f"saved-{why}-{meshcore.current_actor().rank}").touch()
            return os.environ["SLURM_JOB_ID"]

    async def main():
        async def on_notice(notice):
            await trio.sleep(3)  # the step in progress
            await trainers[notice.ranks[0]].call(Trainer.save, notice.signal.name)
            if notice.signal.name == "SIGTERM":
                left.remove(notice.host)
                left or ended.set()

        left, ended = ["n1", "n2"], trio.Event()
        async with (
            meshcore.open_hosts(meshcore.launch.Slurm(2, time=5)) as hosts,
            meshcore.open_procs(2, launcher=hosts, on_notice=on_notice) as procs,
        ):
            trainers = await procs.spawn(Trainer)
            await trainers.call(Trainer.save, "start")
            await ended.wait()
        pathlib.Path(sys.argv[1], "ended").touch()

    trio.run(main)
"""


@pytest.mark.parametrize(
    ("owner", "end"),
    [
        ("outside the job", "scontrol update job={} EndTime=now+1"),
        ("in a batch script", "scontrol update job={} EndTime=now+1"),
        ("in a batch script", "scancel --signal=TERM --full {}"),
        ("in a batch script", "scancel {}"),
    ],
)
def test_scancels_signal_and_the_end_of_the_time_limit_reach_on_notice(tmp_path, owner, end):
    def wait_for(why):
        soon(lambda: len(list(tmp_path.glob(f"saved-{why}-*"))) == 2)

    (script := tmp_path / "job.py").write_text(textwrap.dedent(WARNED))
    command = [sys.executable, script, tmp_path]
    if owner == "in a batch script":
        wrapped = f"--wrap=exec {' '.join(map(str, command))}"
        command = ["sbatch", "-N2", "-t5", f"--output={tmp_path}/out", wrapped]
    with daemon(*command, stderr=None):
        wait_for("start")
        (job,) = output_of("squeue", "-h", "-o", "%i").split()
        subprocess.run(["scancel", "--signal=USR1", job], check=True)
        wait_for("SIGUSR1")
        if owner == "in a batch script":  # this reaches the owner, and srun itself
            subprocess.run(["scancel", "--signal=USR2", "--full", job], check=True)
            wait_for("SIGUSR2")
        subprocess.run(shlex.split(end.format(job)), check=True)
        wait_for("SIGTERM")
        soon((tmp_path / "ended").exists)
    soon(lambda: not output_of("squeue", "-h"))


def test_the_training_example_loses_a_node_and_finishes_on_the_spare_in_one_job(tmp_path):
    command = [sys.executable, ROOT / "docs/examples/train.py", "--slurm", "2"]
    with daemon(*command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as owner:
        jobs = set()
        while owner.poll() is None:
            jobs.update(output_of("squeue", "-h", "-o", "%i").split())
            time.sleep(0.3)
        out = owner.stdout.read()
    assert "at step 21 again" in out and "\non n2\nweights: " in out and len(jobs) == 1


SHARES = """
import os, trio, meshcore
from tests.support import Worker

def look(_):
    names = ["SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE", "MINE"]
    return ":".join(os.environ.get(name, "-") for name in [*names, "SLURM_PROCID"])

async def main():
    async with meshcore.open_procs(2, launcher=meshcore.launch.Slurm()) as procs:
        print(*await (await procs.spawn(Worker)).call(Worker.run, look))

os.environ.update(MINE="kept", SLURM_LABELIO="1", SLURM_UNBUFFEREDIO="1", SRUN_CPUS_PER_TASK="1")
os.environ["SLURM_EXPORT_ENV"] = "NONE"
trio.run(main)
"""
WHOLE = "0,1,2,3:4:kept:-"


@pytest.mark.parametrize(
    ("asked", "first"),
    [
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1 --cpus-per-task=1", WHOLE),
        ("-N2 --gpus=8 --cpus-per-gpu=1", WHOLE),
        ("-N2 --gres=gpu:4 --ntasks-per-gpu=1", WHOLE),
        ("-N2 --exclusive", WHOLE),
        ("-w n1 --gpus=1 : -w n2 --gpus-per-node=4 -c4", "0:1:kept:-"),
    ],
)
@pytest.mark.parametrize("starter", ["salloc", "sbatch"])
def test_each_agent_gets_all_that_the_job_has_on_its_node(tmp_path, starter, asked, first):
    (tmp_path / "job.py").write_text(SHARES)
    script = f"PYTHONPATH={ROOT} {sys.executable} {tmp_path}/job.py >{tmp_path}/out 2>&1"
    (tmp_path / "job.sh").write_text(f"#!/bin/sh\n{script}\ntouch {tmp_path}/done")
    (tmp_path / "job.sh").chmod(0o755)
    subprocess.run([starter, *asked.split(), tmp_path / "job.sh"], cwd=tmp_path, check=True)
    soon((tmp_path / "done").exists)
    soon(lambda: not output_of("squeue", "-h"))
    lines = [it for it in (tmp_path / "out").read_text().splitlines() if "srun: " not in it]
    assert lines == [f"n1:{first} n2:{WHOLE}"]


def test_ranks_join_in_a_container_that_has_no_scontrol(tmp_path):
    (tmp_path / "job.py").write_text(JOINED)
    command = ["/usr/bin/env", "PATH=/nowhere", sys.executable, tmp_path / "job.py"]
    check_joined(output_of("srun", "-N2", "-n3", *command), 3)


def test_the_doctor_says_what_each_agent_would_get():
    out = output_of(
        "salloc", "-N2", "--gpus-per-node=3", sys.executable, "-m", "meshcore", "doctor"
    )
    assert "n1: gpu:3\n" in out and "n2: gpu:3\n" in out

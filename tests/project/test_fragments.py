"""Each `py` block of the manual, run in place of FRAGMENT in a program that gives it its names."""

import contextlib
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import trustme

from tests.launch.clusters import cluster
from tests.launch.control_plane import kubectl
from tests.manual import DOCS, PAGES, blocks, check_prints
from tests.support import ROOT, run_program

PREAMBLE = """
import os, signal, sys, anyio, numpy, trio, meshcore
from meshcore.launch import Kubernetes, Local, Slurm, torch_env
from meshcore.sync import open_split
from meshcore.testing import Faults
from meshcore.weights import Region, open_weights

class Counter(meshcore.Actor):
    total = 0

    @meshcore.endpoint
    def add(self, n):
        self.total += n
        return self.total

    @meshcore.endpoint
    def variable(self, name):
        return os.environ[name]

    @meshcore.endpoint
    def die(self):
        os._exit(1)
"""

BLOCKING = """
    def restore_checkpoint():
        counters.call(Counter.add, 10)

    FRAGMENT

    with meshcore.open_procs(1, on_failure=meshcore.Restart(on_restart=on_restart)) as procs:
        counters = procs.spawn(Counter)
        counters.try_call(Counter.die)
        print(counters.call_one(Counter.add, 1))  # prints: 11
"""

SLURM = """
    FRAGMENT

    with meshcore.open_procs(2, launcher=launcher) as procs:
        print(*procs.spawn(Counter).call(Counter.variable, "SLURMD_NODENAME"))  # prints: n1 n2
"""

JOIN = """
    import socket

    with socket.create_server(("127.0.0.1", 0)) as sock:
        port = str(sock.getsockname()[1])
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)

    async def main():
        FRAGMENT

    trio.run(main)  # prints: [1]
"""

NOTEBOOK = """
    FRAGMENT

    print(*procs.spawn(Counter).call(Counter.add, 1))  # prints: 1 1 1 1
"""

EPOCH = """
    class Trainer(meshcore.Actor):
        @meshcore.endpoint
        def train(self, shard):
            FRAGMENT
            return batch

    with meshcore.open_procs(2) as procs, open_split(lambda _: range(4), 2, equal=True) as shards:
        print(*procs.spawn(Trainer).scatter(Trainer.train, shards))  # prints: 2 3
"""

# The guide's own program, up to its loop.
OVERLAP = textwrap.indent(
    blocks(DOCS / "guides/rl.md", "python")[0].partition("    for step")[0], "    "
)
OVERLAP += """
        seeds = iter(range(100))

        def sample():
            with generators.map(Generator.play, [next(seeds) for _ in range(4)]) as samples:
                return [numpy.concatenate(each) for each in zip(*samples)]

        FRAGMENT
        print(weights.latest(), numpy.bincount(batch[0]).argmax())  # prints: 20 1
"""

TEMPLATE = """
    from tests.launch.control_plane import kubectl
    from tests.launch.kubelet import IMAGE

    FRAGMENT

    with meshcore.open_procs(1, launcher=Kubernetes(1, image=IMAGE, template=template, timeout=60)):
        path = "{..nodeSelector.pool} {..claimName} {..volumeMounts[?(@.name=='data')].mountPath}"
        found = kubectl("get", "pods", "-l", "team=vision", "-o", f"jsonpath={path}")
        print(found)  # prints: h100 data /data
"""

HOSTS = """
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3,4,5,6,7"
    launcher = Local(5)

    async def main():
        FRAGMENT
        print(len(hosts), len(trainers))  # prints: 4 16

    trio.run(main)
"""

NOTICE = """
    class Trainer(Counter):
        @meshcore.endpoint
        def save(self):
            open(sys.argv[0] + ".saved", "w").close()

        @meshcore.endpoint
        def warn(self):
            os.kill(os.getppid(), signal.SIGTERM)

        @meshcore.endpoint
        def host(self):
            return os.getppid()

    async def main():
        FRAGMENT

        async def and_then(notice):
            await on_notice(notice)
            over.set()

        over = anyio.Event()
        async with (
            meshcore.open_hosts(Local(2), spares=1) as hosts,
            meshcore.open_procs(1, launcher=hosts, on_notice=and_then) as procs,
        ):
            trainers = await procs.spawn(Trainer)
            before = await trainers.call_one(Trainer.host)
            await trainers.try_call(Trainer.warn)
            await over.wait()
            print(os.path.exists(sys.argv[0] + ".saved"))  # prints: True
            print(await trainers.call_one(Trainer.host) == before)  # prints: False

    trio.run(main)
"""

REPLIES = """
    with meshcore.open_procs(1) as procs:
        counter = procs.spawn(Counter)
        replies = [counter.start_one(Counter.add, bad) for bad in (None, "1")]
        try:
            FRAGMENT
        except TypeError as error:
            print("NoneType" in str(error))  # prints: True
"""

CATCH_UP = """
    class Model(Counter):
        @meshcore.endpoint
        def load(self, weights):
            self.total = weights

    async def main():
        latest_weights = 7
        FRAGMENT
            await pool.resize(5)
            print(*await models.call(Model.add, 0))  # prints: 0 0 0 0 7

    trio.run(main)
"""

TENSOR_PARALLEL = """
    import torch

    async def main():
        FRAGMENT
            print((await models.call_one(Model.predict, torch.ones(1))).item())  # prints: 3.0

    trio.run(main)
"""

AUTHORITY = """
    launcher = Local(2)

    async def main():
        FRAGMENT
            print(sum(await (await procs.spawn(Counter)).call(Counter.add, 1)))  # prints: 8

    trio.run(main)
"""

FUSED = """
    import torch

    q_rows, kv_rows, q_shape, kv_shape, rank = 2, 1, (4, 1), (2, 1), 1
    layer = torch.nn.ModuleDict({"qkv": torch.nn.Linear(1, 4)}).requires_grad_(False)
    whole = torch.arange(8.0)[:, None].split([4, 2, 2])

    async def main():
        async with meshcore.open_procs(1), open_weights() as weights:
            await weights.publish(dict(zip(["q.weight", "k.weight", "v.weight"], whole)), version=0)
            FRAGMENT
        print(layer.qkv.weight.flatten().tolist())  # prints: [2.0, 3.0, 5.0, 7.0]

    trio.run(main)
"""

SLOW, HEAVY = pytest.mark.slow, pytest.mark.heavy
PROGRAMS = {
    ("blocking", 0): (BLOCKING, SLOW),
    ("clusters", 0): (SLURM, HEAVY),
    ("clusters", 1): (JOIN, SLOW),
    ("embedding", 0): (NOTEBOOK, SLOW),
    ("epochs", 0): (EPOCH, SLOW),
    ("guides/rl", 0): (OVERLAP, SLOW),
    ("kubernetes", 0): (TEMPLATE, HEAVY),
    ("long-jobs", 0): (HOSTS, HEAVY),
    ("long-jobs", 1): (NOTICE, SLOW),
    ("messages", 0): (REPLIES, SLOW),
    ("pools", 0): (CATCH_UP, SLOW),
    ("pools", 1): (TENSOR_PARALLEL, HEAVY),
    ("security", 0): (AUTHORITY, SLOW),
    ("weights", 0): (FUSED, HEAVY),
}
TESTS = {("contributing", 0): "2 passed", ("testing", 0): "100 passed"}


def fragment(page, number):
    return blocks(DOCS / f"{page}.md", "py")[number]


def test_every_fragment_is_run_here():
    found = {(page, n) for page in PAGES for n, _ in enumerate(blocks(page, "py"))}
    assert found == {(DOCS / f"{page}.md", n) for page, n in PROGRAMS | TESTS}


def issue_certificates(folder):
    certificate = (ca := trustme.CA()).issue_cert("job")
    ca.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")


def provide_nodes_and_volume():
    kubectl("label", "nodes", "--all", "pool=h100")
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
    bound = {"name": "data", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    for kind, spec in {
        "PersistentVolume": {"capacity": size, "hostPath": {"path": "/data"}},
        "PersistentVolumeClaim": {"resources": {"requests": size}, "volumeName": "data"},
    }.items():
        manifest = {"apiVersion": "v1", "kind": kind, "metadata": bound, "spec": spec | modes}
        kubectl("apply", "-f", "-", stdin=manifest)


@pytest.mark.timeout(180)
@pytest.mark.parametrize(
    ("page", "number"), [pytest.param(*key, marks=mark) for key, (_, mark) in PROGRAMS.items()]
)
def test_a_fragment_does_what_its_page_says(tmp_path, page, number):
    around, _ = PROGRAMS[page, number]
    inner = fragment(page, number).replace("/etc/job", str(tmp_path))
    code = re.sub(
        r"( *)FRAGMENT\n", lambda at: textwrap.indent(inner, at[1]), textwrap.dedent(around)
    )
    with contextlib.ExitStack() as stack:
        if around is AUTHORITY:
            issue_certificates(tmp_path)
        elif around is SLURM:
            stack.enter_context(cluster("slurm", tmp_path))
        elif around is TEMPLATE:
            stack.enter_context(cluster("kubernetes", tmp_path))
            provide_nodes_and_volume()
        output, _ = run_program(
            tmp_path, PREAMBLE + code, env={"PYTHONPATH": str(ROOT)}, timeout=150
        )
    check_prints(code, output)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "number"), TESTS)
def test_a_fragment_that_is_a_test_passes(tmp_path, page, number):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_it.py").write_text(f"import pytest{PREAMBLE}\n{fragment(page, number)}")
    command = [sys.executable, "-m", "pytest", "-q", tmp_path / "test_it.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and TESTS[page, number] in done.stdout, done.stdout

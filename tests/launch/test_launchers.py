"""What needs no cluster."""

import os
import pathlib
import signal
import socket
import subprocess
import sys

import anyio
import pytest

import meshcore
from meshcore import Config, UsageError
from meshcore.launch import SSH, Attach, Command, Local, Ray, Slurm, torch_env
from meshcore.launch._attach import open_for_jobs
from meshcore.launch._hostfile import parse_hosts
from tests.support import Worker, all_exit_within, moved

LOOPBACK = Config(interface="lo")
WITH_A_TERMINAL = "import os, sys; os.dup2(os.openpty()[0], 0); os.execv(sys.argv[1], sys.argv[1:])"


@pytest.mark.anyio
async def test_a_wrapper_gets_names_as_they_are_and_may_chatter(tmp_path):
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose/carried.py").write_text("WORD = 1")
    names = ["a b;$(c)", "{host}'"]
    wrapper = ["sh", "-c", 'printf "welcome"; export NAME="$0"; exec "$@"', "{host}"]
    launcher = Command(wrapper, names, code=tmp_path / "loose")
    async with meshcore.open_procs(2, launcher=launcher, config=LOOPBACK) as procs:
        mesh = await procs.spawn(Worker)
        got = await mesh.call(
            Worker.run, lambda _: (os.environ["NAME"], __import__("carried").WORD)
        )
        assert list(got) == [(name, 1) for name in names]


@pytest.mark.anyio
async def test_what_carries_an_agents_stdin_sees_neither_the_key_nor_the_code(tmp_path):  # G10
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose/carried.py").write_text("WORD = 'a secret'")
    wrapper = ["sh", "-c", 'tee "$0" | "$@"', tmp_path / "seen"]
    launcher = Command(wrapper, ["a"], code=tmp_path / "loose")
    async with meshcore.open_procs(1, launcher=launcher, config=LOOPBACK) as procs:
        mesh = await procs.spawn(Worker)
        assert await mesh.call_one(Worker.run, lambda _: __import__("carried").WORD) == "a secret"
        key = procs.node._core.remoting.keyring.tree_key
    seen = (tmp_path / "seen").read_bytes()
    assert b"versions" in seen and key not in seen and b"a secret" not in seen


@pytest.mark.anyio
async def test_a_job_is_told_when_ucx_cannot_go_between_its_hosts(caplog):
    config = Config(interface="lo", bulk="ucx")
    async with meshcore.open_procs(1, launcher=Command("env", ["a"]), config=config) as procs:
        await (await procs.spawn(Worker)).call_one(Worker.echo, bytes(1 << 20))
        assert moved(procs.node) == {"link": 2 << 20}
    assert "UCX cannot encrypt" in caplog.text


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("script", "error", "text"),
    [
        ("echo no room >&2; exit 3", meshcore.MeshError, "on b could not .* code 3.*no room"),
        ("echo stuck >&2; exec sleep 600", meshcore.ConnectTimeout, "b within 5 s.*stuck"),
        ('{ head -n 1; sleep 600; } | "$@" # stuck', meshcore.ConnectTimeout, "the agent on b$"),
        (f'exec {sys.executable} -c "{WITH_A_TERMINAL}" "$@"', meshcore.MeshError, "a terminal"),
        ('exec "$@" </dev/null', meshcore.MeshError, "stdin must be passed on"),
    ],
)
async def test_one_host_that_fails_is_named_and_the_others_are_cleaned_up(script, error, text):
    wrapper = ["sh", "-c", f'[ $0 = a ] && exec "$@"; {script}', "{host}"]
    launcher = Command(wrapper, ["a", "b"], timeout=5 if "stuck" in script else 30)
    with pytest.raises(error, match=text):
        async with meshcore.open_procs(2, launcher=launcher, config=LOOPBACK):
            pass


@pytest.mark.slow
@pytest.mark.anyio
async def test_attaching_has_one_deadline_for_finding_the_agents_and_starting_them(
    tmp_path, monkeypatch
):  # G5
    monkeypatch.setenv("MESHCORE_KEY", "k")
    (mute := tmp_path / "mute").write_text("#!/bin/sh\nexec cat >/dev/null\n")
    mute.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    async def come_late():
        await anyio.sleep(3)
        async with open_for_jobs(address, Config()):
            await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        group.start_soon(come_late)
        launcher = Attach(address, python=mute, timeout=5)
        with pytest.raises(meshcore.ConnectTimeout, match="5 s"), anyio.fail_after(7.9):
            async with meshcore.open_procs(1, launcher=launcher, config=LOOPBACK):
                pass
        group.cancel_scope.cancel()


@pytest.mark.anyio
async def test_a_waiting_agent_takes_one_job_after_another_and_only_with_its_key(
    monkeypatch,
):  # G10
    monkeypatch.setenv("MESHCORE_KEY", "right")
    command = [sys.executable, "-m", "meshcore", "agent", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as agent:
        try:
            launcher = Attach(agent.stdout.readline().split()[-1])
            for number in range(2):
                async with meshcore.open_procs(1, launcher=launcher, config=LOOPBACK) as procs:
                    assert await (await procs.spawn(Worker)).call_one(Worker.echo, number) == number
            monkeypatch.setenv("MESHCORE_KEY", "wrong")
            with pytest.raises(meshcore.AuthenticationError, match=r"attach to the agent at 127\."):
                async with meshcore.open_procs(1, launcher=launcher, config=LOOPBACK):
                    pass
        finally:
            agent.terminate()
    assert agent.returncode == 0


def test_a_hostfile_is_read_as_people_type_it(tmp_path):
    lines = [
        "\ufeff# ours",
        "",
        " Node1 slots=4 ",
        "node2:8 # fast",
        "NODE1",
        "me@10.0.0.3\tSlots = 2",
    ]
    lines += ["[::1]", "0:0::1", "fd00::5 max-slots=1 slots=1"]
    (tmp_path / "hosts").write_text("\r\n".join(lines), newline="")
    assert [*map(str, parse_hosts(tmp_path / "hosts"))] == [
        *("Node1", "node2", "me@10.0.0.3", "::1", "fd00::5")
    ]
    first, second = parse_hosts("me@[::1]:2222, b")
    assert first.arguments == ["-l", "me", "-p", "2222", "--", "::1"] and str(second) == "b"


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"a\nb c\n", "line 2: 'c' is not understood"),
        (b"a:2222", "2222 slots, not a port"),
        (b"-oProxyCommand", "is not a host"),
        (b"node[a-d]", "is not a host"),
        (b"# nobody\n", "no host"),
        ("a".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_hostfile_that_cannot_be_understood_says_where(tmp_path, data, text):
    (tmp_path / "hosts").write_bytes(data)
    with pytest.raises(UsageError, match=text):
        SSH(str(tmp_path / "hosts"))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: SSH("./absent"), "cannot read the hostfile"),
        (lambda: SSH(["a"], code=["absent"]), "takes folders"),
        (lambda: Command("a 'b", ["a"]), "cannot be split"),
        (lambda: Command("env", ["a", "a"]), "twice"),
        (lambda: Command("env", ["a", "b"]), "the same one"),
        (lambda: Command("env", []), "number of hosts"),
        (lambda: Attach(["a"]), "not an address"),
        (lambda: Slurm("2"), "whole number"),
        (lambda: Ray(1, 4), "resources"),
        (lambda: torch_env(2), "range"),
    ],
)
def test_bad_arguments_are_named(make, text):
    with pytest.raises(UsageError, match=text):
        make()


@pytest.mark.anyio
async def test_torch_env_gives_each_local_rank_a_gpu_and_each_start_a_port():
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES"]
    async with meshcore.open_procs(4, launcher=Local(2), env=torch_env([5, "GPU-a"])) as procs:
        mesh = await procs.spawn(Worker)
        before = await mesh.call(Worker.run, lambda _: dict(os.environ))
        await procs.restart()
        after = await mesh.call(Worker.run, lambda _: os.environ["MASTER_PORT"])
    assert [" ".join(env[name] for name in names) for env in before] == [
        *("0 4 0 2 5", "1 4 1 2 GPU-a", "2 4 0 2 5", "3 4 1 2 GPU-a")
    ]
    assert len(set(after)) == 1 and len({*after, *(env["MASTER_PORT"] for env in before)}) == 2
    with pytest.raises(UsageError, match="has 2 processes, and torch_env was given 1"):
        async with meshcore.open_procs(2, env=torch_env("0")):
            pass


@pytest.mark.anyio
async def test_an_agent_that_sees_its_block_end_before_it_is_killed_prints_nothing(capfd):
    launcher = Command(["sh", "-c", '{ cat; sleep 1; } | "$@"', "sh"], ["a"])
    async with meshcore.open_procs(1, launcher=launcher, config=LOOPBACK) as procs:
        await procs.spawn(Worker)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("node[01-03]", "node01 node02 node03"),
        ("me@n[9-10, 12]:22,[::1]:80 x", "me@n9:22 me@n10:22 me@n12:22 [::1]:80 x"),
        ("r[1-2]n[1,2].lan", "r1n1.lan r1n2.lan r2n1.lan r2n2.lan"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
    ],
)
def test_hosts_may_have_ranges(text, names):
    for hosts in (text, [text]):
        assert " ".join(map(str, parse_hosts(hosts))) == names


def test_so_may_a_hostfile_and_one_that_makes_no_sense_is_refused_at_once(tmp_path):
    (hostfile := tmp_path / "hosts").write_text("node[01-02] slots=8\r\nnode[02-03]:4\r\n")
    assert [it.host for it in parse_hosts(hostfile)] == ["node01", "node02", "node03"]
    for text, error in [
        ("n[4-1]", "line 1: '4-1' .* is no range"),
        ("n[1-", "line 1: .* is not a host"),
        ("n[1-999999999]x[1-999999999]", "limit of 131072 hosts"),
    ]:
        hostfile.write_text(text)
        with pytest.raises(UsageError, match=error):
            SSH(hostfile)


@pytest.mark.anyio
@pytest.mark.parametrize("has_a_group", [True, False])
async def test_a_worker_is_not_told_that_it_is_its_owners_rank(monkeypatch, has_a_group):
    tasks = ["SLURM_PROCID", "SLURM_NTASKS", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]
    torchruns = ["TORCHELASTIC_USE_AGENT_STORE", "GROUP_RANK"]
    for name in (names := [*tasks, *torchruns, "SLURM_JOB_ID"]):
        monkeypatch.setenv(name, "1")
    async with meshcore.open_procs(1, env=torch_env() if has_a_group else None) as procs:
        worker = await procs.spawn(Worker)
        seen = await worker.call_one(Worker.run, lambda _: [it for it in names if it in os.environ])
    assert seen == [*torchruns * (not has_a_group), "SLURM_JOB_ID"]


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("with_its_shell", [False, True])
async def test_shipped_code_is_removed_even_if_the_template_is_killed(
    tmp_path, with_its_shell
):  # G1
    def open_one(**options):
        launcher = Command(["env", f"TMPDIR={temporary}"], ["a"], **options)
        return meshcore.open_procs(1, launcher=launcher, config=LOOPBACK)

    (temporary := tmp_path / "temporary").mkdir()
    (tmp_path / "loose").mkdir()
    (tmp_path / "loose/carried.py").touch()
    with pytest.raises(meshcore.SupervisionError):
        async with open_one(code=tmp_path / "loose") as procs:
            worker = await procs.spawn(Worker)
            template = await worker.call_one(Worker.run, lambda _: os.getppid())
            async with open_one():
                assert len(os.listdir(temporary)) == 1
            forks = pathlib.Path(f"/proc/{template}/task/{template}/children").read_text().split()
            for pid in [forks[0], template] if with_its_shell else [template]:
                os.kill(int(pid), signal.SIGKILL)
            await anyio.sleep_forever()
    assert all_exit_within(20, map(int, forks))
    if with_its_shell:
        assert os.listdir(temporary)
        async with open_one():
            pass
    assert not os.listdir(temporary)

"""Real clusters of two hosts. Each gives the source of its launcher, and the hosts' names."""

import contextlib
import os
import pathlib
import socket
import stat
import subprocess
import sys

import pytest

from tests.launch.control_plane import start_control_plane
from tests.launch.daemons import daemon, is_listening, output_of, soon
from tests.launch.network import network


def command(stack, folder, hosts):
    return f"launch.Command('ip netns exec {{host}}', {list(hosts)}, **options)", list(hosts)


def ssh(stack, folder, hosts, *more):
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", folder / key], check=True
        )
    os.makedirs("/run/sshd", exist_ok=True)
    settings = [f"AuthorizedKeysFile={folder}/user.pub", "StrictModes=no", "PidFile=none", *more]
    sshd = ["/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", folder / "host"]
    config = f"IdentityFile {folder}/user\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"
    for host, address in hosts.items():
        stack.enter_context(
            daemon("ip", "netns", "exec", host, *sshd, *(f"-o{s}" for s in settings))
        )
        soon(lambda address=address: is_listening(address, 22))
        config += f"Host {host}\nHostName {address}\n"
    (folder / "config").write_text(config)
    (folder / "hostfile").write_text("".join(f"{host} slots=2\r\n" for host in hosts))
    return f"launch.SSH('{folder}/hostfile', args='-F {folder}/config', **options)", list(hosts)


def attach(stack, folder, hosts):
    addresses = [f"{address}:7000" for address in hosts.values()]
    for host in hosts:
        agent = [sys.executable, "-m", "meshcore", "agent", "--listen", "0.0.0.0:7000"]
        env = {**os.environ, "MESHCORE_KEY": KEY}
        stack.enter_context(daemon("ip", "netns", "exec", host, *agent, env=env))
    return f"launch.Attach({addresses}, **options)", addresses


def slurm(stack, folder, hosts):
    """Its nodes share the caller's namespace, since srun reaches them by the machine's name."""
    me = socket.gethostname()
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{me}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "MpiDefault": "none",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "GresTypes": "gpu",
        "SlurmdParameters": "config_overrides",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder / "%n",
        "SlurmctldPidFile": folder / "controller.pid",
        "SlurmdPidFile": folder / "%n.pid",
        "NodeName": f"n[1-2] NodeHostname={me},{me} NodeAddr=127.0.0.1,127.0.0.1 Port=7001-7002 "
        "CPUs=4 Gres=gpu:4",
        "PartitionName": "main Nodes=ALL Default=YES",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={to}\n" for key, to in settings.items()))
    for number in range(4):  # Slurm needs no more of a GPU than a device file
        os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.stat("/dev/null").st_rdev)
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
    stack.enter_context(pytest.MonkeyPatch.context()).setenv("SLURM_CONF", f"{folder}/slurm.conf")
    stack.enter_context(daemon("slurmctld", "-D"))
    soon(lambda: is_listening("127.0.0.1", 6817))
    for node in ("n1", "n2"):
        (folder / node).mkdir()
        stack.enter_context(daemon("slurmd", "-D", "-N", node))
    soon(lambda: output_of("sinfo", "-h", "-o", "%D %t").strip() == "2 idle")
    return "launch.Slurm(2, partition='main', time=5, **options)", ["n1", "n2"]


def ray(stack, folder, hosts):
    stack.enter_context(pytest.MonkeyPatch.context()).setenv("RAY_USAGE_STATS_ENABLED", "0")
    head = (
        "import ray, sys; ray.init(num_cpus=4, num_gpus=2, include_dashboard=False, "
        "_node_ip_address='127.0.0.1', object_store_memory=10**8); "
        "print(ray.get_runtime_context().gcs_address, flush=True); sys.stdin.read(); ray.shutdown()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen([sys.executable, "-c", head], **pipes))
    address = process.stdout.readline().strip()
    stack.enter_context(pytest.MonkeyPatch.context()).setenv("RAY_ADDRESS", address)
    source = "__import__('ray').init() and launch.Ray(2, {'CPU': 1, 'GPU': 1}, **options)"
    return source, ["Ray bundle 0", "Ray bundle 1"]


def kubernetes(stack, folder, hosts):
    """Its hosts' names start with that of the Job, which is new each time."""
    start_control_plane(stack, folder, hosts)
    source = "launch.Kubernetes(2, image='meshcore-test', template={'hostPID': True}, **options)"
    return source, ["meshcore-JOB-0", "meshcore-JOB-1"]


KEY = "a key that must never be shown"
CLUSTERS = {each.__name__: each for each in (command, ssh, attach, slurm, ray, kubernetes)}


@contextlib.contextmanager
def cluster(name, folder):
    with contextlib.ExitStack() as stack:
        yield CLUSTERS[name](stack, pathlib.Path(folder), stack.enter_context(network(2)))

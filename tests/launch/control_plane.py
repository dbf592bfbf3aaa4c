"""A real etcd, API server, controller manager and scheduler, from `make .venv-kubernetes`."""

import json
import os
import subprocess
import sys

import pytest

from tests.launch.daemons import daemon, soon
from tests.manual import DOCS, blocks
from tests.support import ROOT

BIN = ROOT / ".venv-kubernetes" / "bin"
SERVER, NAMESPACE = "https://127.0.0.1:6443", "team"
CONTROLLERS = "job,garbagecollector,ttl-after-finished,serviceaccount,resourcequota,podgc"


def kubectl(*args, stdin=None, check=True):
    """As the administrator."""
    command = [BIN / "kubectl", "--namespace", NAMESPACE, *map(str, args)]
    folder = os.environ["MESHCORE_TEST_CONTROL_PLANE"]
    env = {"KUBECONFIG": f"{folder}/admin", "HOME": folder}
    text = stdin if isinstance(stdin, str | None) else json.dumps(stdin)
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def everything():
    return json.loads(kubectl("get", "jobs,pods,secrets", "-o", "json"))["items"]


def write_kubeconfig(path, user):
    ca = f"{os.environ['MESHCORE_TEST_CONTROL_PLANE']}/apiserver.crt"
    context = {"cluster": "c", "user": "u", "namespace": NAMESPACE}
    config = {
        "clusters": [{"name": "c", "cluster": {"server": SERVER, "certificate-authority": ca}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": context}],
    }
    path.write_text(json.dumps(config | {"current-context": "x"}))
    return path


def start_control_plane(stack, folder, nodes):
    """In the caller's network namespace. KUBECONFIG then has the manual's Role, and no more."""

    def start(*command, **options):
        log = stack.enter_context(open(folder / "log", "a"))  # noqa: SIM115
        stack.callback(stack.enter_context(daemon(*command, stderr=log, **options)).kill)

    patch = stack.enter_context(pytest.MonkeyPatch.context())
    patch.setenv("MESHCORE_TEST_CONTROL_PLANE", str(folder))
    token, key = os.urandom(16).hex(), folder / "accounts.key"
    admin = write_kubeconfig(folder / "admin", {"token": token})
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "ecparam", "-genkey", "-name", "P-256", "-out", key], check=True)
    start(BIN / "etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
    start(
        BIN / "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--cert-dir={folder}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.98.0.0/24",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=test",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    soon(lambda: kubectl("get", "--raw", "/readyz", check=False) == "ok")
    alone = [f"--kubeconfig={admin}", "--leader-elect=false", "--secure-port=0"]
    start(BIN / "kube-controller-manager", *alone, f"--controllers={CONTROLLERS}")
    start(BIN / "kube-scheduler", *alone)
    kubelet = [
        sys.executable,
        "-m",
        "tests.launch.kubelet",
        SERVER,
        folder / "apiserver.crt",
        token,
    ]
    stack.enter_context(daemon(*kubelet, *nodes, cwd=ROOT, stderr=None))
    kubectl("create", "namespace", NAMESPACE)
    (role,) = blocks(DOCS / "kubernetes.md", "yaml")
    kubectl("apply", "-f", "-", stdin=role)
    user = {"token": kubectl("create", "token", "meshcore").strip()}
    patch.setenv("KUBECONFIG", str(write_kubeconfig(folder / "user", user)))
    soon(lambda: kubectl("get", "serviceaccount", "default", check=False))
    soon(lambda: kubectl("get", "nodes").count(" Ready ") == len(nodes))

"""The Kubernetes launcher, with the manual's Role, against a real control plane."""

import base64
import contextlib
import json
import os
import pathlib
import re
import signal
import subprocess
import sys
import time

import anyio
import pytest

import meshcore
from meshcore import Config, ConnectTimeout, MeshError, Restart, SupervisionError
from meshcore.launch import Kubernetes
from meshcore.launch._kubernetes.api import Api, open_api
from tests.launch.control_plane import everything, kubectl, start_control_plane, write_kubeconfig
from tests.launch.daemons import output_of, soon
from tests.launch.kubelet import IMAGE, descendants
from tests.launch.network import cut_off, network
from tests.support import Worker, marked_processes, program, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(180)]


@pytest.fixture
def anyio_backend():
    return "trio"  # tests/launch/test_conformance.py has asyncio


@pytest.fixture(scope="module", autouse=True)
def nodes(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(network(2))
        start_control_plane(stack, tmp_path_factory.mktemp("kubernetes"), hosts)
        yield list(hosts)


@pytest.fixture(autouse=True)
def no_object_is_left():  # G1
    yield
    soon(lambda: not everything())


def open_pods(count=1, block=None, **options):
    launcher = Kubernetes(count, **{"image": IMAGE, "timeout": 100} | options)
    return meshcore.open_procs(count, launcher=launcher, **block or {})


def pod_at(index):
    selector = f"batch.kubernetes.io/job-completion-index={index}"
    return json.loads(kubectl("get", "pods", "-l", selector, "-o", "json"))["items"][0]


@contextlib.contextmanager
def applied(*manifests):
    objects = {"apiVersion": "v1", "kind": "List", "items": manifests}
    kubectl("apply", "-f", "-", stdin=objects)
    try:
        yield
    finally:
        kubectl("delete", "-f", "-", stdin=objects)


@pytest.mark.anyio
async def test_the_job_is_as_asked_and_no_key_shows_outside_its_secret(
    nodes, monkeypatch, tmp_path
):  # G10
    monkeypatch.setenv("MESHCORE_KEY", "the shared key")
    (python := tmp_path / "$(PATH) $$").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
    python.chmod(0o755)
    template = {
        "metadata": {"labels": {"team": "vision"}},
        "nodeName": nodes[1],
        "containers": [{"name": "mine", "env": [{"name": "WORD", "value": "given"}]}],
    }
    options = {"gpus": 2, "cpus": 0.5, "memory": "2 gib", "template": template, "python": python}
    async with open_pods(**options) as procs:
        env = await (await procs.spawn(Worker)).call_one(Worker.run, lambda _: dict(os.environ))
        job, pod, secret = everything()
        key = base64.b64decode(secret["data"]["key"]).decode()
        commands = output_of("sh", "-c", "cat -v /proc/[0-9]*/cmdline")
    assert (env["WORD"], env["MESHCORE_KEY"]) == ("given", "the shared key")
    assert key not in str([job, pod, env, commands]) and "shared key" not in str(
        [job, pod, commands]
    )
    assert secret["metadata"]["ownerReferences"][0]["uid"] == job["metadata"]["uid"]
    assert job["spec"]["completionMode"] == "Indexed" and "activeDeadlineSeconds" not in job["spec"]
    assert job["metadata"]["labels"]["team"] == pod["metadata"]["labels"]["team"] == "vision"
    (container,) = pod["spec"]["containers"]
    wanted = {"cpu": "500m", "memory": "2147483648", "nvidia.com/gpu": "2"}
    assert container["resources"] == {"limits": wanted, "requests": wanted}
    assert not [it for it in everything() if it["kind"] != "Secret"]


@pytest.mark.anyio
async def test_it_serves_a_pool_and_an_error_in_the_block_comes_out_as_it_is():
    with pytest.raises(KeyError):
        async with meshcore.open_pool(2, launcher=Kubernetes(2, image=IMAGE)) as pool:
            assert await (await pool.spawn(Worker)).call_one(Worker.echo, 7) == 7
            raise KeyError


def evict(pod):
    name, path = pod["metadata"]["name"], "/api/v1/namespaces/{namespace}/pods/{name}/eviction"
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kubectl("create", "--raw", path.format_map(pod["metadata"]), "-f", "-", stdin=eviction)


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["evicted", "deleted at once", "on a dead node"])
async def test_a_pod_that_is_lost_is_replaced(how, caplog):  # G6
    notices, failures = [], []
    block = {"on_notice": notices.append, "on_failure": Restart(on_restart=failures.append)}
    block["config"] = Config(notice=1, host_timeout=4 if "dead" in how else 30)
    with contextlib.ExitStack() as stack:
        async with open_pods(2, block, cpus=3) as procs:
            mesh = await procs.spawn(Worker)
            await mesh.call(Worker.run, lambda worker: setattr(worker, "is_old", True))
            pod = pod_at(1)
            assert pod["spec"]["nodeName"] != pod_at(0)["spec"]["nodeName"]  # by the scheduler
            if how == "evicted":
                evict(pod)
            elif how == "deleted at once":
                kubectl("delete", "pod", pod["metadata"]["name"], "--force", "--wait=false")
            else:
                kubectl("cordon", node := pod["spec"]["nodeName"])
                stack.callback(kubectl, "uncordon", node)
                kubectl("label", "node", node, "down=yes")
                stack.callback(kubectl, "label", "node", node, "down-")
                stack.enter_context(cut_off(node))
            await until_soon(lambda: failures)
            are_old = await mesh.call(Worker.run, lambda worker: hasattr(worker, "is_old"))
    assert list(are_old) == [True, False]
    if how == "evicted":
        assert [(it.signal, it.ranks) for it in notices] == [(signal.SIGTERM, (1,))]
        assert "is ending: EvictionByEvictionAPI" in caplog.text
    assert {"evicted": "SIGTERM", "deleted at once": "deleted"}.get(how, "silent") in str(
        failures[0]
    )


async def until_soon(condition):
    while not condition():
        await anyio.sleep(0.1)


@pytest.mark.anyio
async def test_a_successor_that_fails_to_start_is_followed_by_another(tmp_path, caplog):
    script = f'rm {tmp_path}/broken && echo a bad node && exit 3\nexec {sys.executable} "$@"'
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}")
    python.chmod(0o755)
    failures = []
    async with open_pods(
        1, {"on_failure": Restart(on_restart=failures.append)}, python=python
    ) as procs:
        worker = await procs.spawn(Worker)
        (tmp_path / "broken").touch()
        kubectl("delete", "pods", "--all", "--force", "--wait=false")
        await until_soon(lambda: failures)
        assert await worker.call_one(Worker.echo, 1) == 1
    assert "Error (exit code 3): a bad node" in caplog.text


@pytest.mark.anyio
async def test_a_lost_pods_successor_is_the_next_spare(caplog):
    failures = []
    policy = Restart(on_restart=failures.append)
    async with (
        meshcore.open_hosts(Kubernetes(2, image=IMAGE), spares=1) as hosts,
        meshcore.open_procs(1, launcher=hosts, on_failure=policy) as procs,
    ):
        worker = await procs.spawn(Worker)
        kubectl("delete", "pod", pod_at(0)["metadata"]["name"], "--force", "--wait=false")
        await until_soon(lambda: "-0 is back, as a spare" in caplog.text)
        kubectl("delete", "pod", pod_at(1)["metadata"]["name"], "--force", "--wait=false")
        await until_soon(lambda: len(failures) == 2)
        assert await worker.call_one(Worker.echo, 1) == 1
    assert re.findall(r"the spare \S+-(\d) takes", caplog.text) == ["1", "0"]


@pytest.mark.anyio
async def test_a_server_that_is_not_trusted_or_does_not_trust_us_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "KUBECONFIG", str(config := write_kubeconfig(tmp_path / "k", {"token": "x"}))
    )
    with pytest.raises(MeshError, match=r"Unauthorized.* have they expired"):
        await open_pods().__aenter__()
    config.write_text(config.read_text().replace("certificate-authority", "other"))
    with pytest.raises(MeshError, match=r"^cannot talk .*CERTIFICATE_VERIFY_FAILED"):
        await open_pods().__aenter__()


@pytest.mark.anyio
async def test_a_pod_that_runs_out_of_memory_says_so():  # G6
    with pytest.raises(SupervisionError, match=r"pod meshcore-.*OOMKilled \(exit code 137\)"):
        async with open_pods(memory="400Mi") as procs:
            worker = await procs.spawn(Worker)
            await worker.cast(Worker.run, lambda _: (b"x" * (500 << 20), time.sleep(100)))
            await anyio.sleep_forever()


@pytest.mark.anyio
async def test_a_pod_that_runs_out_of_memory_after_connecting_and_before_answering_says_so(
    tmp_path,
):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if sys.orig_argv[1:] == ['-m', 'meshcore', 'agent']:\n"
        "    ballast = b'x' * (300 << 20), time.sleep(100)\n"
    )
    path = {"name": "PYTHONPATH", "value": str(tmp_path)}
    template = {"containers": [{"name": "mine", "env": [path]}]}
    with pytest.raises(MeshError, match=r"could not be started: .* has ended with pod .*OOMKilled"):
        await open_pods(memory="200Mi", template=template).__aenter__()


@pytest.mark.anyio
async def test_a_job_that_somebody_deletes_is_not_waited_for():
    with pytest.raises(SupervisionError, match=r"the Job meshcore-\w+ was deleted"):
        async with open_pods(1, {"on_failure": Restart(), "config": Config(notice=0.1)}) as procs:
            await procs.spawn(Worker)
            kubectl("delete", "jobs", "--all", "--wait=false")
            await anyio.sleep_forever()


QUOTA = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpus": 3}, "Unschedulable: 0/2 nodes are available: 2 Insufficient nvidia.com/gpu"),
        ({"image": "absent"}, "ImagePullBackOff: Back-off pulling absent"),
        ({"count": 2, "gpus": 2}, "FailedCreate: .* exceeded quota: few"),
    ],
)
async def test_what_holds_pods_up_is_logged_and_then_raised_in_its_own_words(
    options, words, caplog
):  # G5
    hard = {"requests.nvidia.com/gpu": 3}
    with applied(QUOTA | {"spec": {"hard": hard}}):
        soon(lambda: "0/3" in kubectl("get", "quota"))
        with pytest.raises(ConnectTimeout, match=f"within 12 s: .*{words}"):
            await open_pods(**options, timeout=12).__aenter__()
    assert re.search(f"waiting for the Job .*{words}", caplog.text)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"image": "Absent"}, "InvalidImageName"),
        # It may be killed before it connects, before its agent answers, or after that.
        (
            {"memory": "8Mi"},
            "could not be started: ((its launcher|it) has ended with )?pod .*OOMKilled",
        ),
        ({"template": {"nodeSelecter": {}}}, "unknown field .*nodeSelecter"),
        ({"namespace": "default"}, "Forbidden: .* 'default', .* cannot create jobs, list jobs"),
    ],
)
async def test_what_cannot_pass_is_raised_at_once(options, words):
    with pytest.raises(MeshError, match=words):
        await open_pods(**options, timeout=None).__aenter__()


@pytest.mark.anyio
async def test_a_pod_that_cannot_reach_its_owner_says_what_it_needs():
    with pytest.raises(MeshError, match=r"Completed .* has not connected to us at 127.0.0.1:\d+"):
        await open_pods(1, {"config": Config(interface="lo")}).__aenter__()


OWNER = f"""
import sys, trio, meshcore

async def main():
    launcher = meshcore.launch.Kubernetes(2, image="{IMAGE}", gpus=int(sys.argv[1]), timeout=100)
    async with meshcore.open_procs(2, launcher=launcher):
        print("running", file=sys.stderr)
        await trio.sleep(int(sys.argv[2]))

trio.run(main)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_an_owner_that_is_ended_while_its_pods_wait_leaves_nothing(tmp_path, how):  # G1
    with program(tmp_path, OWNER, 3, 0) as owner:
        assert "Unschedulable" in owner.stderr.readline() and len(everything()) == 4
        os.killpg(owner.pid, how)
        owner.wait()
    soon(lambda: not everything())
    soon(lambda: not marked_processes())


def test_so_does_one_that_goes_with_all_that_it_had_started(tmp_path):  # G1
    with program(tmp_path, OWNER, 0, 600) as owner:
        assert owner.stderr.readline() == "running\n" and len(everything()) == 4
        pids = [owner.pid, *descendants(owner.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            subprocess.run(["kill", f"-{number}", *map(str, pids)])
    soon(lambda: not everything())


def test_an_owner_in_a_pod_uses_its_service_account(tmp_path):
    (account := tmp_path / "secrets/kubernetes.io/serviceaccount").mkdir(parents=True)
    (account / "token").write_text(kubectl("create", "token", "meshcore"))
    (account / "namespace").write_text("team")
    ca = pathlib.Path(os.environ["MESHCORE_TEST_CONTROL_PLANE"], "apiserver.crt")
    (account / "ca.crt").write_text(ca.read_text())
    (tmp_path / "job.py").write_text(OWNER)
    script = f"mount --bind {tmp_path} /var/run && exec {sys.executable} {tmp_path}/job.py 0 0"
    env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
    env |= {"HOME": tmp_path, "PATH": os.environ["PATH"]}
    done = subprocess.run(["unshare", "-m", "sh", "-c", script], env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"running\n")


@pytest.mark.anyio
async def test_a_credential_plugin_is_asked_again_when_its_token_is_refused(tmp_path, monkeypatch):
    version = "client.authentication.k8s.io/v1"
    for name, token in {"old": "expired", "new": kubectl("create", "token", "meshcore")}.items():
        answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
        (tmp_path / name).write_text(json.dumps(answer))
    plugin = {"apiVersion": version, "command": "sh", "args": ["-c", "cat old; cp new old"]}
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "k", {"exec": plugin})))
    async with open_api(None) as api:
        await api.log_in()
        assert (await api.list("pods", {}))["kind"] == "PodList"


FLOW = "flowcontrol.apiserver.k8s.io/v1"
NO_SEATS = {
    "nominalConcurrencyShares": 0,
    "borrowingLimitPercent": 0,
    "limitResponse": {"type": "Reject"},
}
EVERYTHING = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"]}
ACCOUNT = {"kind": "ServiceAccount", "serviceAccount": {"name": "meshcore", "namespace": "team"}}
THROTTLE = [
    {"kind": "PriorityLevelConfiguration", "spec": {"type": "Limited", "limited": NO_SEATS}},
    {
        "kind": "FlowSchema",
        "spec": {
            "priorityLevelConfiguration": {"name": "throttle"},
            "rules": [{"subjects": [ACCOUNT], "resourceRules": [EVERYTHING]}],
        },
    },
]


@pytest.mark.anyio
@pytest.mark.parametrize("code", [410, 429])
async def test_a_watch_that_expires_or_is_throttled_misses_nothing(code, monkeypatch):
    async def follow(api, resource, selector, version, take):
        if not codes:
            await may_go_on.wait()
        try:
            return await real(
                api, resource, selector, version if codes or code == 429 else "1", take
            )
        except MeshError as error:
            codes.append(error.code)
            raise

    async def hold_a_seat():
        """Even a level with no shares has one."""

        async def body():
            yield b"{"
            await anyio.sleep_forever()

        await api._client.post(api._path("secrets"), content=body(), timeout=None)

    def make_pod(name):
        kubectl("run", name, "--image=absent")

    real, codes, seen, may_go_on = Api._follow, [], {}, anyio.Event()
    monkeypatch.setattr(Api, "_follow", follow)
    make_pod("before")
    async with open_api(None) as api, anyio.create_task_group() as group:
        await api.log_in()
        group.start_soon(api.watch, "pods", {}, seen.__setitem__)
        await until(lambda: "before" in seen)
        kubectl("delete", "pod", "before", "--force")
        named = {"apiVersion": FLOW, "metadata": {"name": "throttle"}}
        with applied(*(it | named for it in THROTTLE)) if code == 429 else contextlib.nullcontext():
            async with anyio.create_task_group() as hogs:
                while code == 429 and "Too Many Requests" not in api.trouble:
                    hogs.start_soon(hold_a_seat)
                    with anyio.move_on_after(0.5):
                        await api.list("jobs", {})
                        await anyio.sleep_forever()
                may_go_on.set()
                await until(lambda: codes)
                hogs.cancel_scope.cancel()
        make_pod("after")
        await until_soon(lambda: "after" in seen and seen["before"] is None)
        group.cancel_scope.cancel()
    kubectl("delete", "pod", "after", "--force")
    assert codes[0] == code


def test_the_doctor_checks_the_rights():
    out = output_of(sys.executable, "-m", "meshcore", "doctor")
    assert re.search(r"Kubernetes +ok .* every right that is needed, in 'team'", out)

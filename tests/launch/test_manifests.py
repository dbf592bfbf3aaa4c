"""The Kubernetes launcher's arguments and kubeconfig, which need no cluster."""

import pytest

import meshcore
from meshcore import UsageError
from meshcore.launch import Kubernetes
from meshcore.launch._kubernetes.manifests import check_resources, check_template, make_pod
from meshcore.launch._kubernetes.pods import Pods
from meshcore.launch._kubernetes.status import Stage, read_status

FAILING_PLUGIN = """
current-context: x
contexts: [{name: x, context: {cluster: c, user: u}}]
clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: u, user: {exec: {apiVersion: client.authentication.k8s.io/v1, command: "false"}}}]
"""


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        ("16Gi", 16 << 30),
        (" 16 GiB", 16 << 30),
        ("1.5g", 15 * 10**8),
        ("512m", 512 * 10**6),
        (2e9, 2 * 10**9),
    ],
)
def test_memory_is_read_as_people_type_it(typed, size):
    assert check_resources(0, "250m", typed) == {"cpu": "250m", "memory": str(size)}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"memory": 16}, 'such as "16Gi"'),
        ({"memory": "lots"}, 'such as "16Gi"'),
        ({"gpus": 0.5}, "gpus"),
        ({"cpus": "many"}, "cpus"),
        ({"image": " "}, "image"),
        ({"namespace": "a/../b"}, "name of a namespace"),
        ({"template": "pod.yaml"}, "as a dict"),
        ({"template": {"volumes": {1}}}, "only what JSON can"),
        ({"template": {"containers": {"env": []}}}, "a list of containers"),
        ({"template": {"containers": [{}, {}]}}, "needs an image"),
        ({"template": {"containers": [{"command": ["sh"]}]}}, "agent's command"),
        ({"template": {"containers": [{"image": "i", "args": ["train.py"]}]}}, "agent's args"),
        ({"template": {"restartPolicy": "OnFailure"}}, "meshcore.Restart"),
    ],
)
def test_a_bad_argument_is_named(options, text):
    with pytest.raises(UsageError, match=text):
        Kubernetes(1, **{"image": "i"} | options)


def test_a_template_is_merged_by_names_and_its_values_win():
    mine = {"env": [{"name": "A"}], "resources": {"limits": {"cpu": "9", "rdma/ib": 1}}}
    mine["volumeMounts"] = [{"name": "big", "mountPath": "/dev/shm"}]
    spec = {"containers": [{"name": "logs", "image": "other"}, mine], "priorityClassName": "low"}
    for template in (spec, {"apiVersion": "v1", "kind": "Pod", "spec": spec}):
        pod = make_pod("j", "i", ["python3"], {"cpu": "1"}, 5, check_template(template, "i"))[
            "spec"
        ]
        ours, other = pod["containers"]
        assert ours["resources"] == {"requests": {"cpu": "1"}, "limits": {"cpu": "9", "rdma/ib": 1}}
        assert [it["name"] for it in ours["env"]] == ["MESHCORE_POD_KEY", "MESHCORE_POD_NAME", "A"]
        assert ours["volumeMounts"] == mine["volumeMounts"] and "volumes" not in pod
        assert (other["image"], pod["priorityClassName"]) == ("other", "low")
    assert "name" not in mine


@pytest.mark.one_case
@pytest.mark.anyio
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("clusters: [", "cannot use the kubeconfig .*k: .*Error"),
        (FAILING_PLUGIN, "its user has no credentials"),
        ("", "there is no kubeconfig at .*k,"),
    ],
)
async def test_a_kubeconfig_that_is_of_no_use_is_named(tmp_path, monkeypatch, text, words):
    (tmp_path / "k").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "k"))
    with pytest.raises(meshcore.MeshError, match=words):
        await meshcore.open_procs(1, launcher=Kubernetes(1, image="i")).__aenter__()


@pytest.mark.parametrize(
    "sidecars", [{"terminated": {"exitCode": 143}}, {"waiting": {"reason": "x"}}]
)
def test_a_sidecar_does_not_hide_why_the_agent_ended(sidecars):
    ours = {"name": "meshcore", "state": {"terminated": {"reason": "OOMKilled", "exitCode": 137}}}
    status = {
        "initContainerStatuses": [{"name": "proxy", "state": sidecars}],
        "containerStatuses": [ours],
    }
    status["phase"] = "Failed" if "terminated" in sidecars else "Running"
    found = read_status({"metadata": {"creationTimestamp": ""}, "status": status})
    assert (found.stage, found.words) == (Stage.ENDED, "OOMKilled (exit code 137)")


@pytest.mark.anyio
async def test_a_job_that_is_deleted_as_soon_as_it_is_made_is_not_waited_for():  # G6
    pods = Pods("j", "key", "", None)
    pods.on_job("j", {"metadata": {}})
    pods.on_job("j", None)
    with pytest.raises(meshcore.MeshError, match="the Job j was deleted"):
        await pods.wait_until_made()

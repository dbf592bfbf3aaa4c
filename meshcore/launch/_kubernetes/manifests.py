"""The Job and its Secret, and the checks on what a user puts into them."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from meshcore._base.config import as_whole, check_number
from meshcore._base.errors import InvalidType, InvalidValue
from meshcore.launch._kubernetes.tunnel import KEY, POD_NAME

Json: TypeAlias = dict[str, Any]

CONTAINER = "meshcore"
JOB_LABEL = "meshcore/job"
_MOST_FAILURES = (1 << 31) - 1  # `Restart` has the limits
_LEAST_MEMORY = 4 << 20  # the runtime's own
_SIZE = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([kmgtp])(i?))?b?\s*", re.IGNORECASE)
_CORES = re.compile(r"\s*([0-9]*\.?[0-9]+)\s*(m?)\s*")
_MERGED_BY = ("mountPath", "name")  # as kubectl does for a pod's lists


def check_resources(gpus: object, cpus: object, memory: object) -> dict[str, str]:
    resources = {}
    if gpus is not None and (count := as_whole("gpus", gpus, 0)):
        resources["nvidia.com/gpu"] = str(count)
    if isinstance(cpus, str) and (typed := _CORES.fullmatch(cpus)):
        cpus = float(typed[1]) / (1000 if typed[2] else 1)
    if cpus is not None:
        check_number("cpus", cpus, 0.001, 1 << 20)
        resources["cpu"] = f"{round(float(str(cpus)) * 1000)}m"
    if memory is not None:
        resources["memory"] = str(_count_bytes(memory))
    return resources


def _count_bytes(memory: object) -> int:
    """To Kubernetes "512m" is half a byte, which nobody means."""
    if isinstance(memory, str) and (typed := _SIZE.fullmatch(memory)):
        power = " kmgtp".index((typed[2] or " ").lower())
        size: float = float(typed[1]) * (1024 if typed[3] else 1000) ** power
    elif isinstance(memory, int | float):
        size = memory
    else:
        size = 0
    if not _LEAST_MEMORY <= size < 1 << 63:
        raise InvalidValue(f'memory must be such as "16Gi", or that in bytes, not {memory!r:.80}')
    return math.ceil(size)


def check_template(template: object, image: str) -> Json:
    """A pod's spec, or a whole pod, as a copy of the latter in which our container has its name."""
    if not isinstance(template, Mapping | None):
        raise InvalidType(f"template must be a pod's spec, as a dict, not {template!r:.80}")
    try:
        given: Json = json.loads(json.dumps(template or {}, default=dict, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidValue(f"template may hold only what JSON can: {error}") from None
    metadata = given.pop("metadata", None) or {}
    is_whole = given.keys() <= {"apiVersion", "kind", "spec"}
    spec = (given.get("spec") or {}) if is_whole else given
    containers = spec.get("containers", []) if isinstance(spec, dict) else None
    if not isinstance(containers, list) or {*map(type, [metadata, *containers])} != {dict}:
        raise InvalidValue(
            "template must be laid out as a pod's spec is, with a list of containers"
        )
    ours = [it for it in containers if it.get("name") == CONTAINER or "image" not in it]
    ours = ours or [it for it in containers if it["image"] == image][:1]
    if len(ours) > 1:
        raise InvalidValue(f"in template, each container but {CONTAINER!r} needs an image")
    for container in ours:
        container["name"] = CONTAINER
        if taken := [name for name in ("command", "args") if name in container]:
            raise InvalidValue(f"template cannot set the agent's {taken[0]}; see python=")
    if spec.get("restartPolicy", "Never") != "Never":
        raise InvalidValue("template cannot set restartPolicy; see meshcore.Restart")
    return {
        "metadata": {it: metadata.get(it) or {} for it in ("labels", "annotations")},
        "spec": spec,
    }


def make_pod(
    job: str, image: str, command: Sequence[str], resources: Json, grace: int, template: Json
) -> Json:
    container = {
        "name": CONTAINER,
        "image": image,
        "command": [word.replace("$", "$$") for word in command],  # the kubelet expands $(NAME)
        "env": [
            {"name": KEY, "valueFrom": {"secretKeyRef": {"name": job, "key": "key"}}},
            {"name": POD_NAME, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ],
        "resources": {"requests": resources, "limits": resources},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    spec: Json = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": grace,
        "containers": [container],
    }
    pod: Json = _merge({"spec": spec}, template)
    mounts = pod["spec"]["containers"][0].setdefault("volumeMounts", [])
    # The runtime's own has 64 MB, which is too little for NCCL, or for a DataLoader.
    if '"/dev/shm' not in json.dumps(mounts) and not pod["spec"].get("hostIPC"):
        shm = {"containers": [{"name": CONTAINER, "volumeMounts": [_SHM_MOUNT]}], "volumes": [_SHM]}
        pod = _merge(pod, {"spec": shm})
    labels = {JOB_LABEL: job, "app.kubernetes.io/managed-by": "meshcore"}
    return pod | {"metadata": _merge(pod["metadata"], {"labels": labels})}


_SHM = {"name": "meshcore-shm", "emptyDir": {"medium": "Memory"}}
_SHM_MOUNT = {"name": "meshcore-shm", "mountPath": "/dev/shm"}


def make_job(name: str, pods: int, pod: Json, deadline: int | None) -> Json:
    """It has no pod failure policy, or a pod that is stuck on a dead node would not be replaced."""
    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        "backoffLimit": _MOST_FAILURES,
        "backoffLimitPerIndex": _MOST_FAILURES,  # so that one pod's failures delay no other
        "activeDeadlineSeconds": deadline,
        "ttlSecondsAfterFinished": 0,
        "template": pod,
    }
    metadata = {"name": name, "labels": pod["metadata"]["labels"]}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def make_secret(job: Json, key: str) -> Json:
    """`job` is as the API server has it."""
    name, uid, labels = (job["metadata"][it] for it in ("name", "uid", "labels"))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, "labels": labels, "ownerReferences": [owner]},
        "immutable": True,
        "stringData": {"key": key},
    }


def _merge(ours: Any, theirs: Any) -> Any:
    """Theirs wins. Items of lists are merged if they have the same name, and otherwise added."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours | {key: _merge(ours.get(key), value) for key, value in theirs.items()}
    if isinstance(ours, list) and isinstance(theirs, list):
        items = {_identity(item): item for item in ours}
        for item in theirs:
            items[_identity(item)] = _merge(items.get(_identity(item)), item)
        return list(items.values())
    return ours if theirs is None else theirs


def _identity(item: object) -> str:
    keys = (item[key] for key in _MERGED_BY if key in item) if isinstance(item, dict) else ()
    return repr(next(iter(keys), item))

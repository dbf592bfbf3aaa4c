"""What a pod's status comes to, in Kubernetes' own words."""

import enum

import attrs

from meshcore.launch._kubernetes.manifests import CONTAINER, Json

_INDEX = "batch.kubernetes.io/job-completion-index"
_STARTING = ("ContainerCreating", "PodInitializing")
_HOPELESS = ("InvalidImageName", "ErrImageNeverPull")


class Stage(enum.Enum):
    STARTING = enum.auto()
    BLOCKED = enum.auto()  # by something that may pass
    HOPELESS = enum.auto()
    RUNNING = enum.auto()
    ENDED = enum.auto()


@attrs.frozen
class PodStatus:
    index: int
    created: str
    stage: Stage
    words: str
    disruption: str  # why the cluster or a person is ending it, if so


def read_status(pod: Json) -> PodStatus:
    metadata, status = pod["metadata"], pod.get("status", {})
    index = int(metadata.get("annotations", {}).get(_INDEX, -1))
    if target := _condition(status, "DisruptionTarget", "True"):
        disruption = _words(target)
    elif status.get("phase") == "Failed" and status.get("reason"):  # by its kubelet
        disruption = _words(status)
    else:
        disruption = "it was deleted" if "deletionTimestamp" in metadata else ""
    return PodStatus(index, metadata["creationTimestamp"], *_find_stage(status), disruption)


def read_job_failure(job: Json) -> str:
    status = job.get("status", {})
    if end := _condition(status, "FailureTarget", "True") or _condition(status, "Failed", "True"):
        return f"has failed: {_words(end)}"
    return "was deleted" if "deletionTimestamp" in job["metadata"] else ""


def _find_stage(status: Json) -> tuple[Stage, str]:
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    is_over = status.get("phase") in ("Failed", "Succeeded")
    # Once ours has started, a sidecar's trouble is not the news. Until then it is the cause.
    containers.sort(key=lambda it: it["name"] != CONTAINER or "waiting" in it.get("state", {}))
    for container in containers:
        state, is_ours = container.get("state", {}), container["name"] == CONTAINER
        which = "" if is_ours else f"in its container {container['name']}, "
        if (end := state.get("terminated")) and (is_ours or (is_over and end["exitCode"])):
            reason = f"{end.get('reason', 'Error')} (exit code {end['exitCode']})"
            return Stage.ENDED, which + _words(end | {"reason": reason})
        if is_ours and "running" in state and not is_over:
            return Stage.RUNNING, "Running"
        if (wait := state.get("waiting")) and wait.get("reason") not in _STARTING and not is_over:
            stage = Stage.HOPELESS if wait.get("reason") in _HOPELESS else Stage.BLOCKED
            if wait.get("reason") == "ErrImagePull":  # the kubelet shows the two by turns
                wait = wait | {"reason": "ErrImagePull, then ImagePullBackOff"}
            return stage, which + _words(wait)
    if is_over:
        return Stage.ENDED, status["phase"]
    if unscheduled := _condition(status, "PodScheduled", "False"):
        return Stage.BLOCKED, _words(unscheduled)
    return Stage.STARTING, "ContainerCreating" if containers else "Pending"


def _condition(status: Json, kind: str, value: str) -> Json | None:
    conditions = status.get("conditions") or ()
    return next((it for it in conditions if (it["type"], it["status"]) == (kind, value)), None)


def _words(item: Json) -> str:
    return ": ".join(filter(None, (item.get("reason"), item.get("message", "").strip())))
